//! `check` with real pods behind the port-forward.

use std::process::Command;

use crate::support::check::CheckRun;
use crate::support::node::Namespace;
use crate::support::pki::{CA, Pair, days, for_names};
use crate::support::process::run;
use crate::support::{assert_contains, in_repository, wait_until};

fn check(namespace: &Namespace, flags: &str) -> CheckRun {
    CheckRun::by(&mut namespace.webhook_tap(&format!("check {} {flags}", namespace.name)))
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_port_that_is_dropped_for_the_apiserver_only_is_found_under_ignore() {
    let namespace = Namespace::create("walled");
    namespace.install(
        &namespace
            .manifests()
            .replace(
                "    sideEffects:",
                "    failurePolicy: Ignore\n    timeoutSeconds: 2\n    sideEffects:",
            )
            .replace("8443", "8000")
            .replace(
                "httpGet: {path: /health, port: https, scheme: HTTPS}",
                "exec: {command: [/opa, version]}\n            timeoutSeconds: 20",
            ),
    );
    let healthy = check(&namespace, "--probe");
    assert_eq!(
        (
            healthy
                .about("walled")
                .iter()
                .filter(|found| found.starts_with("error"))
                .count(),
            &healthy.report["probes"][0]["failed"]
        ),
        (0, &0.into())
    );

    // A port-forward enters the pod's own network, and so does not pass this rule.
    run(Command::new("iptables").args("-I OUTPUT -p tcp --dport 8000 -j DROP".split(' ')));
    let (unprobed, walled) = (check(&namespace, ""), check(&namespace, "--probe"));
    run(Command::new("iptables").args("-D OUTPUT -p tcp --dport 8000 -j DROP".split(' ')));
    assert_contains(
        unprobed.text("walled"),
        &["a GET through its service proxy got no answer"],
    );
    assert_eq!(healthy.report["not_checked"], serde_json::json!([]));
    assert!(
        walled.code == 1
            && walled
                .about("walled")
                .contains(&"error unreachable_from_apiserver".into()),
        "{}",
        walled.report
    );
    assert_contains(
        walled.text("walled"),
        &["the webhook answers directly, but the apiserver cannot reach pod port 8000"],
    );
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn each_replicas_certificate_and_port_is_tried() {
    let namespace = Namespace::create("replicas");
    let manifests = namespace.manifests().replace("replicas: 2", "replicas: 1");
    namespace.install(&manifests);
    assert_eq!(
        check(&namespace, "").about("replicas"),
        ["warning single_replica"]
    );

    Pair::ca("stranger", None, |_| {})
        .leaf(for_names(&["policy.replicas.svc"]))
        .write(namespace.folder.path(), "other");
    namespace.kubectl("create secret tls other-tls --cert other.crt --key other.key");
    let deployment = manifests
        .split("---\n")
        .find(|document| document.contains("kind: Deployment"))
        .unwrap();
    namespace.apply(
        &deployment
            .replace("  name: policy\n", "  name: other\n")
            .replace("policy-tls", "other-tls"),
    );
    let expected = [
        "error cert_unknown_authority",
        "error mixed_endpoints",
        "error replicas_disagree",
    ];
    wait_until("the stranger is found", || {
        check(&namespace, "").about("replicas") == expected
    });

    namespace
        .kubectl(r#"patch service policy -p {"spec":{"ports":[{"port":443,"targetPort":9090}]}}"#);
    wait_until("the port is found closed", || {
        check(&namespace, "")
            .about("replicas")
            .starts_with(&["error connect_refused".into()])
    });
    assert!(
        check(&namespace, "")
            .about("replicas")
            .contains(&"error target_port_mismatch".into())
    );
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn an_open_route_is_seen_with_no_write_and_a_cpu_limit_is_named() {
    let namespace = Namespace::create("limited");
    let manifests = namespace.manifests().replace("replicas: 2", "replicas: 1");
    namespace.install(&manifests);
    let hops = &check(&namespace, "").report["webhooks"][0]["hops"];
    assert_eq!(hops[3], serde_json::json!({"hop": "route", "status": "ok"}));

    namespace.kubectl("set resources deployment/policy --limits cpu=20m --requests cpu=20m");
    namespace.rolled_out("policy");
    wait_until("the throttling is found", || {
        // An idle container is not throttled, and starting up may be over too soon to tell.
        for _ in 0..100 {
            let _ = namespace.check_call();
        }
        check(&namespace, "")
            .text("limited")
            .contains("of its CPU periods since it started (limit 20m)")
    });
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn the_example_job_waits_for_a_webhook_that_is_installed_with_it() {
    let namespace = Namespace::create("awaited");
    let job = std::fs::read_to_string(in_repository("manifests/wait/job.yaml")).unwrap();
    let job = job.replace("namespace: hooks", "namespace: awaited");
    namespace.apply(&job.replace("policy.example.com", "awaited.example.com"));
    // With no certificate, the webhook's pod cannot start.
    namespace.apply(&namespace.manifests().replace("replicas: 2", "replicas: 1"));
    let status = || namespace.get("job/wait-for-webhook")["status"].take();
    wait_until("the Job runs", || status()["ready"] == 1);
    namespace.issue_certificate();
    namespace.rolled_out("policy");
    wait_until("the Job ends", || status()["active"].is_null());
    let log = namespace.kubectl("logs job/wait-for-webhook");
    assert_contains(&log, &["0 errors", "0 of 1 call failed"]);
    wait_until("it has succeeded", || status()["succeeded"] == 1);
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn the_fixes_that_need_a_controller_end_their_findings() {
    let namespace = Namespace::create("mended");
    namespace.install(&namespace.manifests());
    let wrong_port =
        r#"patch service policy -p {"spec":{"ports":[{"port":443,"targetPort":"other"}]}}"#;
    for (fault, code) in [
        ("scale deployment/policy --replicas 1", "single_replica"),
        ("scale deployment/policy --replicas 0", "no_endpoints"),
        (wrong_port, "target_port_mismatch"),
    ] {
        namespace.kubectl(fault);
        namespace.rolled_out("policy");
        let has_it = || {
            check(&namespace, "")
                .about("mended")
                .iter()
                .any(|found| found.ends_with(code))
        };
        wait_until(code, has_it);
        namespace.shell(&check(&namespace, "").fix_command("mended", code));
        wait_until("all is well", || {
            check(&namespace, "").about("mended").is_empty()
        });
    }
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn the_restart_that_is_advised_for_a_stale_certificate_ends_the_finding() {
    let namespace = Namespace::create("stale");
    namespace.store_certificate(&CA.leaf(|leaf| {
        for_names(&["policy.stale.svc"])(leaf);
        leaf.not_after = days(-1);
    }));
    // OPA would otherwise load a new certificate as soon as the file changes.
    let manifests = namespace.manifests();
    namespace.apply(&manifests.replace("--log-level=error", "--tls-cert-refresh-period=24h"));
    namespace.rolled_out("policy");
    namespace.issue_certificate();

    namespace.shell(&check(&namespace, "").fix_command("stale", "stale_certificate"));
    namespace.rolled_out("policy");
    wait_until("nothing is found", || {
        check(&namespace, "").about("stale").is_empty()
    });
}
