//! `bypass` on a real apiserver.

use rustix::process::Signal;
use serde_json::json;

use super::attach::{Hooked, at_once};
use crate::support::apiserver::{Apiserver, by_url};
use crate::support::process::{Process, run};
use crate::support::webhook::{Act, Webhook};
use crate::support::{assert_contains, wait_until};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn only_the_named_webhook_is_bypassed_and_only_while_the_command_runs() {
    let apiserver = Apiserver::start(&[]);
    let broken = |name| {
        Hooked::with(&apiserver, name, Webhook::raw(vec![Act::Close]), |port| {
            by_url(port, "/", "")
        })
    };
    let bypass = |arguments: &str, script: &str| {
        let mut command = apiserver.webhook_tap(&format!("bypass {arguments} -- sh -c"));
        Process::start(
            command
                .arg(script)
                .env("HOME", apiserver.kubeconfig().with_file_name("")),
        )
    };
    let create = |name| {
        format!(
            r#"echo '{}' | kubectl create --dry-run=server -f -"#,
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "x", "labels": {"webhook": name}}})
        )
    };
    // Ends by itself, should it be orphaned.
    let waiting = "echo started; exec sleep 40 >/dev/null 2>&1";
    at_once(&[
        &|| {
            let (named, other) = (broken("named"), broken("other"));
            let mut process = bypass(
                "named.example.com",
                &format!("{} && ! {} && exit 7", create("named"), create("other")),
            );
            assert_eq!(process.exit_code(), Some(7), "{}", process.stderr.text());
            assert_contains(
                process.stderr.text(),
                &[
                    "UNCHECKED",
                    "machine vanishes",
                    "\"failurePolicy\":\"Fail\"",
                ],
            );
            [named, other].iter().for_each(Hooked::wait_until_restored);
        },
        &|| {
            let hooked = broken("killed");
            let process = bypass(
                "killed.example.com",
                "echo started; while kill -0 $PPID; do sleep 0.1; done",
            );
            process.stdout.wait_for("started");
            assert_contains(
                run(&mut apiserver.webhook_tap("status")),
                &["killed.example.com", "bypass"],
            );
            let mut second = bypass("killed", "true");
            assert_eq!(second.exit_code(), Some(2));
            assert_contains(second.stderr.text(), &["already has"]);
            drop(process);
            hooked.wait_until_restored();
        },
        &|| {
            let hooked = broken("slow");
            let mut process = bypass("slow.example.com --ttl 1s", waiting);
            process.stdout.wait_for("started");
            hooked.wait_until_restored();
            assert!(process.is_running());
            process.signal(Signal::TERM);
            assert_eq!(process.exit_code(), Some(143));
        },
        &|| {
            let hooked = broken("rewritten");
            let applied = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "rewritten"}, "webhooks": [{"name": "rewritten.example.com", "failurePolicy": "Ignore"}]});
            let mut process = bypass(
                "rewritten.example.com",
                &format!(
                    "echo '{applied}' | kubectl apply --server-side --field-manager helm -f -"
                ),
            );
            assert_eq!(process.exit_code(), Some(0));
            assert_contains(process.stderr.text(), &["\"helm\"", "left as it is"]);
            assert_eq!(hooked.entry()["failurePolicy"], "Ignore");
        },
        &|| {
            let hooked = broken("absent");
            let output = apiserver
                .webhook_tap("bypass absent.example.com -- no-such-program")
                .output()
                .unwrap();
            assert_eq!(output.status.code(), Some(2));
            let said = String::from_utf8_lossy(&output.stderr);
            assert_contains(said, &["cannot run \"no-such-program\""]);
            hooked.wait_until_restored();
        },
    ]);
    wait_until("nothing is listed", || {
        run(&mut apiserver.webhook_tap("status")).starts_with("Nothing")
    });
}
