//! `check -f` against the webhooks that a real apiserver really calls.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::apiserver::{Apiserver, by_service, webhook};
use crate::support::check::check;
use crate::support::pki::CA;
use crate::support::process::run;
use crate::support::webhook::{Webhook, allow};
use crate::support::{assert_contains, wait_until};

fn rule(group: &str, version: &str, resource: &str) -> Value {
    json!({"rules": [{"operations": ["*"], "apiGroups": [group], "apiVersions": [version], "resources": [resource]}]})
}

/// Each webhook's name, and how it differs from one that takes everything.
fn variants() -> Vec<(&'static str, Value)> {
    let exact = |mut fields: Value| {
        fields["matchPolicy"] = "Exact".into();
        fields
    };
    let only = |field: &str, value: Value| {
        let mut fields = rule("*", "*", "*");
        fields["rules"][0][field] = value;
        fields
    };
    let absent = json!({"matchExpressions": [{"key": "team", "operator": "DoesNotExist"}]});
    vec![
        ("all", json!({})),
        ("creates", only("operations", json!(["CREATE"]))),
        ("updates", only("operations", json!(["UPDATE"]))),
        ("cluster", only("scope", json!("Cluster"))),
        ("namespaced", only("scope", json!("Namespaced"))),
        ("removed-version", rule("apps", "v1beta1", "deployments")),
        (
            "other-version",
            rule("autoscaling", "v1", "horizontalpodautoscalers"),
        ),
        (
            "exact-version",
            exact(rule("autoscaling", "v1", "horizontalpodautoscalers")),
        ),
        (
            "unserved-version",
            rule("example.com", "v1alpha1", "widgets"),
        ),
        ("unknown-version", rule("example.com", "v9", "widgets")),
        ("gadgets", rule("example.com", "v1", "gadgets")),
        ("core-events", rule("", "v1", "events")),
        ("new-events", rule("events.k8s.io", "v1", "events")),
        ("exact-events", exact(rule("", "v1", "events"))),
        ("status", rule("", "v1", "pods/status")),
        ("subresources", rule("", "v1", "pods/*")),
        (
            "team",
            json!({"objectSelector": {"matchLabels": {"team": "a"}}}),
        ),
        ("no-team", json!({"objectSelector": absent})),
        (
            "both",
            json!({"objectSelector": {"matchLabels": {"team": "a", "tier": "web"}}}),
        ),
        (
            "mesh",
            json!({"namespaceSelector": {"matchLabels": {"mesh": "on"}}}),
        ),
        (
            "named",
            json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "shop"}}}),
        ),
    ]
}

fn object(api_version: &str, kind: &str, name: &str, mut rest: Value) -> Value {
    rest["apiVersion"] = api_version.into();
    rest["kind"] = kind.into();
    rest["metadata"]["name"] = name.into();
    rest
}

fn crd(kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let version = |name, is_served| {
        let schema = json!({"openAPIV3Schema": {"type": "object"}});
        json!({"name": name, "served": is_served, "storage": is_served, "schema": schema})
    };
    let spec = json!({
        "group": "example.com",
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [version("v1", true), version("v1alpha1", false)],
    });
    object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        &format!("{plural}.example.com"),
        json!({"spec": spec}),
    )
}

