//! Load from a pod and through a port-forward, and a capture that crosses one.

use rustix::process::Signal;
use serde_json::json;

use crate::bench::{CommandOutput, TestFolder};
use crate::live_view::view_port;
use crate::support::http::get_plain;
use crate::support::node::{IMAGE, Namespace};
use crate::support::process::Process;
use crate::support::{assert_contains, wait_until};

#[test]
#[ignore = "needs a node: run scripts/test-node"]
fn load_reaches_every_replica_and_a_capture_reaches_the_laptop() {
    let namespace = Namespace::create("bench");
    namespace.install(&namespace.manifests());
    let objects = || namespace.kubectl("get pods,configmaps,secrets -o name");
    let before = objects();
    let run = |arguments: &str| CommandOutput::of(&mut namespace.webhook_tap(arguments));

    let ran = run(&format!(
        "bench bench.example.com --yes --duration 1s --in-cluster --image {IMAGE}"
    ));
    assert_eq!(
        (ran.code, &ran.json["outcomes"]),
        (0, &json!({"allowed": 20})),
        "{}",
        ran.stderr
    );
    assert_eq!(
        [
            &ran.json["replicas"][0]["sent"],
            &ran.json["replicas"][1]["sent"]
        ],
        [10, 10]
    );
    wait_until("the pod has gone", || objects() == before);

    let forwarded = run("bench bench.example.com --yes --duration 1s");
    assert_eq!(forwarded.code, 0, "{}", forwarded.stderr);
    assert_contains(
        forwarded.stderr,
        &["only one replica", "the times include the port-forward"],
    );

    let folder = TestFolder::new();
    let file = folder.0.path().join("calls.cap");
    let flags = format!(
        "--capture {} --keep /data --redact /data/token --ui-listen :0",
        file.display()
    );
    let mut attach =
        Process::start(&mut namespace.webhook_tap(&format!("attach bench.example.com {flags}")));
    attach.stderr.wait_for("attached until");
    let capture = || std::fs::read_to_string(&file).unwrap();
    wait_until("a call is captured", || {
        namespace.call(json!({"note": "only-in-the-body", "token": "hunter2"}));
        capture().contains("only-in-the-body")
    });
    wait_until("the live view has a call", || {
        get_plain(view_port(&attach), "/calls").json()["last"].as_u64() > Some(0)
    });
    for pod in namespace
        .kubectl("get pods -o name")
        .lines()
        .filter(|name| name.contains("webhook-tap"))
    {
        assert!(
            !namespace
                .kubectl(&format!("logs {pod}"))
                .contains("only-in-the-body")
        );
    }
    attach.signal(Signal::INT);
    assert_eq!(attach.exit_code(), Some(0));
    assert!(!capture().contains("hunter2"));

    let replayed = run(&format!(
        "replay {} --to bench.example.com --yes",
        file.display()
    ));
    assert_eq!(
        (replayed.code, &replayed.json["changed"]),
        (0, &json!([])),
        "{}",
        replayed.stderr
    );
    assert!(!replayed.stderr.contains("--in-cluster"));
    assert_contains(replayed.stderr, &["port-forward", "only one replica"]);
}
