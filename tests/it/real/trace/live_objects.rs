//! What `trace` says of objects that exist: their owners, their pods and their stored changes.

use serde_json::{Value, json};

use super::cluster::{TraceCluster, add, allowed, config_map, pod, rules, with, workload};
use crate::support::assert_contains;
use crate::support::process::run;

const PODS: &str = "/api/v1/namespaces/default/pods";

/// Applies the Deployment `web`, and creates its ReplicaSet as the controller would. Returns that.
fn deploy(cluster: &TraceCluster) -> Value {
    cluster.apply(&workload("Deployment", json!({})));
    let deployment = cluster
        .apiserver
        .get("/apis/apps/v1/namespaces/default/deployments/web");
    let mut template = deployment["spec"]["template"].clone();
    template["metadata"]["labels"]["pod-template-hash"] = "abc".into();
    let labels = &template["metadata"]["labels"];
    let replica_set = json!({
        "metadata": {"name": "web-abc", "labels": labels, "ownerReferences": owned_by(&deployment)},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    });
    cluster
        .apiserver
        .create("/apis/apps/v1/namespaces/default/replicasets", &replica_set)
}

fn owned_by(owner: &Value) -> Value {
    json!([{
        "apiVersion": "apps/v1",
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": true,
    }])
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_pod_has_its_live_owner_and_running_pods_are_compared_with_it() {
    let cluster = TraceCluster::start();
    let replica_set = deploy(&cluster);
    let create_pod = |name: &str| {
        let metadata = json!({"name": name, "labels": {"app": "web"}, "ownerReferences": owned_by(&replica_set)});
        cluster
            .apiserver
            .create(PODS, &with(pod(), json!({"metadata": metadata})));
    };
    create_pod("early");
    // Like VPA, it acts only on the pods of a ReplicaSet that it can find.
    let uid = replica_set["metadata"]["uid"].clone();
    let size = cluster.hook("size", "pods", move |request| {
        let owner = &request["object"]["metadata"]["ownerReferences"][0];
        if owner["name"] == "web-abc" && owner["uid"] == uid {
            add(
                "/spec/containers/0/resources",
                json!({"requests": {"cpu": "123m"}}),
            )
        } else {
            allowed()
        }
    });
    cluster.apiserver.register("mutating", "hooks", vec![size]);
    create_pod("late");

    let field = cluster.trace_live("deployment/web --field /spec/containers/0/resources");
    assert_contains(&field.stdout, &["size.example.com: unset → ", "123m"]);
    assert_eq!(field.stdout.lines().count(), 3, "{}", field.stdout);

    let traced = cluster.trace_live("deployment/web -o json");
    assert_eq!(traced.json()["not_checked"], json!([]));
    assert_eq!(traced.findings(), ["missing_from_pods size.example.com"]);
    let finding = &traced.json()["objects"][0]["findings"][0];
    assert_eq!(finding["pods"], json!(["early"]));
    assert_contains(
        finding["next"].as_str().unwrap(),
        &["rollout restart deployment/web"],
    );

    // The ReplicaSet for a new image does not exist yet, so the present one stands in.
    let mut changed = workload("Deployment", json!({}));
    changed["spec"]["template"]["spec"]["containers"][0]["image"] = "app:2".into();
    let updated = cluster.trace(&changed, "-o json");
    assert_eq!(updated.step("size")["outcome"], "patched");
    assert!(updated.findings().is_empty());

    changed["metadata"]["name"] = "new".into();
    let new = cluster.trace(&changed, "-o json");
    assert_eq!(new.step("size")["outcome"], "allowed");
    assert_contains(
        new.json()["not_checked"].to_string(),
        &["ReplicaSet does not exist yet"],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_mutator_that_changes_a_replica_set_or_its_own_result_is_named() {
    let cluster = TraceCluster::start();
    deploy(&cluster);
    let image = "/spec/template/spec/containers/0/image";
    let mut pin = cluster.hook("pin", "deployments", move |_| {
        add(image, json!("app@sha256:1"))
    });
    pin["rules"][0]["resources"] = json!(["deployments", "replicasets"]);
    let prefix = cluster.hook("prefix", "configmaps", |request| {
        let old = request["object"]["metadata"]["labels"]["app"]
            .as_str()
            .unwrap_or_default();
        add("/metadata/labels/app", json!(format!("x{old}")))
    });
    let only_ours =
        json!({"objectSelector": {"matchExpressions": [{"key": "app", "operator": "Exists"}]}});
    cluster
        .apiserver
        .register("mutating", "hooks", vec![pin, with(prefix, only_ours)]);

    let older_than_the_mutator = cluster.trace_live("deployment/web -o json");
    assert_eq!(
        older_than_the_mutator.findings(),
        ["child_differs pin.example.com"]
    );
    let child = &older_than_the_mutator.json()["objects"][0];
    assert_eq!(
        [&child["kind"], &child["owner"]],
        ["ReplicaSet", "Deployment default/web"]
    );

    let applied_again = cluster.trace(&workload("Deployment", json!({})), "-o json");
    assert_eq!(applied_again.findings(), [""; 0]);
    let prefixed = cluster.trace(&config_map(json!({})), "-o json");
    assert_eq!(prefixed.findings(), ["not_idempotent prefix.example.com"]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_mutator_that_keeps_a_finalizer_on_a_pod_is_named() {
    let cluster = TraceCluster::start();
    let mut stuck = pod();
    stuck["metadata"]["finalizers"] = json!(["example.com/keep"]);
    cluster.apiserver.create(PODS, &stuck);
    run(&mut cluster.apiserver.kubectl("delete pod web --wait=false"));
    assert_eq!(cluster.trace_live("pod/web").code, 0);
    let label = cluster.hook("label", "pods", |_| {
        add("/metadata/labels/seen", json!("yes"))
    });
    let place = cluster.hook("place", "pods", |_| {
        add("/spec/nodeSelector", json!({"pool": "a"}))
    });
    cluster
        .apiserver
        .register("mutating", "hooks", vec![label, place]);

    let traced = cluster.trace_live("pod/web -o json");
    assert_eq!(
        (traced.code, &traced.json()["objects"][0]["operation"]),
        (1, &json!("UPDATE"))
    );
    assert_eq!(
        traced.findings(),
        ["invalid_after_mutation place.example.com"]
    );
    assert_contains(traced.stdout, &["Limit it to CREATE"]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn each_field_in_which_a_live_object_differs_from_its_file_has_its_author() {
    let cluster = TraceCluster::start();
    let item = json!({
        "type": "object",
        "properties": {"key": {"type": "string"}, "mode": {"type": "string", "default": "Auto"}},
    });
    let spec = json!({
        "type": "object",
        "x-kubernetes-preserve-unknown-fields": true,
        "properties": {"items": {"type": "array", "items": item}},
    });
    cluster.define_knobs_with(json!({"type": "object", "properties": {"spec": spec}}));
    let knob = |size| {
        let spec = json!({"items": [{"key": "a"}], "size": size});
        json!({"apiVersion": "example.com/v1", "kind": "Knob", "metadata": {"name": "k"}, "spec": spec})
    };
    let authors = || {
        let found = cluster.trace(&knob(2), "-o json").json();
        let differences = found["objects"][0]["live_differences"]
            .as_array()
            .unwrap()
            .iter();
        differences
            .map(|one| json!([one["path"], one["type"], one["webhook"], one["managers"]]))
            .collect::<Value>()
    };
    cluster.apply(&knob(1));
    let default = json!(["/spec/items/0/mode", "built-in", null, []]);
    assert_eq!(authors(), json!([default]));

    run(&mut cluster.apiserver.kubectl("delete knob k"));
    let only = |operation: &str, entry: Value| {
        let mut rules = rules("knobs");
        rules[0]["operations"] = json!([operation]);
        with(entry, json!({"rules": rules}))
    };
    let first = cluster.hook("first", "", |_| add("/spec/born", json!(1)));
    let later = cluster.hook("later", "", |_| add("/spec/touched", json!(1)));
    cluster.apiserver.register(
        "mutating",
        "hooks",
        vec![only("CREATE", first), only("UPDATE", later)],
    );
    cluster.apply(&knob(1));
    run(&mut cluster
        .apiserver
        .kubectl(r#"patch knob k --type merge --field-manager tuner -p {"spec":{"tuned":1}}"#));
    let expected = json!([
        ["/spec/born", "mutating", "first.example.com", []],
        default,
        ["/spec/touched", "mutating", "later.example.com", []],
        ["/spec/tuned", null, null, ["tuner"]],
    ]);
    assert_eq!(authors(), expected);
    let story = cluster.trace(&knob(2), "--field /spec/born").stdout;
    assert!(
        story.contains("first.example.com") && !story.contains("tuner"),
        "{story}"
    );
}
