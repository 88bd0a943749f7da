//! Several real apiservers behind one balancer.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::bench::{CommandOutput, TestFolder};
use crate::support::apiserver::{by_service, by_url, config_map, webhook};
use crate::support::balancer::DeadBackend;
use crate::support::control_plane::ControlPlane;
use crate::support::pki::CA;
use crate::support::process::{Process, run};
use crate::support::webhook::{Webhook, allow};
use crate::support::{assert_contains, wait_until};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_staged_faults_are_real() {
    let (plane, hook) = (ControlPlane::start(2, &[]), Webhook::start(allow));
    let (healthy, faulty) = (&plane.members[0], &plane.members[1]);
    let entries = vec![
        webhook("url", by_url(hook.port, "/", &CA.chain)),
        webhook("service", by_service(hook.port, "/", &CA.chain)),
    ];
    let lag = Duration::from_secs(3);
    faulty.set_lag(lag);
    let start = Instant::now();
    healthy.register("validating", "a", entries);
    faulty.wait_until_in_force("validating", "a");
    assert!(start.elapsed() >= lag);

    let statuses = || {
        [(healthy, "url"), (faulty, "url"), (faulty, "service")]
            .map(|(member, name)| member.dry_run(name, json!({})).status())
    };
    assert_eq!(statuses(), [201, 201, 201]);
    faulty.cut_off(true);
    wait_until("its connection is cut", || statuses() == [201, 500, 201]);
    faulty.cut_off(false);
    faulty.set_lag(Duration::ZERO);
    faulty.restart(|| assert!(faulty.try_request("GET", "/api", &json!(null)).is_none()));
    assert_eq!(statuses(), [201, 201, 201]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_balancer_that_offers_a_dead_apiserver_fails_no_command() {
    let (plane, hook) = (ControlPlane::start(2, &[]), Webhook::start(allow));
    let entry = webhook("good", by_url(hook.port, "/", &CA.chain));
    plane.register("validating", "live", vec![entry]);
    let (alive, dead) = (plane.members[0].port, plane.members[1].port);
    plane.members[1].kill();
    plane.set_listed(1);
    let mut manifest = config_map("good", json!({}));
    manifest["apiVersion"] = "v1".into();
    manifest["kind"] = "ConfigMap".into();
    let folder = TestFolder::new().with("object.json", manifest.to_string());
    let trace = format!(
        "trace --yes -f {}",
        folder.0.path().join("object.json").display()
    );
    let quick = ["status", "bypass good.example.com -- true"];
    let others = [
        &trace,
        "top --once --interval 300ms",
        "check good.example.com --probe",
        "bench good.example.com --yes --through-apiserver --duration 500ms",
    ];

    for (treatment, commands) in [
        (DeadBackend::Close, [&quick[..], &others].concat()),
        (DeadBackend::Reset, quick.into()),
        (DeadBackend::Hang, quick.into()),
    ] {
        plane.balancer.treat_dead(treatment);
        for arguments in commands {
            plane.balancer.offer(&[dead, alive]);
            let mut process = Process::start(&mut plane.webhook_tap(arguments));
            let code = process.exit_code();
            let output = process.stdout.text() + &process.stderr.text();
            assert_eq!(code, Some(0), "{treatment:?}, {arguments}: {output}");
        }
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn bench_passes_a_webhook_only_if_it_answered_every_apiserver() {
    let (plane, hook) = (ControlPlane::start(3, &[]), Webhook::start(allow));
    let entry = |name, field: &str, value: Value| {
        let mut entry = webhook(name, by_url(hook.port, "/", &CA.chain));
        entry[field] = value;
        entry
    };
    let never = json!([{"name": "never", "expression": "object.metadata.name == 'never'"}]);
    let entries = vec![
        entry("open", "failurePolicy", "Ignore".into()),
        entry("closed", "failurePolicy", "Fail".into()),
        entry("unmatched", "matchConditions", never),
    ];
    // This user may do anything but read /metrics.
    let rule = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]});
    let role = json!({"metadata": {"name": "objects"}, "rules": [rule]});
    plane.members[0].create("/apis/rbac.authorization.k8s.io/v1/clusterroles", &role);
    run(&mut plane.kubectl("create clusterrolebinding objects --clusterrole objects --user plain"));
    plane.register("validating", "live", entries);
    let command = |arguments: &str| {
        plane.webhook_tap(&format!("bench --yes --through-apiserver {arguments}"))
    };
    let bench = |arguments: &str, code| {
        let ran = CommandOutput::of(&mut command(&format!("--duration 500ms {arguments}")));
        assert_eq!(ran.code, code, "{arguments}: {}\n{}", ran.json, ran.stderr);
        ran
    };

    for member in &plane.members {
        member.cut_off(true);
        let ran = bench("open --fail-if failed>1%", 1);
        assert_eq!(ran.json["outcomes"]["failed"], ran.json["failed_open"]);
        bench("closed --as plain", 1);
        member.cut_off(false);
    }
    // Each apiserver now has failures from before the run.
    assert_eq!(bench("open", 0).json["failed_open"], 0);
    bench("closed --as plain", 0);
    assert_contains(bench("open --as plain", 2).stderr, &["/metrics"]);
    assert_contains(bench("unmatched", 2).stderr, &["counted no call"]);
    plane.members.iter().for_each(|member| member.cut_off(true));
    assert_eq!(bench("open --sweep", 1).json["highest_rate"], Value::Null);
    plane
        .members
        .iter()
        .for_each(|member| member.cut_off(false));

    let earlier_calls = hook.requests().len();
    let mut running = Process::start(&mut command("open --duration 3s"));
    hook.wait_for_requests(earlier_calls + 10);
    plane.members[2].kill();
    assert_eq!(running.exit_code(), Some(0), "{}", running.stderr.text());
    assert_contains(bench("open", 0).stderr, &["only 2 of 3 apiservers"]);
}
