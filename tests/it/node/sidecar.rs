//! The sidecar goes in, stays, and comes out, and no call fails.

use serde_json::json;

use crate::inject::inject;
use crate::support::check::Checked;
use crate::support::node::{IMAGE, Namespace};
use crate::support::process::run;
use crate::support::proxy::word;
use crate::support::wait_until;

#[test]
#[ignore = "needs a node: run scripts/test"]
fn inject_rotate_restart_and_remove_fail_no_call() {
    let namespace = Namespace::create("lifecycle");
    namespace.install(&namespace.manifests());
    let before = namespace.get("deployment/policy")["spec"].take();
    let apply = |arguments| {
        namespace.apply(&run(&mut namespace.webhook_tap(arguments)));
        namespace.rolled_out("policy");
    };
    namespace.with_no_failed_call(|| {
        namespace.rolled_out_past_direct_connections(|| apply("inject lifecycle.example.com"));
        let record = namespace.tail().pop().unwrap();
        assert_eq!(
            json!([word(&record), record["webhook"], record["notes"]]),
            json!(["denied", "lifecycle.example.com", []])
        );

        let checked = Checked::by(&mut namespace.webhook_tap("check lifecycle.example.com"));
        let sidecar = &checked.report["webhooks"][0]["sidecar"];
        assert_eq!(
            json!([sidecar["in_path"], sidecar["has_certificate"]]),
            json!([true, true])
        );

        let serving = format!(
            "{{certificate=\"serving\"}} {}",
            namespace.issue_certificate().expires()
        );
        for pod in namespace.pods() {
            let metrics = format!(
                "get --raw /api/v1/namespaces/lifecycle/pods/{}:18081/proxy/metrics",
                pod["metadata"]["name"].as_str().unwrap()
            );
            wait_until("the sidecar serves the new certificate", || {
                namespace.kubectl(&metrics).contains(&serving)
            });
        }

        namespace.kubectl("rollout restart deployment/policy");
        namespace.rolled_out("policy");
        apply("inject lifecycle.example.com --remove --stage pods");
        apply("inject lifecycle.example.com --remove");
    });
    let mut after = namespace.get("deployment/policy")["spec"].take();
    after["template"]["metadata"]
        .as_object_mut()
        .unwrap()
        .remove("annotations");
    assert_eq!(after, before);
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn check_names_the_certificate_that_a_sidecar_waits_for() {
    let namespace = Namespace::create("keyless");
    namespace.install(&namespace.manifests());
    namespace.apply(&run(
        &mut namespace.webhook_tap("inject keyless.example.com --tls-secret absent")
    ));
    wait_until("check reports it", || {
        let checked = Checked::by(&mut namespace.webhook_tap("check keyless.example.com"));
        checked.report["webhooks"][0]["sidecar"]["has_certificate"] == false
            && checked.text("keyless").contains("absent")
    });
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn an_ordinary_container_behind_a_numbered_port_goes_in_and_out_in_stages() {
    let namespace = Namespace::create("staged");
    let original = namespace
        .manifests()
        .replace("targetPort: https", "targetPort: 8443");
    namespace.install(&original);
    namespace.with_no_failed_call(|| {
        let early = namespace
            .webhook_tap("inject staged --stage service")
            .output()
            .unwrap();
        assert_eq!(early.status.code(), Some(2));
        assert!(
            String::from_utf8_lossy(&early.stderr).contains("has no sidecar yet")
                && early.stdout.is_empty()
        );
        let mut manifests = original.clone();
        let mut step = |flags: &[&str]| {
            manifests = inject(&manifests, flags);
            namespace.apply(&manifests);
            namespace.rolled_out("policy");
        };
        let restart = || drop(namespace.kubectl("rollout restart deployment/policy"));
        namespace.rolled_out_past_direct_connections(|| step(&["--stage", "pods"]));
        step(&["--stage", "service"]);
        // Open connections still go straight to the webhook, until its pods are replaced.
        namespace.rolled_out_past_direct_connections(restart);
        restart();
        namespace.rolled_out("policy");
        assert!(!namespace.tail().is_empty());
        step(&["--remove", "--stage", "service"]);
        namespace.rolled_out_past_direct_connections(|| step(&["--remove", "--stage", "pods"]));
        assert_eq!(manifests, original);
    });
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_fresh_install_comes_up_when_the_certificate_is_made_after_the_start() {
    for (name, flags) in [
        ("fresh-mounted", &[][..]),
        ("fresh-watched", &["--tls-secret", "policy-tls"]),
    ] {
        let namespace = Namespace::create(name);
        // Like Gatekeeper, this webhook starts on an empty Secret and serves once it is filled.
        let front = json!({
            "name": "webhook", "image": IMAGE, "ports": [{"name": "https", "containerPort": 8443}],
            "args": ["proxy", "--upstream=http://127.0.0.1:8181", "--tls-cert=/certs/tls.crt", "--tls-key=/certs/tls.key", "--wait-for-cert"],
            "volumeMounts": [{"name": "certs", "mountPath": "/certs"}],
        });
        let opa = json!({"name": "opa", "image": "localhost/opa:1", "args": ["run", "--server", "--skip-version-check", "--addr=127.0.0.1:8181", "/policy.rego"]});
        let manifests = namespace.manifests().replace("replicas: 2", "replicas: 1");
        let (start, end) = (
            manifests.find("        - name: opa").unwrap(),
            manifests.find("      # The certificate").unwrap(),
        );
        let manifests = format!(
            "{}        - {front}\n        - {opa}\n{}",
            &manifests[..start],
            &manifests[end..]
        );
        namespace.kubectl("create secret generic policy-tls");
        namespace.apply(&inject(
            &manifests,
            &[flags, &["--kube-version", "1.34"]].concat(),
        ));

        let status = || namespace.pods().pop().unwrap_or_default()["status"].take();
        wait_until("the webhook's containers run", || {
            (0..2).all(|index| status()["containerStatuses"][index]["started"] == true)
        });
        assert_eq!(status()["initContainerStatuses"][0]["ready"], false);
        namespace.issue_certificate();
        namespace.wait_until_served();
        assert_eq!(status()["initContainerStatuses"][0]["restartCount"], 0);
        wait_until("the sidecar has the calls", || {
            namespace
                .tail()
                .iter()
                .any(|record| word(record) == "denied")
        });
    }
}
