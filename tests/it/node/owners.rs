//! `attach` to busy webhooks whose configuration a controller keeps as it wants it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::deployed_webhook::{DeployedWebhook, snapshot};
use crate::support::node::Namespace;
use crate::support::pki::{CA, Pair, for_names};
use crate::support::process::Process;
use crate::support::registered_webhook::CONFIGURATIONS;
use crate::support::webhook::silent_port;
use crate::support::{PATIENCE, assert_contains, poll, problems_in, wait_until};

const OTHER_PORTS: [u16; 2] = [9090, 8008];
const COUNTED_CALLS: usize = 200;

/// The parts of each webhook's entry that an owner writes back.
const GATEKEEPER: &[&str] = &["/clientConfig/caBundle"];
const KNATIVE: &[&str] = &["/clientConfig/caBundle", "/clientConfig/service/path"];
const KYVERNO: &[&str] = &[""];

fn with_path(manifests: String) -> String {
    manifests.replace(
        "service: {name: policy,",
        "service: {name: policy, path: /v0/data/system/main,",
    )
}

fn with_named_port(manifests: String) -> String {
    with_path(manifests).replace("    - port: 443\n", "    - port: 443\n      name: https\n")
}

fn with_three_ports(manifests: String) -> String {
    let ports = concat!(
        "    - {name: metrics, port: 9090, targetPort: metrics}\n",
        "    - {name: profiling, port: 8008}\n",
        "    - port: 443\n",
    );
    let listeners =
        "- --addr=:8443\n            - --addr=http://:9091\n            - --addr=http://:8008\n";
    with_named_port(manifests)
        .replace("    - port: 443\n", ports)
        .replace("- --addr=:8443\n", listeners)
        .replace(
            "containerPort: 8443\n",
            "containerPort: 8443\n            - {name: metrics, containerPort: 9091}\n",
        )
}

/// Runs `work` while `background` is repeated.
fn meanwhile(background: impl Fn() + Sync, work: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let done = AtomicBool::new(false);
    let repeat = || {
        background();
        done.load(SeqCst).then_some(())
    };
    std::thread::scope(|scope| {
        scope.spawn(|| poll(Duration::from_secs(600), repeat));
        let _stop = Stop(&done);
        work();
    });
}

fn reconcile(deployed: &DeployedWebhook, owned: &[&str]) {
    let (namespace, wanted) = (&deployed.namespace, &deployed.before[3][0]);
    let path = format!("{CONFIGURATIONS}/{}", namespace.name);
    let found = namespace.request("GET", &path, &Value::Null).json();
    let mut object = found.clone();
    for pointer in owned {
        *object["webhooks"][0].pointer_mut(pointer).unwrap() =
            wanted.pointer(pointer).unwrap().clone();
    }
    if object != found {
        namespace.request("PUT", &format!("{path}?fieldManager=manager"), &object);
    }
}

