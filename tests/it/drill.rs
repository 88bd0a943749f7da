//! `drill --no-cluster`, as a chart's CI runs it. `node::drill` compares its predictions with real losses.

use serde_json::Value;

use crate::bench::TestFolder;
use crate::inject::fixture;
use crate::support::assert_contains;
use crate::support::process::webhook_tap;

/// What a chart holds in place of a configuration, if its webhook registers itself.
pub const ROLE_TO_REGISTER: &str = "
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: policy}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    verbs: [get, create, update]
";

/// The exit code and the output for these manifests.
fn drill(manifests: &str, flags: &[&str]) -> (i32, String) {
    let folder = TestFolder::new().with("chart.yaml", manifests);
    let output = webhook_tap()
        .args(["drill", "--no-cluster", "-f", "chart.yaml"])
        .args(flags)
        .current_dir(folder.0.path())
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

#[test]
fn a_sound_chart_gets_a_few_lines_and_what_is_not_known_is_said() {
    let (code, text) = drill(&fixture("named-port.yaml"), &[]);
    assert!(
        code == 0 && text.starts_with("recovers:") && text.lines().count() <= 10,
        "{text}"
    );
    assert_contains(
        text,
        &[
            "refused: configmaps",
            "not checked: what a webhook itself calls",
        ],
    );
}

#[test]
fn a_chart_that_gates_every_pod_is_stuck_on_its_own_and_on_the_network_plugins() {
    let chart = fixture("named-port.yaml")
        .replace("[configmaps]", "[pods]")
        .replace("matchLabels: {webhook: policy}", "{}");
    let (code, json) = drill(&chart, &["-o", "json"]);
    let result: Value = serde_json::from_str(&json).unwrap();
    let (down, cold_start) = (&result["scenarios"][0], &result["scenarios"][1]);
    assert_eq!(
        (code, &down["result"], &cold_start["result"]),
        (1, &"stuck".into(), &"stuck".into())
    );
    assert_eq!(down["cycle"][0]["blocked_by"], "policy.example.com");
    assert_eq!(down["refused"][0]["by"], "policy.example.com");
    assert_contains(
        cold_start["stories"].to_string(),
        &["the network plugin's pods"],
    );
    assert_contains(
        down["fix"].to_string(),
        &[
            "in the chart's values",
            "kubectl patch",
            "webhook-tap bypass",
        ],
    );
    assert_eq!(
        drill(
            &format!("\u{feff}{}", chart.replace('\n', "\r\n")),
            &["-o", "json"]
        ),
        (code, json)
    );
}

#[test]
fn a_chart_whose_webhooks_register_themselves_is_not_called_safe() {
    let service = "{apiVersion: v1, kind: Service, metadata: {name: policy}}";
    for chart in [service, ROLE_TO_REGISTER] {
        let (code, text) = drill(chart, &[]);
        assert!(code == 0 && text.starts_with("unknown:"), "{text}");
        assert_contains(text, &["hold no webhook configuration"]);
    }
    let whole = format!("{}\n---\n{ROLE_TO_REGISTER}", fixture("named-port.yaml"));
    let (_, text) = drill(&whole, &[]);
    assert!(text.starts_with("recovers:"), "{text}");
}

#[test]
fn a_file_with_no_object_is_refused() {
    let (code, text) = drill("# nothing\n", &[]);
    assert_eq!(code, 2, "{text}");
}
