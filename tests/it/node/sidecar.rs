//! The sidecar goes in, stays, and comes out, and no call fails.
//!
//! Helm installs each stand-in, so that no object has a last-applied annotation. The node drops the
//! apiserver's connections to port 18443, as a control plane's firewall would.

use std::process::Command;
use std::sync::Once;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::inject::inject;
use crate::live_view::view_port;
use crate::real::browser::Browser;
use crate::support::check::CheckRun;
use crate::support::node::{IMAGE, Namespace};
use crate::support::pki::{CA, Pair, for_names};
use crate::support::process::{Process, run};
use crate::support::proxy::word;
use crate::support::{assert_contains, wait_until};

/// A variable that the webhook does not read, so that it stays on its port.
const MOVE_THAT_DOES_NOT_TAKE: &str = "--move-listener=UNREAD={port}";

/// A Helm release of this test's webhook, behind the firewall.
struct Release {
    namespace: Namespace,
}

impl Release {
    fn install(name: &'static str, edit: impl FnOnce(&Namespace, String) -> String) -> Self {
        static FIREWALL: Once = Once::new();
        FIREWALL.call_once(|| {
            run(Command::new("iptables").args("-I OUTPUT -p tcp --dport 18443 -j DROP".split(' ')));
        });
        let namespace = Namespace::create(name);
        namespace.issue_certificate();
        let chart = namespace.folder.path().join("chart");
        std::fs::create_dir_all(chart.join("templates")).unwrap();
        std::fs::write(
            chart.join("Chart.yaml"),
            "{apiVersion: v2, name: policy, version: 1.0.0}",
        )
        .unwrap();
        let manifests = namespace
            .manifests()
            .replace("--log-level=error", "--log-level={{ .Values.level }}");
        std::fs::write(
            chart.join("templates/all.yaml"),
            edit(&namespace, manifests),
        )
        .unwrap();
        let release = Self { namespace };
        release.upgrade("--install --set level=error");
        release.namespace.wait_until_served();
        release
    }

    #[track_caller]
    fn upgrade(&self, flags: &str) {
        let mut helm = self.namespace.command("helm");
        run(helm
            .args(["upgrade", "policy", "chart"])
            .args(flags.split_whitespace()));
        self.namespace.rolled_out("policy");
    }

    fn command(&self, flags: &str) -> Command {
        let name = self.namespace.name;
        self.namespace.webhook_tap(&format!(
            "inject {name}.example.com --apply --yes -o json {flags}"
        ))
    }

    /// Runs `inject --apply` to its end, and gives its result and its stderr.
    #[track_caller]
    fn apply(&self, flags: &str, code: i32) -> (Value, String) {
        let output = self.command(flags).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        let result = serde_json::from_slice(&output.stdout).unwrap_or_default();
        assert_eq!(output.status.code(), Some(code), "{result} {said}");
        (result, said)
    }