fn assert_other_ports_serve(deployed: &DeployedWebhook) {
    let spec = &deployed.before[2];
    let offered = |port: &&u16| {
        spec["ports"]
            .as_array()
            .unwrap()
            .iter()
            .any(|offered| offered["port"] == **port)
    };
    for port in OTHER_PORTS.iter().filter(offered) {
        let mut socket = TcpStream::connect((spec["clusterIP"].as_str().unwrap(), *port)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(b"GET /health HTTP/1.0\r\n\r\n").unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        assert_contains(answer, &["200 OK"]);
    }
}

/// The steady calls are denied, so the allowed ones can be counted.
fn assert_nearly_all_calls_are_seen(namespace: &Namespace, attach: &Process) {
    let seen = || {
        attach
            .stdout
            .text()
            .matches("\"outcome\":\"allowed\"")
            .count()
    };
    let earlier = seen();
    let call = |_: &()| match namespace.call(json!({})) {
        answer if answer.status() == 201 => Ok(()),
        answer => Err(answer.text()),
    };
    assert_eq!(problems_in(&[(); COUNTED_CALLS], call), "");
    let is_enough = || ((seen() - earlier) * 100 >= COUNTED_CALLS * 95).then_some(());
    let result = poll(PATIENCE, is_enough);
    assert!(
        result.is_some(),
        "{} were seen:\n{}",
        seen() - earlier,
        attach.stderr.text()
    );
}

fn attach_under(
    deployed: &DeployedWebhook,
    owned: &[&str],
    planned_step: &str,
    while_attached: impl Fn(),
) {
    let namespace = &deployed.namespace;
    let session = |signal: Signal, code: Option<i32>| {
        // Calls at once, so that the apiserver has several connections open.
        assert_eq!(problems_in(&[(); 64], |()| namespace.check_call()), "");
        let start = Instant::now();
        let mut attach = deployed.attach("");
        println!("{}: attached after {:?}", namespace.name, start.elapsed());
        assert_contains(attach.stderr.text(), &[planned_step]);
        assert_nearly_all_calls_are_seen(namespace, &attach);
        while_attached();
        attach.signal(signal);
        assert_eq!(attach.exit_code(), code, "{}", attach.stderr.text());

        deployed.wait_until_as_before(&attach);
    };
    let both_endings = || {
        session(Signal::INT, Some(0));
        session(Signal::KILL, None);
    };
    meanwhile(
        || reconcile(deployed, owned),
        || namespace.with_no_failed_call(both_endings),
    );
}

fn mark(deployed: &DeployedWebhook, label: &str) {
    let name = deployed.namespace.name;
    deployed.namespace.kubectl(&format!(
        "label validatingwebhookconfiguration {name} {label}"
    ));
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn under_an_unknown_owner_like_gatekeeper() {
    let deployed = DeployedWebhook::edited("like-gatekeeper", with_named_port);
    attach_under(&deployed, GATEKEEPER, "add the port 14443", || {});
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn under_gatekeeper_with_a_port_that_has_no_name() {
    let deployed = DeployedWebhook::edited("unnamed-port", with_path);
    mark(&deployed, "gatekeeper.sh/system=yes");
    attach_under(&deployed, GATEKEEPER, "trailing slash", || {});
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn under_knative_whose_other_ports_serve_throughout() {
    let deployed = DeployedWebhook::edited("three-ports", with_three_ports);
    mark(&deployed, "app.kubernetes.io/name=knative-serving");
    let attaching = || attach_under(&deployed, KNATIVE, "add the port 14443", || {});
    meanwhile(|| assert_other_ports_serve(&deployed), attaching);
}

/// A webhook that istiod owns, with its key in a ConfigMap, which stands in for memory.
fn with_key_in_memory(name: &'static str, has_ca_secret: bool) -> DeployedWebhook {
    let deployed = DeployedWebhook::prepared(name, |namespace, manifests| {
        let pair = CA.leaf(for_names(&[&format!("policy.{name}.svc")]));
        let object = |kind: &str, name: &str, field: &str, data: Value| {
            let metadata = json!({"name": name});
            json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: data}).to_string()
        };
        let serving = json!({"tls.crt": pair.chain, "tls.key": pair.key});
        namespace.apply(&object("ConfigMap", "memory", "data", serving));
        if has_ca_secret {
            let ca = json!({"ca-cert.pem": CA.chain, "ca-key.pem": CA.key});
            namespace.apply(&object("Secret", "signer", "stringData", ca));
        }
        let in_memory = "configMap: {name: memory}";
        with_three_ports(manifests).replace("secret: {secretName: policy-tls}", in_memory)
    });
    deployed.namespace.kubectl("delete secret policy-tls");
    mark(&deployed, "istio.io/rev=default");
    DeployedWebhook {
        before: snapshot(&deployed.namespace),
        ..deployed
    }
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn under_istiod_whose_ca_is_in_a_secret() {
    let deployed = with_key_in_memory("own-ca", true);
    attach_under(
        &deployed,
        GATEKEEPER,
        "with the key of the webhook's CA",
        || assert_other_ports_serve(&deployed),
    );
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn under_istiod_whose_key_is_in_no_secret() {
    let deployed = with_key_in_memory("no-secret", false);
    attach_under(&deployed, GATEKEEPER, "going by a copy", || {
        assert_other_ports_serve(&deployed)
    });
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn under_kyverno() {
    let deployed = DeployedWebhook::edited("rewritten", with_three_ports);
    mark(&deployed, "webhook.kyverno.io/managed-by=kyverno");
    attach_under(&deployed, KYVERNO, "point the selector", || {
        assert_other_ports_serve(&deployed)
    });
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn under_an_unknown_owner_like_kyverno() {
    let deployed = DeployedWebhook::edited("all-rewritten", with_named_port);
    attach_under(&deployed, KYVERNO, "point the selector", || {});
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_mutating_webhooks_connections_move_too() {
    let as_mutating = |manifests: String| {
        let entry = manifests
            .rsplit_once("---\n")
            .unwrap()
            .1
            .replace("Validating", "Mutating");
        let never_called = manifests.replace("resources: [configmaps]", "resources: [limitranges]");
        format!("{never_called}---\n{entry}")
    };
    let deployed = DeployedWebhook::edited("mutating", as_mutating);
    let namespace = &deployed.namespace;
    namespace.with_no_failed_call(|| {
        assert_eq!(problems_in(&[(); 64], |()| namespace.check_call()), "");
        let mut attach = Process::start(
            &mut namespace.webhook_tap("attach mutating/mutating.example.com --via service"),
        );
        attach.stderr.wait_for("attached until");
        assert_nearly_all_calls_are_seen(namespace, &attach);
        attach.signal(Signal::INT);
        assert_eq!(attach.exit_code(), Some(0));
        deployed.wait_until_as_before(&attach);
    });
    namespace.kubectl("delete mutatingwebhookconfiguration mutating");
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_rotation_of_the_certificate_and_its_ca_fails_no_call() {
    let mut deployed = DeployedWebhook::edited("rotated", with_named_port);
    let mut trusted = CA.chain.clone();
    for via in ["service", "port"] {
        let (namespace, next) = (&deployed.namespace, Pair::ca(via, None, |_| {}));
        let set_bundle = |pem: &str| {
            let bundle = BASE64_STANDARD.encode(pem);
            let patch = json!({"webhooks": [{"name": "rotated.example.com", "clientConfig": {"caBundle": bundle}}]});
            namespace.kubectl(&format!(
                "patch validatingwebhookconfiguration rotated -p {patch}"
            ));
        };
        let address = format!(
            "{}:8443",
            namespace.pods()[0]["status"]["podIP"].as_str().unwrap()
        );
        let (ca_file, _) = next.write(namespace.folder.path(), via);
        let serves_next = || {
            let mut openssl = Command::new("openssl");
            openssl
                .args([
                    "s_client",
                    "-verify_return_error",
                    "-connect",
                    &address,
                    "-CAfile",
                ])
                .arg(&ca_file);
            openssl
                .stdin(Stdio::null())
                .output()
                .unwrap()
                .status
                .success()
        };
        let mut attach = deployed.attach(&format!("--via {via}"));
        namespace.with_no_failed_call(|| {
            set_bundle(&(trusted.clone() + &next.chain));
            namespace.issue_certificate_from(&next);
            wait_until("the webhook serves the new certificate", serves_next);
            set_bundle(&next.chain);
            // Its own connections to the webhook are not enough for these.
            std::thread::scope(|scope| {
                for _ in 0..6 {
                    scope.spawn(|| {
                        assert_eq!(problems_in(&[(); 24], |()| namespace.check_call()), "")
                    });
                }
            });
            assert_nearly_all_calls_are_seen(namespace, &attach);
            attach.signal(Signal::INT);
            assert_eq!(attach.exit_code(), Some(0), "{}", attach.stderr.text());
        });
        deployed.before[3][0]["clientConfig"]["caBundle"] =
            BASE64_STANDARD.encode(&next.chain).into();
        deployed.wait_until_as_before(&attach);
        trusted = next.chain;
    }
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn an_ignore_webhook_that_hangs_on_pods_only_slows_the_start() {
    let (deployed, (_listener, port)) = (DeployedWebhook::new("hanging"), silent_port());
    let namespace = &deployed.namespace;
    let hanging = json!({
        "name": "pods.hanging.example.com",
        "clientConfig": {"url": format!("https://127.0.0.1:{port}/")},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "hanging"}},
        "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "failurePolicy": "Ignore", "timeoutSeconds": 30,
    });
    let patch = json!([{"op": "add", "path": "/webhooks/-", "value": hanging}]);
    namespace.kubectl(&format!(
        "patch validatingwebhookconfiguration hanging --type json -p {patch}"
    ));
    let before = snapshot(namespace);
    let mut attach = deployed.attach("--namespace hanging");
    assert_contains(attach.stderr.text(), &["holds up the creation of a Pod"]);
    attach.signal(Signal::INT);
    assert_eq!(attach.exit_code(), Some(0));
    assert_eq!(snapshot(namespace)[3], before[3]);
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_failed_call_is_joined_to_the_oom_kill() {
    let patient = |manifests: String| manifests + "    timeoutSeconds: 30\n";
    let deployed = DeployedWebhook::edited("attached-oom", patient);
    let mut attach = deployed.attach("--failed");
    let hog = || deployed.namespace.call(json!({"hog": "900000000"})).text();
    assert_contains(hog(), &["webhook-tap: eof_before_response"]);
    let event = attach.stdout.wait_for("\"pod_event\":");
    assert_contains(
        event,
        &[
            "the container opa was OOM-killed at that moment",
            "in the pod policy-",
        ],
    );
    attach.signal(Signal::INT);
    assert_eq!(attach.exit_code(), Some(0));
}