fn manifests() -> Vec<Value> {
    let labelled = |labels: Value| json!({"metadata": {"labels": labels}});
    let template = json!({
        "metadata": {"labels": {"team": "a"}},
        "spec": {"containers": [{"name": "app", "image": "app"}]},
    });
    let scaled = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let mut once = template.clone();
    once["spec"]["restartPolicy"] = "Never".into();
    let about = json!({"kind": "Pod", "namespace": "shop", "name": "web"});
    vec![
        object("v1", "Namespace", "shop", labelled(json!({"mesh": "on"}))),
        object("v1", "ConfigMap", "new", json!({})),
        object(
            "v1",
            "ConfigMap",
            "live",
            json!({"metadata": {"namespace": "default", "labels": {"tier": "web"}}}),
        ),
        object(
            "v1",
            "ConfigMap",
            "moved",
            json!({"metadata": {"namespace": "default", "labels": {"team": "b"}}}),
        ),
        object("v1", "Pod", "bare", template.clone()),
        object(
            "apps/v1",
            "Deployment",
            "web",
            json!({"spec": {"selector": {"matchLabels": {"team": "a"}}, "template": template}}),
        ),
        object(
            "batch/v1",
            "Job",
            "once",
            json!({"spec": {"template": once}}),
        ),
        object(
            "autoscaling/v2",
            "HorizontalPodAutoscaler",
            "web",
            json!({"spec": {"maxReplicas": 2, "scaleTargetRef": scaled}}),
        ),
        object("v1", "Event", "old", json!({"involvedObject": about})),
        object(
            "events.k8s.io/v1",
            "Event",
            "new",
            json!({
                "regarding": about,
                "eventTime": "2030-01-01T00:00:00.000000Z",
                "type": "Normal",
                "action": "a",
                "reason": "r",
                "reportingController": "example.com/c",
                "reportingInstance": "c",
            }),
        ),
        object("example.com/v1", "Widget", "one", json!({})),
        crd("Gadget"),
        object("example.com/v1", "Gadget", "one", json!({})),
        object(
            "rbac.authorization.k8s.io/v1",
            "ClusterRole",
            "viewer",
            json!({}),
        ),
        object(
            "admissionregistration.k8s.io/v1",
            "MutatingWebhookConfiguration",
            "none",
            json!({}),
        ),
    ]
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn check_names_the_webhooks_that_the_apiserver_calls_and_leaves_the_rest_undecided() {
    let (apiserver, server) = (Apiserver::start(&[]), Webhook::start(allow));
    let file = |objects: &[Value]| {
        let path = apiserver.kubeconfig().with_file_name("objects.json");
        std::fs::write(
            &path,
            json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        )
        .unwrap();
        path.display().to_string()
    };
    let existing = |name| {
        object(
            "v1",
            "ConfigMap",
            name,
            json!({"metadata": {"labels": {"team": "a"}}}),
        )
    };
    let before = [crd("Widget"), existing("live"), existing("moved")];
    run(&mut apiserver.kubectl(&format!("create -f {}", file(&before))));
    let mut variants = variants();
    variants.push((
        "conditional",
        json!({"matchConditions": [{"name": "only-new", "expression": "request.name == 'new'"}]}),
    ));
    let by_right = "authorizer.path('/metrics').check('get').allowed()";
    variants.push((
        "authorized",
        json!({"matchConditions": [{"name": "may-read", "expression": by_right}]}),
    ));
    let hooks = variants.iter().map(|(name, fields)| {
        let mut hook = webhook(
            name,
            by_service(server.port, &format!("/{name}"), &CA.chain),
        );
        hook["rules"] = rule("*", "*", "*")["rules"].take();
        hook["objectSelector"] = json!({});
        hook.as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        hook
    });
    apiserver.register("validating", "variants", hooks.collect());

    let mut objects = manifests();
    objects.insert(1, object("example.com/v1", "Unknown", "one", json!({})));
    let report = check(&apiserver, &format!("-n shop -f {}", file(&objects))).report;
    assert_contains(
        report["not_checked"].to_string(),
        &["does not serve Unknown shop/one"],
    );
    let matches = report["matches"].as_array().unwrap();
    let (pods, given): (Vec<_>, Vec<_>) = matches
        .chunk_by(|a, b| a["object"] == b["object"])
        .partition(|rows| rows[0]["object"].as_str().unwrap().contains("a Pod of"));
    let said = |rows: &[Value], answer: Value| -> BTreeSet<String> {
        let rows = rows.iter().filter(|row| row["matches"] == answer);
        rows.map(|row| row["webhook"].as_str().unwrap().replace(".example.com", ""))
            .collect()
    };
    assert_eq!((given.len(), pods.len()), (manifests().len(), 2));
    assert_eq!(
        said(pods[0], true.into()),
        said(given[4], true.into()),
        "a template's pod is like a bare one"
    );

    for (manifest, rows) in manifests().iter().zip(given) {
        let namespace = manifest["metadata"]["namespace"].as_str().unwrap_or("shop");
        let apply = format!(
            "apply --validate=false -n {namespace} -f {}",
            file(std::slice::from_ref(manifest))
        );
        let earlier = server.requests().len();
        wait_until(&format!("{manifest} is applied"), || {
            apiserver.kubectl(&apply).output().unwrap().status.success()
        });
        let is_for_it = |request: &Value| {
            request["requestKind"]["kind"] == manifest["kind"]
                && request["name"] == manifest["metadata"]["name"]
                && request["subResource"].is_null()
        };
        let mut called: BTreeSet<String> = server.requests()[earlier..]
            .iter()
            .filter(|call| is_for_it(&call.json()["request"]))
            .map(|call| {
                call.second_word()
                    .split(['/', '?'])
                    .nth(1)
                    .unwrap()
                    .to_owned()
            })
            .collect();
        let undecided = said(rows, Value::Null);
        assert!(
            undecided.iter().all(|name| name == "authorized"),
            "{undecided:?}"
        );
        called.retain(|name| !undecided.contains(name));
        assert_eq!(said(rows, true.into()), called, "{}", rows[0]["object"]);
    }

    let verdict = |flags: &str, manifest: &Value, name: &str| {
        let report = check(
            &apiserver,
            &format!("{flags} -f {}", file(std::slice::from_ref(manifest))),
        )
        .report;
        let mut rows = report["matches"].as_array().unwrap().iter();
        let row = rows
            .find(|row| row["webhook"] == format!("{name}.example.com"))
            .unwrap();
        format!("{} {}", row["matches"], row["reason"])
    };
    let (map, deployment) = (&manifests()[1], &manifests()[5]);
    assert_contains(
        verdict("", map, "authorized"),
        &["null ", "may-read", "webhook-tap trace"],
    );
    assert_contains(
        verdict("-n nowhere", map, "all"),
        &["null ", "nowhere does not exist"],
    );
    assert_contains(
        verdict("", deployment, "removed-version"),
        &["false ", "v1beta1, which the cluster does not serve"],
    );
    run(&mut apiserver.kubectl(
        "create clusterrole hooks --verb list --resource validatingwebhookconfigurations",
    ));
    run(&mut apiserver.kubectl("create clusterrolebinding hooks --clusterrole hooks --user few"));
    wait_until("the role is in force", || {
        check(&apiserver, "--as few").report["webhooks"] != json!([])
    });
    for (name, expected) in [
        ("mesh", "null "),
        ("named", "false "),
        ("updates", "null "),
        ("all", "true "),
    ] {
        assert!(
            verdict("--as few", map, name).starts_with(expected),
            "{name}"
        );
    }
}
