//! How the text of a trace reads, and what a trace makes of a cluster that is busy or changes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use serde_json::{Value, json};

use super::cluster::{ADMISSION, TraceCluster, add, allowed, config_map, entry, pod, with};
use crate::support::assert_contains;
use crate::support::relay::Relay;
use crate::support::webhook::refusing_port;

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_answer_is_first_and_a_large_patch_is_one_line_unless_all_is_asked_for() {
    let cluster = TraceCluster::start();
    let volumes: Vec<_> = (0..5)
        .map(|index| json!({"name": format!("v{index}"), "emptyDir": {}}))
        .collect();
    let mesh = cluster.hook("mesh", "pods", move |_| {
        add("/spec/volumes", json!(volumes))
    });
    let proxy = cluster.hook("proxy", "pods", |request| {
        match request["object"]["spec"]["containers"][1] {
            Value::Null => add(
                "/spec/containers/-",
                json!({"name": "proxy", "image": "p", "args": ["x".repeat(300)]}),
            ),
            _ => allowed(),
        }
    });
    let role = cluster.hook("role", "pods", |_| {
        add(
            "/spec/containers/0/env",
            json!([{"name": "ROLE_TOKEN", "value": "arn:example:role/web"}]),
        )
    });
    cluster
        .apiserver
        .register("mutating", "hooks", vec![mesh, proxy, role]);

    let short = cluster.trace(&pod(), "").stdout;
    let first = short.lines().next().unwrap();
    assert!(
        first.starts_with("admitted in ") && first.contains("changed by mesh.example.com"),
        "{short}"
    );
    assert_contains(&short, &["+ container proxy\n"]);
    assert!(
        !short.contains("xxxx") && !short.contains("role/web"),
        "{short}"
    );
    assert_contains(
        cluster.trace(&pod(), "--full").stdout,
        &["+ /spec/containers/1: {", "/spec/dnsPolicy"],
    );
    assert_contains(
        cluster.trace(&pod(), "--keep-env").stdout,
        &["arn:example:role/web"],
    );
    let log = std::fs::read_to_string(
        cluster
            .apiserver
            .kubeconfig()
            .with_file_name("apiserver.log"),
    )
    .unwrap();
    assert!(log.contains("webhook-tap") && !log.contains("role/web"));
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_webhook_that_moves_during_a_trace_is_not_blamed() {
    let (_held, closed_port) = refusing_port();
    let cluster = Arc::new(TraceCluster::start());
    let only_ours = json!({"objectSelector": {"matchLabels": {"app": "web"}}});
    let home = with(
        cluster.hook("moved", "configmaps", |_| allowed()),
        only_ours.clone(),
    );
    // As when an attach ends: the trace has copied an address at which nothing listens any more.
    let away = with(
        entry("moved", "configmaps", closed_port, "/"),
        only_ours.clone(),
    );
    let (shared, has_moved) = (Arc::downgrade(&cluster), AtomicBool::new(false));
    let mover = cluster.hook("mover", "configmaps", move |_| {
        if !has_moved.swap(true, Ordering::SeqCst) {
            let path = format!("{ADMISSION}/validatingwebhookconfigurations/hooks");
            let cluster = Weak::upgrade(&shared).unwrap();
            cluster
                .apiserver
                .request("PATCH", &path, &json!({"webhooks": [home]}));
        }
        allowed()
    });
    cluster
        .apiserver
        .register("validating", "hooks", vec![away]);
    cluster
        .apiserver
        .register("mutating", "hooks", vec![with(mover, only_ours)]);
    let traced = cluster.trace(&config_map(json!({})), "-o json");
    assert_eq!(
        (traced.code, &traced.step("moved")["outcome"]),
        (0, &json!("allowed"))
    );
    assert_contains(traced.stderr, &["starts again"]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn throttling_is_no_verdict_and_static_webhooks_are_noticed() {
    let cluster = TraceCluster::start();
    let relay = Relay::start(&cluster.apiserver);
    let through_relay = |command: &str| {
        let arguments = format!("{command} -o json -f {}", cluster.file(&[pod()]));
        cluster.finish(&mut relay.webhook_tap(&arguments))
    };
    relay.throttle(1, 1, |request| request.path.contains("dryRun"));
    let throttled = through_relay("trace");
    assert_eq!(
        (throttled.code, throttled.steps(0)),
        (0, vec!["built-in patched".into()])
    );

    // No apiserver that can be installed here has them yet, so only its metric is staged.
    relay.claim_metrics(
        "apiserver_manifest_admission_config_controller_last_config_info\
         {apiserver_id_hash=\"a\",hash=\"b\",plugin=\"MutatingAdmissionWebhook\"} 1\n",
    );
    let traced = through_relay("trace");
    assert_eq!(
        traced.json()["objects"][0]["steps"][0]["together_with"],
        "static"
    );
    for output in [traced, through_relay("check")] {
        assert_contains(
            output.json()["not_checked"].to_string(),
            &["disk for MutatingAdmissionWebhook"],
        );
    }
}
