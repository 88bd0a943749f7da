//! A webhook's container dies behind the sidecar.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::inject::inject;
use crate::live_view::view_port;
use crate::support::http::get_plain;
use crate::support::node::{IMAGE, Namespace};
use crate::support::process::{Process, run};
use crate::support::{assert_contains, problems_in, wait_until};

#[test]
#[ignore = "needs a node: run scripts/test"]
fn tail_joins_a_failed_call_to_the_oom_kill() {
    let namespace = Namespace::create("oom");
    // On a busy machine it takes a while to fill the memory.
    let manifests = namespace.manifests() + "    timeoutSeconds: 30\n";
    namespace.install(&inject(&manifests, &["--kube-version", "1.34"]));
    let mut tail = Process::start(&mut namespace.webhook_tap(
        "tail oom.example.com --failed --kind ConfigMap --namespace default --ui-listen :0",
    ));
    tail.stderr.wait_for("reading 2 pods");

    let error = namespace.call(json!({"hog": "900000000"})).text();
    assert_contains(&error, &["webhook-tap: eof_before_response"]);
    tail.stdout.wait_for("OOM-killed");
    wait_until("the live view has it", || {
        get_plain(view_port(&tail), "/calls")
            .text()
            .contains("OOM-killed")
    });
    tail.signal(Signal::INT);
    assert_eq!(tail.exit_code(), Some(0));
    let record: Value = serde_json::from_str(&tail.stdout.text()).unwrap();
    assert_contains(error, &[record["trace_id"].as_str().unwrap()]);
    assert_eq!(
        record["pod_event"],
        "the container opa was OOM-killed at that moment (OOMKilled, memory limit 128Mi)"
    );

    // Afterwards too, as when someone is paged first and looks second.
    assert!(namespace.tail().contains(&record));
    for filter in [
        "--request-user nobody",
        "--kind Pod",
        "--slower-than 1h",
        "-n other",
    ] {
        assert_eq!(
            run(&mut namespace.webhook_tap(&format!("tail oom --no-follow {filter}"))),
            ""
        );
    }
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn once_a_dead_replica_has_left_the_service_no_call_fails_with_or_without_us() {
    for (name, with_sidecar) in [("dead-direct", false), ("dead-tapped", true)] {
        let namespace = Namespace::create(name);
        let manifests = namespace.manifests();
        namespace.install(&if with_sidecar {
            inject(&manifests, &["--kube-version", "1.34"])
        } else {
            manifests
        });
        // Calls at once, so that the apiserver holds idle connections to both replicas.
        let many_calls = || problems_in(&[(); 200], |()| namespace.check_call());
        assert_eq!(many_calls(), "");

        // With this image the container exits as soon as it starts, so it stays dead.
        let pod = namespace.pods().remove(0);
        let (victim, address) = (
            pod["metadata"]["name"].as_str().unwrap(),
            pod["status"]["podIP"].as_str().unwrap(),
        );
        namespace.kubectl(&format!("set image pod/{victim} opa={IMAGE}"));
        wait_until("the webhook is dead", || {
            namespace.get(&format!("pod/{victim}"))["status"]["containerStatuses"][0]["restartCount"]
                != 0
        });
        wait_until("kube-proxy has dropped it", || {
            !run(&mut Command::new("iptables-save")).contains(&format!("{address}:"))
        });
        let failures = many_calls();
        let log = || namespace.kubectl(&format!("logs {victim} -c webhook-tap --tail=3"));
        assert!(
            failures.is_empty(),
            "{name}: {failures}\nthe dead replica's sidecar logged:\n{}",
            log()
        );
    }
}
