//! Faults inside a webhook, which must not be laid to the network.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};

use crate::real::trace::cluster::{TraceCluster, add, allowed, denied, pod, with};
use crate::support::apiserver::{Apiserver, by_service, webhook};
use crate::support::check::check;
use crate::support::http::{Message, with_length};
use crate::support::pki::CA;
use crate::support::webhook::{Act, Webhook, allow, respond, silent_port};
use crate::support::{assert_contains, poll, wait_until};

/// A handler that works for this long, as the fault demands.
fn work_for(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

fn path(request: &Message) -> &str {
    request.second_word()[1..].split('?').next().unwrap()
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_slow_or_broken_handler_is_named_and_a_slow_but_sound_one_is_no_error() {
    thread_local!(static IS_REUSED: Cell<bool> = const { Cell::new(false) });
    let busy_calls = AtomicUsize::new(0);
    let server = Webhook::start(move |request| {
        let is_direct = request.json()["request"]["userInfo"]["username"] == "webhook-tap";
        match path(request) {
            "frozen" => vec![Act::Hang],
            "queued" if !is_direct => vec![Act::Hang],
            "busy" if busy_calls.fetch_add(1, SeqCst) == 0 => vec![Act::Hang],
            "queued" | "sound" => {
                work_for(3100);
                allow(request)
            }
            "cut" => {
                work_for(3000);
                vec![Act::Close]
            }
            "reused" if IS_REUSED.replace(true) => vec![Act::Close],
            "moved" => vec![Act::Send(with_length("HTTP/1.1 404 Not Found", b""))],
            "token" if is_direct => vec![Act::Send(with_length("HTTP/1.1 401 No", b""))],
            "token" => vec![Act::Hang],
            "discovery" => vec![respond(
                request,
                denied(
                    "unable to retrieve the complete list of server APIs: \
                     external.metrics.k8s.io/v1beta1: Got empty response for: \
                     external.metrics.k8s.io/v1beta1",
                ),
            )],
            "strict" => vec![respond(request, denied("name an owner"))],
            _ => allow(request),
        }
    });
    let (apiserver, (_held, silent)) = (Apiserver::start(&[]), silent_port());
    let cases: [(&str, &[&str], &[&str]); 11] = [
        ("frozen", &["slow_webhook"], &["inside the webhook"]),
        ("queued", &["slow_webhook"], &["takes up to 3."]),
        ("busy", &["timeout"], &["some calls do get through"]),
        (
            "cut",
            &["eof_before_response"],
            &["write timeout", "will not help"],
        ),
        ("reused", &["eof_before_response"], &["each reused one"]),
        ("moved", &["path_not_served"], &["404 for POST /moved"]),
        ("token", &["unreachable_from_apiserver"], &[]),
        ("silent", &["connect_timeout"], &["firewall"]),
        (
            "discovery",
            &["internal_error_as_denial"],
            &["external.metrics.k8s.io", "will not help"],
        ),
        ("strict", &[], &[]),
        ("sound", &[], &[]),
    ];
    let hooks = cases.map(|(name, ..)| {
        let port = if name == "silent" {
            silent
        } else {
            server.port
        };
        with(
            webhook(name, by_service(port, &format!("/{name}"), &CA.chain)),
            json!({"timeoutSeconds": 6}),
        )
    });
    apiserver.register("validating", "hooks", hooks.into());

    std::thread::scope(|scope| {
        for (name, codes, facts) in cases {
            let apiserver = &apiserver;
            scope.spawn(move || {
                let count = if name == "reused" { 2 } else { 1 };
                let probed = check(
                    apiserver,
                    &format!("{name}.example.com --probe --count {count}"),
                );
                probed.assert_blames(name, codes, facts);
                assert_eq!(probed.code, i32::from(!codes.is_empty()));
                match name {
                    "strict" => assert_contains(
                        probed.report["probes"][0]["refusal"].to_string(),
                        &["name an owner"],
                    ),
                    "sound" => assert_eq!(probed.about(name), ["warning slow_webhook"]),
                    "moved" => assert_eq!(probed.hops("broken"), "path"),
                    _ => {}
                }
            });
        }
    });
    let plain = check(&apiserver, "sound.example.com");
    assert_eq!(
        (plain.code, plain.about("sound")),
        (0, vec!["warning slow_webhook".into()])
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn each_mutator_answers_for_its_own_patch_and_its_own_time() {
    let cluster = TraceCluster::start();
    let for_app = |app: &str, hook| {
        with(
            hook,
            json!({"objectSelector": {"matchLabels": {"app": app}}}),
        )
    };
    let old_types = cluster.hook("old", "pods", |request| {
        let mut containers = request["object"]["spec"]["initContainers"].clone();
        containers[0]
            .as_object_mut()
            .unwrap()
            .remove("restartPolicy");
        add("/spec/initContainers", containers)
    });
    let slow = cluster.hook("slow", "pods", |_| {
        work_for(2000);
        allowed()
    });
    let hooks = vec![
        with(
            cluster.hook("sound", "pods", |_| {
                add("/metadata/labels/seen", json!("yes"))
            }),
            json!({"timeoutSeconds": 4}),
        ),
        for_app(
            "bad",
            cluster.hook("bad", "pods", |_| {
                add("/metadata/annotations/a", json!("b"))
            }),
        ),
        for_app("old", old_types),
        for_app("slow", slow),
    ];
    cluster.apiserver.register("mutating", "hooks", hooks);
    let probe = |names: &str, app: &str| {
        let mut pod = pod();
        pod["metadata"]["labels"]["app"] = app.into();
        let sidecar = json!({
            "name": "log",
            "image": "log:1",
            "restartPolicy": "Always",
            "readinessProbe": {"exec": {"command": ["true"]}},
        });
        pod["spec"]["initContainers"] = json!([sidecar]);
        check(
            &cluster.apiserver,
            &format!("{names} --probe -f {}", cluster.file(&[pod])),
        )
    };

    let bad = probe("", "bad");
    bad.assert_blames(
        "bad",
        &["patch_does_not_apply"],
        &["/metadata/annotations/a"],
    );
    bad.assert_blames("sound", &[], &[]);
    let old = probe("", "old");
    old.assert_blames(
        "old",
        &["invalid_patch"],
        &["removes /spec/initContainers/0/restartPolicy", "upgrade"],
    );
    old.assert_blames("sound", &[], &[]);
    assert_contains(
        old.report["probes"][0]["refusal"].to_string(),
        &["is invalid"],
    );
    assert_eq!(
        probe("sound.example.com", "slow").about("sound"),
        Vec::<String>::new()
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn failing_now_is_an_error_and_a_fault_that_is_over_is_none() {
    let cluster = TraceCluster::start();
    let is_broken = Arc::new(AtomicBool::new(true));
    let shared = is_broken.clone();
    let hook = cluster.hook("flaky", "configmaps", move |_| {
        if shared.load(SeqCst) {
            json!({"allowed": "no"})
        } else {
            allowed()
        }
    });
    cluster.apiserver.register(
        "validating",
        "hooks",
        vec![with(hook, json!({"failurePolicy": "Ignore"}))],
    );
    let under_traffic = |flags: &str| {
        std::thread::scope(|scope| {
            let checking =
                scope.spawn(|| check(&cluster.apiserver, &format!("flaky.example.com {flags}")));
            let call = || cluster.apiserver.dry_run("none", json!({}));
            poll(crate::support::PATIENCE, || {
                (call().status() == 201 && checking.is_finished()).then_some(())
            });
            checking.join().unwrap()
        })
    };
    cluster.apiserver.dry_run("none", json!({}));
    under_traffic("").assert_blames("flaky", &["failing_open"], &["failing open now"]);
    under_traffic("--probe").assert_blames("flaky", &["undecodable_review", "failing_open"], &[]);

    is_broken.store(false, SeqCst);
    let idle = check(&cluster.apiserver, "flaky.example.com");
    assert_eq!(
        (idle.code, idle.about("flaky")),
        (0, vec!["warning failing_open".into()])
    );
    let busy = under_traffic("");
    assert_eq!(
        (busy.code, busy.about("flaky")),
        (0, vec!["info failing_open".into()])
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_conversion_webhook_is_sent_a_real_review_for_each_version() {
    let server = Webhook::start(|request| {
        let sent = &request.json()["request"];
        let converted = with(
            sent["objects"][0].clone(),
            json!({"apiVersion": sent["desiredAPIVersion"]}),
        );
        let versions = [
            &sent["desiredAPIVersion"],
            &sent["objects"][0]["apiVersion"],
        ];
        let result = if versions.contains(&&json!("example.com/v1")) {
            json!({"status": "Failure", "message": "unexpected conversion version"})
        } else {
            json!({"status": "Success"})
        };
        vec![respond(
            request,
            json!({"convertedObjects": [converted], "result": result}),
        )]
    });
    let apiserver = Apiserver::start(&[]);
    let version = |name| {
        json!({
            "name": name,
            "served": true,
            "storage": name == "v1beta2",
            "schema": {"openAPIV3Schema": {"type": "object"}},
        })
    };
    let webhook = json!({
        "conversionReviewVersions": ["v1"],
        "clientConfig": by_service(server.port, "/convert", &CA.chain),
    });
    let spec = json!({
        "group": "example.com", "scope": "Cluster", "names": {"plural": "widgets", "kind": "Widget"},
        "versions": (["v1beta1", "v1beta2", "v1"].map(version)),
        "conversion": {"strategy": "Webhook", "webhook": webhook},
    });
    let crd = json!({"metadata": {"name": "widgets.example.com"}, "spec": spec});
    apiserver.create(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        &crd,
    );
    let widgets = "/apis/example.com/v1beta2/widgets";
    wait_until("the resource is served", || {
        apiserver.request("GET", widgets, &Value::Null).status() == 200
    });
    let probe = || check(&apiserver, "conversion/widgets.example.com --probe");

    wait_until("its versions are discovered", || {
        probe().about("widgets") == ["warning conversion_failed"]
    });
    apiserver.create(
        widgets,
        &json!({"apiVersion": "example.com/v1beta2", "kind": "Widget", "metadata": {"name": "a"}}),
    );
    let facts = [
        "converts to v1beta1 but is refused for v1:",
        "unexpected conversion version",
    ];
    wait_until("the list has the object", || probe().code == 1);
    probe().assert_blames("widgets", &["conversion_failed"], &facts);
}
