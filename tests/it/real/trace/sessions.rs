//! Tracing while the cluster changes: behind a balancer with a late apiserver, and during a bypass.

use std::process::Command;
use std::time::Duration;

use serde_json::json;

use super::cluster::{
    TraceCluster, TraceOutput, add, allowed, config_map, denied, entry, has_policies,
    times_policies, with,
};
use crate::support::control_plane::ControlPlane;
use crate::support::process::Process;
use crate::support::webhook::{Webhook, refusing_port, respond};

fn output_of(command: &mut Command) -> TraceOutput {
    let mut process = Process::start(command);
    TraceOutput {
        code: process.exit_code().unwrap(),
        stdout: process.stdout.text(),
        stderr: process.stderr.text(),
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn an_apiserver_that_learns_late_or_is_dead_costs_no_step() {
    let plane = ControlPlane::start(3, &[]);
    let server = Webhook::start(|request| {
        let response = match request.second_word().split('?').next().unwrap() {
            "/label" => add("/metadata/labels/seen", json!("yes")),
            "/deny" if request.json()["request"]["name"] == "settings" => denied("no"),
            _ => allowed(),
        };
        vec![respond(request, response)]
    });
    let hook = |name: &str| entry(name, "configmaps", server.port, &format!("/{name}"));
    plane.register("mutating", "hooks", vec![hook("label")]);
    let folder = tempfile::TempDir::new().unwrap();
    let file = folder.path().join("object.json");
    let trace = |data| {
        std::fs::write(&file, config_map(data).to_string()).unwrap();
        output_of(plane.webhook_tap("trace -y -o json -f").arg(&file))
    };

    // The late apiserver knows neither these nor the trace's own objects.
    plane.members[2].set_lag(Duration::from_secs(600));
    let validating = vec![hook("deny"), hook("one"), hook("two")];
    plane.members[0].register("validating", "hooks", validating);
    let mut policy = "";
    if has_policies() {
        let spec = json!({"validations": [{"expression": "true"}]});
        super::cluster::create_policy(&plane.members[0], "fine", "configmaps", "Deny", spec);
        policy = "fine allowed, ";
    }
    let verdicts = "deny denied, one allowed, two allowed";
    for round in 0..4 {
        if round == 3 {
            plane.members[1].kill();
        }
        let traced = trace(json!({"a": "1"}));
        traced.assert_adds_up();
        let expected = format!("built-in allowed, label patched, {policy}{verdicts}");
        assert_eq!((traced.code, traced.steps(0).join(", ")), (1, expected));
        if has_policies() {
            assert_eq!(traced.step("fine")["took_ms"].is_number(), times_policies());
        }
    }

    // With only a late one left, the trace waits, also for an object that validation refuses.
    plane.members[0].set_lag(Duration::from_secs(3));
    plane.balancer.offer(&[plane.members[0].port]);
    let invalid = trace(json!({"not a key": "1"}));
    let steps = invalid.steps(0).join(", ");
    let expected = format!("built-in allowed, label patched, built-in denied, {verdicts}");
    assert_eq!(steps, expected);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn during_a_bypass_each_webhook_acts_once_and_the_steps_add_up() {
    let cluster = TraceCluster::start();
    let (_held, closed_port) = refusing_port();
    let only_ours = json!({"objectSelector": {"matchLabels": {"app": "web"}}});
    let dead = with(entry("dead", "configmaps", closed_port, "/"), only_ours);
    let label = cluster.hook("label", "configmaps", |_| {
        add("/metadata/labels/seen", json!("yes"))
    });
    cluster
        .apiserver
        .register("mutating", "hooks", vec![dead, label]);
    let trace = cluster.command(&[config_map(json!({}))], "-y -o json");
    let mut bypass = cluster.apiserver.webhook_tap("bypass dead.example.com --");
    let traced = cluster.finish(bypass.arg(trace.get_program()).args(trace.get_args()));
    traced.assert_adds_up();
    assert_eq!(traced.json()["objects"][0]["result"], "admitted");
    let mut steps = traced.steps(0);
    steps.retain(|step| step.starts_with("dead"));
    assert_eq!(steps, ["dead failed"]);
    let session = &traced.json()["sessions"][0];
    assert_eq!(
        [&session["webhook"], &session["kind"]],
        ["dead.example.com", "bypass"]
    );
    assert_eq!(traced.step("label")["outcome"], "patched");
    assert!(!traced.stdout.contains(".marker."), "{}", traced.stdout);
}
