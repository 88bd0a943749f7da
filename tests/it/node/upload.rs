//! `attach` and `bench --in-cluster` with no image of ours, in one that holds only busybox.

use std::process::Command;
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::attach::vanish;
use super::deployed_webhook::{DeployedWebhook, snapshot};
use crate::bench::CommandOutput;
use crate::support::process::{Process, run};
use crate::support::{assert_contains, in_repository, wait_until};

const STOCK_IMAGE: &str = "localhost/busybox:1";

/// As a user who has only the roles that we ship, in a namespace that is `restricted`.
fn scene(name: &'static str) -> DeployedWebhook {
    let scene = DeployedWebhook::new(name);
    let namespace = &scene.namespace;
    namespace.kubectl(&format!(
        "label namespace {name} pod-security.kubernetes.io/enforce=restricted"
    ));
    let mut apply = namespace.command("kubectl");
    run(apply
        .args(["apply", "--server-side", "--force-conflicts", "-f"])
        .arg(in_repository("manifests/rbac")));
    for role in ["read", "redirect", "pods"] {
        namespace.kubectl(&format!(
            "create clusterrolebinding {name}-{role} --clusterrole webhook-tap-{role} --user {name}"
        ));
    }
    scene
}

fn without_image(scene: &DeployedWebhook, command: &str, flags: &str) -> Command {
    let name = scene.namespace.name;
    let arguments = format!("{command} {name}.example.com --as {name} {flags}");
    let mut command = scene.namespace.webhook_tap(&arguments);
    command.env_remove("WEBHOOK_TAP_IMAGE");
    command
}

fn attach(scene: &DeployedWebhook) -> Process {
    let flags = format!("--base-image {STOCK_IMAGE}");
    Process::start(&mut without_image(scene, "attach", &flags))
}

#[test]
#[ignore = "needs a node: run scripts/test-node"]
fn attach_shows_a_call_and_is_undone_after_sigkill() {
    let scene = scene("upload");
    scene.namespace.with_no_failed_call(|| {
        let start = Instant::now();
        let attach = attach(&scene);
        let first = attach.stdout.wait_for("{\"schema\"");
        println!("the first call was on screen after {:?}", start.elapsed());
        println!("{}", attach.stderr.text());
        assert_contains(first, &["\"outcome\":\"denied\""]);
        let images = scene.namespace.kubectl(
            "get pods -l app.kubernetes.io/managed-by=webhook-tap -o jsonpath={.items[*].spec.containers[*].image}",
        );
        let janitor = scene.janitor_pod();
        let janitors = scene.namespace.kubectl(&format!("get {janitor} -o jsonpath={{.spec.containers[*].image}}"));
        assert_eq!([images, janitors], [STOCK_IMAGE; 2]);
        attach.signal(Signal::KILL);
        scene.wait_until_as_before(&attach);
    });

    // Before the pods have their binary.
    let killed = attach(&scene);
    killed.stderr.wait_for("created the pods");
    killed.signal(Signal::KILL);
    scene.wait_until_as_before(&killed);
}

#[test]
#[ignore = "needs a node: run scripts/test-node"]
fn an_uploaded_janitor_restores_alone_after_a_restart_and_when_it_is_evicted() {
    let scene = scene("upload-janitor");
    let vanished = attach(&scene);
    vanished.stderr.wait_for("attached until");
    let record = vanished.stderr.wait_for("wrote the undo record ");
    let record = record.split('.').next().unwrap();
    let in_pod = format!("janitor --in-cluster --record {record}");
    let janitor = run(Command::new("pgrep").args(["-f", &in_pod]));
    vanish(&vanished);
    let janitor = Pid::from_raw(janitor.trim().parse().unwrap()).unwrap();
    kill_process(janitor, Signal::KILL).unwrap();
    scene.wait_until_as_before(&vanished);

    let vanished = attach(&scene);
    vanished.stderr.wait_for("attached until");
    let janitor = scene.janitor_pod();
    vanish(&vanished);
    scene
        .namespace
        .kubectl(&format!("delete {janitor} --wait=false"));
    scene.wait_until_as_before(&vanished);
}

#[test]
#[ignore = "needs a node: run scripts/test-node"]
fn bench_looks_up_a_name_in_the_pod_and_a_base_image_without_a_shell_leaves_nothing() {
    let scene = scene("upload-bench");
    let namespace = &scene.namespace;
    let bench = |image: &str| {
        let flags = format!("--yes --duration 1s --in-cluster --base-image {image}");
        CommandOutput::of(&mut without_image(&scene, "bench", &flags))
    };
    let refused = bench("localhost/opa:1");
    assert_eq!(refused.code, 2);
    assert_contains(refused.stderr, &["\"sh\"", "--base-image"]);
    wait_until("the pod has gone", || snapshot(namespace) == scene.before);

    let config = &scene.before[3][0]["clientConfig"];
    let path = config["service"]["path"].as_str().unwrap_or("/");
    let by_name = json!({
        "url": format!("https://policy.upload-bench.svc{path}"),
        "caBundle": config["caBundle"],
    });
    let patch = json!([{"op": "replace", "path": "/webhooks/0/clientConfig", "value": by_name}]);
    run(namespace
        .command("kubectl")
        .args(["patch", "validatingwebhookconfiguration", namespace.name])
        .args(["--type=json", "-p", &patch.to_string()]));
    let ran = bench(STOCK_IMAGE);
    assert_eq!(
        (ran.code, &ran.json["outcomes"]),
        (0, &json!({"allowed": 20})),
        "{}",
        ran.stderr
    );
    wait_until("the pod has gone", || {
        snapshot(namespace)[0] == scene.before[0]
    });
}
