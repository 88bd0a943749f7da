//! What `-v` and `RUST_LOG` tell of the requests to a real apiserver.

use std::process::Command;

use serde_json::json;

use crate::support::apiserver::{Apiserver, by_service, webhook};
use crate::support::assert_contains;
use crate::support::pki::CA;
use crate::support::process::Process;
use crate::support::registered_webhook::CONFIGURATIONS;

fn outputs(command: &mut Command) -> (String, String) {
    let mut process = Process::start(command);
    process.exit_code();
    (process.stdout.text(), process.stderr.text())
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn each_request_is_logged_with_its_status_and_time_and_with_no_token_or_body() {
    let apiserver = Apiserver::start(&[]);
    let mut guard = webhook("guard", by_service(443, "/fake-body", &CA.chain));
    guard["clientConfig"]["service"]["name"] = "pods".into();
    apiserver.register("validating", "guard", vec![guard]);
    let service = json!({"metadata": {"name": "pods"}, "spec": {"selector": {"app": "a"}, "ports": [{"port": 443}]}});
    apiserver.create("/api/v1/namespaces/default/services", &service);
    let run = |arguments| outputs(&mut apiserver.webhook_tap(arguments));

    let (report, quiet) = run("check -o json");
    assert_eq!(quiet, "");
    for (stdout, stderr) in [
        run("-v check -o json"),
        run("check -o json --verbose"),
        outputs(
            apiserver
                .webhook_tap("check -o json")
                .env("RUST_LOG", "debug"),
        ),
    ] {
        assert_eq!(stdout, report);
        assert_contains(
            stderr,
            &[
                &format!("GET {CONFIGURATIONS}"),
                "GET /version status=200 took=",
                "/services/absent status=404 took=",
            ],
        );
    }
    assert_contains(run("status -v --as nobody").1, &["status=403"]);

    let mut loudest = apiserver.webhook_tap("-vvv bypass guard.example.com -- true");
    let (_, stderr) = outputs(loudest.env("RUST_LOG", "trace"));
    assert_contains(&stderr, &["sending PATCH", "status=201"]);
    let kubeconfig = std::fs::read_to_string(apiserver.kubeconfig()).unwrap();
    let (_, after) = kubeconfig.split_once("token: ").unwrap();
    let token = after
        .split(['}', ',', '\n'])
        .next()
        .unwrap()
        .trim_matches(['"', ' ']);
    for secret in [token, "Bearer", "fake-body"] {
        assert!(!stderr.contains(secret), "{secret} is in:\n{stderr}");
    }

    let tail = Process::start(&mut apiserver.webhook_tap("tail -v --service default/pods"));
    assert_contains(tail.stderr.wait_for("watch=true"), &["status=200"]);
}
