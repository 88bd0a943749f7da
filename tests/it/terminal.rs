//! Output on a narrow terminal.

use crate::support::process::webhook_tap;
use crate::support::terminal::assert_fits;
use crate::support::{assert_contains, in_repository};

fn shown(arguments: &[&str]) -> String {
    let mut command = webhook_tap();
    command.args(arguments);
    assert_fits(command)
}

#[test]
fn help_groups_the_commands_and_each_has_examples() {
    let help = shown(&["--help"]);
    assert_contains(&help, &["Find the cause:\n  explain", "Develop a webhook:"]);
    let names = help
        .lines()
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names: Vec<_> = names
        .filter(|name| name.starts_with(char::is_lowercase))
        .collect();
    assert!(names.contains(&"trace"), "{names:?}");
    for name in names {
        assert_contains(
            shown(&[name, "--help"]),
            &[&format!("Examples:\n  webhook-tap {name}")],
        );
    }
}

#[test]
fn records_reports_explanations_and_errors_fit_80_columns() {
    assert_contains(
        shown(&["demo", "--once"]),
        &["eof_before_response:", "Pod shop/web"],
    );
    let log = in_repository("tests/samples/formats/records-v1.jsonl");
    assert_contains(shown(&["report", log.to_str().unwrap()]), &["calls"]);
    let name = "a-webhook-with-a-very-long-name-that-goes-on.admission.platform.example.com";
    let error = format!(
        "failed calling webhook \"{name}\": failed to call webhook: \
         Post \"https://a.b.svc:443/?timeout=10s\": context deadline exceeded"
    );
    assert_contains(
        shown(&["explain", &error]),
        &[&format!("webhook-tap check {name} --probe\n")],
    );
    assert_contains(shown(&["report", &format!("/absent/{name}")]), &["error:"]);
}
