//! The commands of `docs/guides/develop-a-webhook.md`, run as they are written but for their
//! addresses.

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use super::injector::{injector_but, mutator, old_types_diff};
use crate::bench::TestFolder;
use crate::support::http::Client;
use crate::support::pki::{CA, SERVING};
use crate::support::process::{Process, run};
use crate::support::webhook::Webhook;
use crate::support::{BINARY, SERVICE, assert_contains, free_ports};

#[test]
fn the_guide_takes_a_sound_build_through_and_stops_one_with_old_types() {
    let blocks = include_str!("../../../docs/guides/develop-a-webhook.md")
        .split("```sh\n")
        .skip(1);
    let blocks: Vec<_> = blocks
        .map(|block| block.split("```").next().unwrap())
        .collect();
    let (desk, port) = (TestFolder::new().with("ca.crt", &CA.chain), free_ports(1));
    SERVING.write(desk.0.path(), "tls");
    let shell = |script: &str, webhook: &Webhook| {
        let script = script
            .replace("https://127.0.0.1:9443", &webhook.url())
            .replace("127.0.0.1:8443", &format!("127.0.0.1:{port}"))
            .replace("injector.default.svc", SERVICE)
            // How long it runs and how fast the machine is are not what is tested.
            .replace("--duration 10s", "--duration 1s")
            .replace("p99>200ms", "p99>10s");
        let folder = Path::new(BINARY).parent().unwrap().display();
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", &script])
            .current_dir(desk.0.path())
            .env_clear();
        shell.env("PATH", format!("{folder}:/usr/bin:/bin"));
        shell
    };

    let released = injector_but(|_, _| None);
    let mut proxy = Process::start(&mut shell(&format!("exec {}", blocks[0]), &released));
    proxy.stderr.wait_for("listening on");
    let spec = json!({"containers": [{"name": "app", "image": "app"}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec});
    let kind = json!({"group": "", "version": "v1", "kind": "Pod"});
    let request =
        json!({"uid": "the-first-call", "kind": kind, "operation": "CREATE", "object": pod});
    let review =
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
    assert_eq!(
        Client::to(port)
            .review(review.to_string().as_bytes())
            .status(),
        200
    );
    proxy.signal(Signal::INT);
    assert_eq!(proxy.exit_code(), Some(0));

    let in_ci = blocks[1..].concat();
    let printed = run(&mut shell(&in_ci, &injector_but(|_, _| None)));
    assert_contains(
        printed,
        &["0 of 1 call changed", "11 passed, 0 failed", "patched"],
    );
    let stopped = shell(&in_ci, &mutator(old_types_diff)).output().unwrap();
    assert_eq!(stopped.status.code(), Some(1));
    assert!(
        desk.0
            .path()
            .join("failures/keeps_unknown_fields.json")
            .exists()
    );
    assert_contains(
        std::fs::read_to_string(desk.0.path().join("contract.xml")).unwrap(),
        &[r#"failures="1""#],
    );
}
