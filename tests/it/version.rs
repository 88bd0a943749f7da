//! What a build says of itself. `scripts/test-install` makes one with a default image.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::process::{Process, run, webhook_tap};

#[test]
fn version_names_the_release_the_target_and_no_image() {
    let target = run(Command::new("rustc").args(["--print", "host-tuple"]));
    let (version, target) = (env!("CARGO_PKG_VERSION"), target.trim());
    let document = run(webhook_tap().args(["version", "-o", "json"]));
    assert_eq!(
        serde_json::from_str::<Value>(&document).unwrap(),
        json!({"version": version, "target": target, "image": null})
    );
    assert_eq!(
        run(webhook_tap().arg("version")),
        format!("webhook-tap {version}\ntarget: {target}\nimage: none\n")
    );
}

#[test]
fn inject_with_no_image_says_how_to_get_one() {
    let mut inject = Process::start(webhook_tap().args(["inject", "policy.example.com"]));
    assert_eq!(inject.exit_code(), Some(2));
    assert_contains(
        inject.stderr.text(),
        &["--image REF", "scripts/build-image", "attach"],
    );
}

#[test]
fn shells_with_no_script_of_ours_get_the_commands_and_flags() {
    for shell in ["elvish", "powershell"] {
        let script = run(webhook_tap().args(["completions", shell]));
        assert_contains(script, &["attach", "--late-answer-grace"]);
    }
}
