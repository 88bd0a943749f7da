//! Patches that set values of every type, in a real apiserver's built-in and custom kinds.

use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::capture::patching;
use crate::support::apiserver::{Apiserver, MINOR, by_service, webhook};
use crate::support::pki::CA;
use crate::support::process::run;
use crate::support::proxy::{Proxy, word};
use crate::support::webhook::Webhook;
use crate::support::{in_repository, wait_until};

/// The release whose types `src/admission/object_types.txt` holds.
const MINOR_OF_TABLE: u32 = 34;
const PODS: &str = "/api/v1/namespaces/default/pods";
const WIDGETS: &str = "/apis/example.com/v1/namespaces/default/widgets";

/// Fields of every Go type, each with values that only it tells apart.
const POD_FIELDS: [(&str, &str); 12] = [
    ("/metadata/annotations/a", "[]"),
    ("/metadata/finalizers", r#"[["a/b"], [1]]"#),
    ("/spec/hostNetwork", r#"["true"]"#),
    ("/spec/unknown", "[]"),
    ("/spec/HostNetwork", "[]"),
    (
        "/spec/activeDeadlineSeconds",
        "[2147483648, 9223372036854775808]",
    ),
    ("/spec/nodeSelector", r#"[{"a": "b"}, {"a": true}]"#),
    (
        "/spec/containers/0/livenessProbe/periodSeconds",
        r#"[1.0, "1", 2147483648]"#,
    ),
    (
        "/spec/containers/0/livenessProbe/tcpSocket/port",
        "[1.0, 2147483648]",
    ),
    (
        "/spec/containers/-",
        r#"[{"name": "b", "env": [{"name": "A", "value": 1}]}, {"name": "b", "args": [null]}]"#,
    ),
    (
        "/spec/containers/0/resources/limits/memory",
        r#"["", " 1 ", "1 Gi", "1gb", "1K", "1ki", "1Ki", "+1", ".", "1.", ".5", "m", "1e", "1E",
            "1e+2", "1e1.5", "1.2.3", "1n", "Gi"]"#,
    ),
    (
        "/status/startTime",
        r#"["", "2020-01-01", "2020-01-01T00:00:00Z", "2020-01-01T00:00:00.5+01:00",
            "2020-01-01t00:00:00z", "2020-01-01 00:00:00Z", "2020-01-01T1:00:00Z",
            "2020-02-30T01:00:00Z", "2020-01-01T00:00:00+0100", "2020-01-01T00:00:60Z"]"#,
    ),
];

/// An apiserver whose webhooks `fail` and `ignore` answer with any patch, through a proxy.
struct PatchingCluster {
    apiserver: Apiserver,
    proxy: Proxy,
    patch: Arc<Mutex<Value>>,
    _webhook: Webhook,
}

impl PatchingCluster {
    fn start() -> Self {
        let apiserver = Apiserver::start(&[]);
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let version = json!({
            "name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema},
        });
        let spec = json!({
            "group": "example.com", "scope": "Namespaced", "versions": [version],
            "names": {"kind": "Widget", "plural": "widgets"},
        });
        if *MINOR == MINOR_OF_TABLE {
            assert_table_is_published_by(&apiserver);
        }
        apiserver.create(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            &json!({"metadata": {"name": "widgets.example.com"}, "spec": spec}),
        );
        wait_until("widgets are served", || {
            apiserver.request("GET", WIDGETS, &Value::Null).status() == 200
        });

        let patch = Arc::<Mutex<Value>>::default();
        let answer = patch.clone();
        let backend =
            Webhook::start(move |request| patching(request, answer.lock().unwrap().clone()));
        let proxy = Proxy::to(&backend.url())
            .args(&["--webhook", "name=fail,path=/fail,failure-policy=fail"])
            .args(&[
                "--webhook",
                "name=ignore,path=/ignore,failure-policy=ignore",
            ])
            .start();
        let webhooks = ["Fail", "Ignore"].map(|policy| {
            let name = policy.to_lowercase();
            let mut webhook = webhook(
                &name,
                by_service(proxy.port, &format!("/{name}"), &CA.chain),
            );
            webhook["failurePolicy"] = policy.into();
            webhook["rules"][0]["apiGroups"] = json!(["*"]);
            webhook["rules"][0]["resources"] = json!(["*"]);
            webhook
        });
        apiserver.register("mutating", "types", webhooks.into());
        Self {
            apiserver,
            proxy,
            patch,
            _webhook: backend,
        }
    }

    /// Under each policy, the apiserver's status and answer and our record of the call. It checks
    /// that the record is `rejected` just when the apiserver fails with a 500.
    fn create(&self, path: &str, object: &Value, step: &Value) -> [(u16, Value, Value); 2] {
        *self.patch.lock().unwrap() = json!([step]);
        ["fail", "ignore"].map(|name| {
            let mut object = object.clone();
            object["metadata"] = json!({
                "name": "a", "labels": {"webhook": name}, "annotations": {"kept": "yes"},
                "finalizers": ["a/b"],
            });
            let earlier = self.proxy.records().len();
            let answer = self
                .apiserver
                .request("POST", &format!("{path}?dryRun=All"), &object);
            let record = self.proxy.record(earlier);
            let expected = match answer.status() {
                500 => ("patch_does_not_apply", "rejected"),
                _ => ("patched", "admitted"),
            };
            let found = (word(&record), record["effect"].as_str().unwrap());
            assert_eq!(found, expected, "{step}: {}\n{record}", answer.text());
            (answer.status(), answer.json(), record)
        })
    }
}

fn assert_table_is_published_by(apiserver: &Apiserver) {
    let document = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &document,
        run(&mut apiserver.kubectl("get --raw /openapi/v2")),
    )
    .unwrap();
    let mut script = Command::new("python");
    script.arg(in_repository("scripts/object_types.py"));
    let published = run(script.stdin(document.reopen().unwrap()));
    let table = include_str!("../../../src/admission/object_types.txt");
    assert!(
        published.trim() == table.trim(),
        "run scripts/object_types.py again"
    );
}