    /// All that `inject` may touch, with the managers of the Deployment's fields.
    fn state(&self) -> Value {
        let kinds = "deployments,services,networkpolicies,roles,rolebindings --show-managed-fields";
        let objects = self.namespace.get(kinds);
        let summary = |object: &Value| {
            let metadata = &object["metadata"];
            let managers = metadata["managedFields"].as_array().unwrap().iter();
            let managers: Vec<_> = managers.map(|entry| &entry["manager"]).collect();
            let record = &metadata["annotations"]["webhook-tap/injected"];
            json!([metadata["name"], record, object["spec"], managers])
        };
        objects["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(summary)
            .collect()
    }

    /// The pods that have not ended. One that has stays listed until the kubelet has cleaned up.
    fn pod_names(&self) -> Vec<Value> {
        let has_ended = |pod: &Value| {
            matches!(
                pod["status"]["phase"].as_str(),
                Some("Succeeded" | "Failed")
            )
        };
        let pods = self.namespace.pods().into_iter();
        pods.filter(|pod| !has_ended(pod))
            .map(|mut pod| pod["metadata"]["name"].take())
            .collect()
    }

    /// Fails unless the sidecars record each of some more calls.
    #[track_caller]
    fn assert_calls_are_recorded(&self) {
        let body = json!({"forbidden": "x"});
        let name = format!("marked-{:x}", fastrand::u32(..));
        let mut object = crate::support::apiserver::config_map(self.namespace.name, body);
        object["metadata"]["name"] = name.clone().into();
        for _ in 0..10 {
            let path = "/api/v1/namespaces/default/configmaps?dryRun=All";
            assert_contains(
                self.namespace.request("POST", path, &object).text(),
                &["denied the request"],
            );
        }
        wait_until("the sidecars have recorded all ten calls", || {
            let mut records = self.namespace.tail();
            records.retain(|record| record["request"]["name"] == name);
            records.len() == 10
                && records
                    .iter()
                    .all(|record| word(record) == "denied" && record["notes"] == json!([]))
        });
    }

    /// Puts the sidecar in and takes it out under steady calls, and gives the plan that was shown.
    fn in_and_out(&self, flags: &str, while_in: impl FnOnce()) -> String {
        let before = self.state();
        let mut plan = String::new();
        self.namespace.with_no_failed_call(|| {
            self.namespace.rolled_out_past_direct_connections(|| {
                let (result, said) = self.apply(flags, 0);
                assert_eq!(result["result"], "injected");
                plan = said;
            });
            self.assert_calls_are_recorded();
            while_in();
            assert_eq!(self.apply("--remove", 0).0["result"], "removed");
        });
        assert_eq!(self.state(), before);
        plan
    }
}

/// Our own proxy as the webhook's server, with OPA behind it. It can do what OPA cannot: start with
/// no certificate, read one through the API, and listen on a port that no setting gives.
fn with_front(manifests: &str, front: &Value) -> String {
    let mut server = json!({
        "name": "webhook",
        "image": IMAGE,
        "ports": [{"name": "https", "containerPort": 8443}],
        "volumeMounts": [{"name": "certs", "mountPath": "/certs"}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": "https", "scheme": "HTTPS"}, "periodSeconds": 1},
    });
    server
        .as_object_mut()
        .unwrap()
        .extend(front.as_object().unwrap().clone());
    let mut arguments = vec![
        json!("proxy"),
        json!("--upstream=http://127.0.0.1:8181"),
        json!("--shutdown-delay=4s"),
    ];
    arguments.extend(front["args"].as_array().unwrap().clone());
    server["args"] = arguments.into();
    let opa = json!({
        "name": "opa",
        "image": "localhost/opa:1",
        "args": ["run", "--server", "--skip-version-check", "--addr=127.0.0.1:8181", "/policy.rego"],
        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
    });
    let start = manifests.find("        - name: opa").unwrap();
    let end = manifests.find("      # The certificate").unwrap();
    let (before, after) = (&manifests[..start], &manifests[end..]);
    format!("{before}        - {server}\n        - {opa}\n{after}")
        .replace("replicas: 2", "replicas: 1")
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_mounted_certificate_under_a_quota_is_followed_and_helm_is_left_no_conflict() {
    let release = Release::install("lifecycle", |namespace, manifests| {
        namespace.kubectl("create quota cpu --hard=limits.cpu=20");
        manifests.replace(
            "limits: {memory: 128Mi}",
            "limits: {memory: 128Mi, cpu: 1}\n            requests: {cpu: 10m}",
        )
    });
    let namespace = &release.namespace;
    let plan = release.in_and_out("", || {
        let checked = CheckRun::by(&mut namespace.webhook_tap("check lifecycle.example.com"));
        let sidecar = &checked.report["webhooks"][0]["sidecar"];
        assert_eq!(
            json!([sidecar["in_path"], sidecar["has_certificate"]]),
            json!([true, true])
        );
        namespace.kubectl("rollout restart deployment/policy");
        namespace.rolled_out("policy");
        let unrestart = r#"[{"op":"remove","path":"/spec/template/metadata/annotations"}]"#;
        namespace.kubectl(&format!(
            "patch deployment/policy --type=json -p {unrestart}"
        ));
    });
    assert_contains(
        plan,
        &["--addr=:19443", "Secret policy-tls", "Helm release policy"],
    );
    release.upgrade("--set level=info");

    // An upgrade that knows nothing of the sidecar takes it out whole.
    release.apply("", 0);
    release.upgrade("--set level=error");
    assert!(!release.state().to_string().contains("webhook-tap"));
    namespace.wait_until_served();
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_key_that_is_in_no_secret_is_replaced_from_the_webhooks_ca_also_on_port_443() {
    let release = Release::install("in-memory", |namespace, manifests| {
        let pair = CA.leaf(for_names(&["policy.in-memory.svc"]));
        let hidden = json!({"tls.crt": pair.chain, "tls.key": pair.key});
        let ca = json!({"ca-cert.pem": CA.chain, "ca-key.pem": CA.key});
        namespace.kubectl("delete secret policy-tls");
        let named =
            |kind, name| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}});
        let (mut map, mut secret) = (named("ConfigMap", "memory"), named("Secret", "signer"));
        map["data"] = hidden;
        secret["stringData"] = ca;
        namespace.apply(&format!("{map}\n{secret}"));
        manifests
            .replace(
                "secret: {secretName: policy-tls}",
                "configMap: {name: memory}",
            )
            .replace("targetPort: https", "targetPort: 443")
            .replace("8443", "443")
            .replace(
                "          ports:\n",
                "          securityContext: {runAsUser: 0}\n          ports:\n",
            )
    });
    let plan = release.in_and_out("", || {
        let role = release.namespace.get("role/policy-webhook-tap");
        assert_eq!(role["rules"][0]["resourceNames"], json!(["signer"]));
    });
    assert_contains(plan, &["service account default", "in-memory/signer"]);
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_port_in_a_variable_and_a_secret_behind_the_api_are_followed_through_a_new_ca() {
    let release = Release::install("rotating", |namespace, manifests| {
        namespace.kubectl("create role own --verb=get,list,watch --resource=secrets");
        namespace.kubectl("create rolebinding own --role=own --serviceaccount=rotating:default");
        let front = json!({
            "args": ["--tls-secret=policy-tls"],
            "env": [{"name": "WEBHOOK_TAP_LISTEN", "value": ":8443"}],
            "volumeMounts": [],
        });
        with_front(&manifests, &front)
    });
    let namespace = &release.namespace;
    release.apply("", 0);
    // As Knative does it: the new caBundle has only the new CA, and makes the apiserver dial anew.
    let ca = Pair::ca("the next CA", None, |_| {});
    namespace.issue_certificate_from(&ca);
    wait_until("the webhook has the new certificate", || {
        namespace
            .kubectl("logs deployment/policy -c webhook")
            .contains("reloaded")
    });
    let bundle = BASE64_STANDARD.encode(&ca.chain);
    let patch =
        json!([{"op": "replace", "path": "/webhooks/0/clientConfig/caBundle", "value": bundle}]);
    namespace.kubectl(&format!(
        "patch validatingwebhookconfiguration rotating --type=json -p {patch}"
    ));
    // Until the apiserver has the new bundle it refuses the new certificate, with or without us.
    namespace.wait_until_served();
    release.assert_calls_are_recorded();
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_move_that_does_not_take_leaves_the_old_pods_serving_however_the_command_ends() {
    let release = Release::install("stubborn", |_, manifests| manifests);
    let (before, pods) = (release.state(), release.pod_names());
    release.namespace.with_no_failed_call(|| {
        let (result, _) = release.apply(MOVE_THAT_DOES_NOT_TAKE, 1);
        assert_eq!(result["result"], "reverted");
        assert_contains(
            result["message"].as_str().unwrap(),
            &["keeps exiting", "address already in use"],
        );
        assert_eq!(
            (release.state(), release.pod_names()),
            (before.clone(), pods.clone())
        );

        for signal in [Signal::INT, Signal::KILL] {
            let mut command = Process::start(&mut release.command(MOVE_THAT_DOES_NOT_TAKE));
            wait_until("a new pod is there", || {
                release.pod_names().len() > pods.len()
            });
            command.signal(signal);
            if signal == Signal::INT {
                assert_eq!(command.exit_code(), Some(1), "{}", command.stderr.text());
            } else {
                assert_eq!(command.exit_code(), None);
                release.apply("--remove", 0);
            }
            assert_eq!(release.state(), before);
            wait_until("only the old pods are left", || release.pod_names() == pods);
        }
    });
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_new_port_is_taken_only_where_it_is_open_and_then_gets_the_open_connections_too() {
    let release = Release::install("new-port", |_, manifests| {
        let front = json!({"args": ["--tls-cert=/certs/tls.crt", "--tls-key=/certs/tls.key"]});
        with_front(&manifests, &front).replace("targetPort: https", "targetPort: 8443")
    });
    let before = release.state();
    assert_contains(
        release.apply("", 2).1,
        &["no answer from port 18443", "--move-listener", "--port"],
    );
    assert_eq!(release.state(), before);
    let (result, _) = release.apply("--port 18443", 1);
    assert_contains(
        result["message"].as_str().unwrap(),
        &["--port 18443 is not open"],
    );
    assert_eq!(release.state(), before);

    // With 18443 spoken for, the spare port is the next one, which the firewall admits.
    release
        .namespace
        .kubectl("set env deployment/policy -c opa TAKEN=18443");
    release.namespace.rolled_out("policy");
    let plan = release.in_and_out("", || {});
    assert_contains(
        plan,
        &["new port 18444", "was seen to reach", "Point Service"],
    );
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn the_post_renderer_keeps_the_port_and_check_names_the_key_that_a_sidecar_lacks() {
    let release = Release::install("rendered", |_, manifests| manifests);
    let namespace = &release.namespace;
    let mut plugin = namespace.webhook_tap("helm-plugin");
    run(plugin
        .env("HOME", namespace.folder.path())
        .env("PATH", std::env::var("PATH").unwrap()));
    let rendered = format!(
        "--set level=error --post-renderer webhook-tap --post-renderer-args=--image={IMAGE}"
    );
    namespace.with_no_failed_call(|| {
        namespace.rolled_out_past_direct_connections(|| release.upgrade(&rendered));
        release.assert_calls_are_recorded();

        let keyless =
            format!("upgrade policy chart {rendered} --post-renderer-args=--tls-secret=absent");
        run(namespace.command("helm").args(keyless.split(' ')));
        wait_until("check reports it", || {
            let checked = CheckRun::by(&mut namespace.webhook_tap("check rendered.example.com"));
            checked.report["webhooks"][0]["sidecar"]["has_certificate"] == false
                && checked.text("rendered").contains("absent")
        });
        release.upgrade("--set level=error");
    });
    assert!(!release.state().to_string().contains("webhook-tap"));
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_fresh_install_comes_up_when_the_certificate_is_made_after_the_start() {
    for (name, flags) in [
        ("fresh-mounted", &[][..]),
        ("fresh-watched", &["--tls-secret", "policy-tls"]),
    ] {
        let namespace = Namespace::create(name);
        // Like Gatekeeper, this webhook starts on an empty Secret and serves once it is filled.
        let arguments = [
            "--listen=:8443",
            "--tls-cert=/certs/tls.crt",
            "--tls-key=/certs/tls.key",
            "--wait-for-cert",
        ];
        let manifests = with_front(&namespace.manifests(), &json!({"args": arguments}));
        namespace.kubectl("create secret generic policy-tls");
        namespace.apply(&inject(
            &manifests,
            &[flags, &["--kube-version", "1.34"]].concat(),
        ));

        let status = || namespace.pods().pop().unwrap_or_default()["status"].take();
        wait_until("the webhook's containers run", || {
            (0..2).all(|index| status()["containerStatuses"][index]["started"] == true)
        });
        assert_eq!(status()["initContainerStatuses"][0]["ready"], false);
        namespace.issue_certificate();
        namespace.wait_until_served();
        assert_eq!(status()["initContainerStatuses"][0]["restartCount"], 0);
        wait_until("the sidecar has the calls", || {
            namespace
                .tail()
                .iter()
                .any(|record| word(record) == "denied")
        });
    }
}

#[test]
#[ignore = "needs a node and Chromium: run scripts/test"]
fn tail_shows_the_sidecars_calls_in_a_browser() {
    let release = Release::install("viewed", |_, manifests| {
        manifests.replace("replicas: 2", "replicas: 1")
    });
    release.apply("", 0);
    let mut command = release
        .namespace
        .webhook_tap("tail viewed.example.com --ui-listen 127.0.0.1:0");
    let tail = Process::start(&mut command);
    let browser = Browser::open(&format!("http://127.0.0.1:{}/", view_port(&tail)));
    release.namespace.wait_until_served();
    browser.shows("#state, #calls tr:first-child", &["live", "denied"]);
}
