//! kubectl's flags: where they may stand, how far they reach, and that a token stays secret.

use rustix::process::Signal;
use serde_json::json;

use crate::support::apiserver::{Apiserver, by_url};
use crate::support::assert_contains;
use crate::support::process::{Process, run, webhook_tap};
use crate::support::registered_webhook::{CONFIGURATIONS, RegisteredWebhook, at_once};
use crate::support::relay::{CONTEXT, FIRST_TOKEN, Relay};
use crate::support::webhook::{Act, Webhook};

fn refusal(command: &mut std::process::Command) -> String {
    let mut process = Process::start(command);
    assert_eq!(process.exit_code(), Some(2), "{}", process.stderr.text());
    process.stdout.text() + &process.stderr.text()
}

#[test]
fn no_usage_error_or_help_shows_a_token() {
    for line in [
        "--token hunter2",
        "--token=hunter2 absent",
        "--token hunter2 attach",
        "--token hunter2 status --absent",
        "--token hunter2 status --help",
        "status --token hunter2 --token -hunter2 -o absent",
        "status --context --token=hunter2",
        "status --tokn=hunter2",
        "explain --token=hunter2 --absent",
        "explain --token=hunter2 --help",
        "proxy --help",
    ] {
        let mut command = webhook_tap();
        command
            .args(line.split(' '))
            .env("WEBHOOK_TAP_TOKEN", "hunter2");
        let output = command.output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            said.contains("help") && !said.contains("hunter2"),
            "{line}: {said}"
        );
    }
}

#[test]
fn a_command_that_reaches_no_cluster_ignores_the_flags_before_it() {
    let script = run(webhook_tap().args(["--context", "a", "-n", "b", "completions", "bash"]));
    assert_contains(script, &["webhook-tap"]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn flags_hold_before_and_after_the_name_and_reach_the_janitor() {
    let apiserver = Apiserver::start(&[]);
    let refused = |line: &str| refusal(&mut apiserver.webhook_tap(line));
    at_once(&[
        &|| {
            for (line, said) in [
                ("--context absent status", "check --context"),
                (
                    "-v --context test status --context=absent",
                    "check --context",
                ),
                ("--as ann --as-group a status", "permission denied"),
                ("--user absent tail --service a", "check --user"),
                ("tail --service a --user absent", "check --user"),
                ("attach a --user absent", "check --user"),
                ("--user absent tail --service a --user admin", "default/a"),
                ("tail --service a --request-user absent", "default/a"),
                ("tail --service a --kube-user admin", "unexpected argument"),
                ("-n shop inject --service a --image b", "shop/a"),
                ("-nshop inject --service a --image b -n bank", "bank/a"),
            ] {
                assert_contains(refused(line), &[said]);
            }
            run(&mut apiserver
                .webhook_tap("--as-group system:masters status --as ann --as-group b"));
        },
        &|| {
            let relay = Relay::start(&apiserver);
            let _held = relay.hold(|_| true);
            let said = refusal(&mut relay.webhook_tap("--request-timeout 1 status"));
            assert_contains(said, &["did not answer in time"]);
        },
        &|| {
            let webhook = Webhook::raw(vec![Act::Close]);
            let hooked =
                RegisteredWebhook::with(&apiserver, "given", webhook, |port| by_url(port, "/", ""));
            let relay = Relay::start(&apiserver);
            relay.set_user(json!({"token": "stale"}));
            let process = Process::start(
                relay
                    .webhook_tap(&format!(
                        "--token {FIRST_TOKEN} -vv bypass given.example.com"
                    ))
                    .args([
                        "--context",
                        CONTEXT,
                        "--request-timeout=20s",
                        "--",
                        "sh",
                        "-c",
                    ])
                    // It outlives the command, so it lets go of the pipes and ends by itself.
                    .arg("echo started; exec sleep 40 >/dev/null 2>&1"),
            );
            process.stdout.wait_for("started");
            process
                .stderr
                .wait_for(&format!("`webhook-tap detach --context={CONTEXT}`"));
            let stored = apiserver.get(CONFIGURATIONS).to_string();
            assert!(!stored.contains(FIRST_TOKEN) && !process.stderr.text().contains(FIRST_TOKEN));
            #[cfg(target_os = "linux")]
            {
                let pid = process.pid().as_raw_nonzero();
                let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
                let children = children.unwrap();
                let parts = children.split_whitespace().flat_map(|child| {
                    ["cmdline", "environ"]
                        .map(|part| std::fs::read_to_string(format!("/proc/{child}/{part}")))
                });
                let visible: String = parts.flatten().collect();
                assert!(visible.contains("janitor") && !visible.contains(FIRST_TOKEN));
            }
            process.signal(Signal::KILL);
            hooked.wait_until_restored();
        },
    ]);
}