fn add(path: &str, value: &Value) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_record_agrees_with_the_apiserver_on_values_of_every_type() {
    let cluster = PatchingCluster::start();
    let of_each_type = [
        json!(null),
        json!(true),
        json!(1),
        json!(1.5),
        json!("a"),
        json!([]),
        json!({}),
    ];
    let container = json!({
        "name": "a", "image": "a", "resources": {"limits": {"cpu": "1"}},
        "livenessProbe": {"tcpSocket": {"port": 1}},
    });
    let pod = json!({"spec": {"containers": [container]}});
    let mut rejected = 0;
    for (path, more) in POD_FIELDS {
        let more: Vec<Value> = serde_json::from_str(more).unwrap();
        for value in of_each_type.iter().chain(&more) {
            let [(status, ..), _] = cluster.create(PODS, &pod, &add(path, value));
            rejected += usize::from(status == 500);
        }
    }
    assert!(rejected > 60, "{rejected}");

    let secret = json!({"data": {"a": "YQ=="}});
    for value in json!(["!", "YQ", "YQ\n==", "", [1, 2], [256], 1])
        .as_array()
        .unwrap()
    {
        cluster.create(
            "/api/v1/namespaces/default/secrets",
            &secret,
            &add("/data/b", value),
        );
    }

    let widget = json!({"apiVersion": "example.com/v1", "kind": "Widget"});
    for path in ["/kind", "/apiVersion", "/metadata"] {
        let [(status, ..), _] = cluster.create(WIDGETS, &widget, &add(path, &json!(1)));
        assert_eq!(status, 500, "{path}");
    }
    for (field, key) in [("annotations", "a"), ("labels", "a"), ("finalizers", "-")] {
        for value in [json!("a/c"), json!(1), json!(true), json!({})] {
            let value = if value.is_string() && field == "labels" {
                json!("c")
            } else {
                value
            };
            let step = add(&format!("/metadata/{field}/{key}"), &value);
            for (status, admitted, record) in cluster.create(WIDGETS, &widget, &step) {
                let is_noted = record["notes"] == json!(["metadata_dropped"]);
                let is_dropped = admitted["metadata"][field].is_null();
                assert_eq!((status, is_noted), (201, is_dropped), "{step}: {admitted}");
                assert_eq!(is_dropped, !value.is_string(), "{step}: {admitted}");
            }
        }
    }
}
