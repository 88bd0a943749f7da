//! `test` on OPA, on kopf, and on webhooks that a real apiserver names.

use serde_json::json;

use super::backends::Backend;
use crate::bench::{CommandOutput, TestFolder};
use crate::contract::injector::{injector_but, status};
use crate::contract::{check, evidence, named};
use crate::support::apiserver::{Apiserver, by_url, webhook};
use crate::support::pki::CA;
use crate::support::webhook::{Webhook, allow};
use crate::support::{assert_contains, wait_until};

#[test]
#[ignore = "needs kube-apiserver, OPA and kopf: run scripts/test"]
fn opa_and_kopf_are_held_to_the_contract() {
    let apiserver = Apiserver::start(&[]);
    let (opa, kopf) = (Backend::opa(), Backend::kopf(&apiserver));
    let hook = |name, port, path| webhook(name, by_url(port, path, &CA.chain));
    let validating = vec![
        hook("opa", opa.port, "/"),
        hook("check", kopf.port, "/check"),
    ];
    apiserver.register("validating", "v", validating);
    apiserver.register("mutating", "m", vec![hook("label", kopf.port, "/label")]);
    wait_until("kopf knows ConfigMaps", || {
        apiserver
            .dry_run("check", json!({}))
            .header("warning")
            .is_some()
    });
    let tested = |name: &str| {
        CommandOutput::of(&mut apiserver.webhook_tap(&format!("test {name}.example.com --yes")))
    };
    let [by_name, checks, labels] = ["opa", "check", "label"].map(tested);
    let by_url = CommandOutput::of(&mut TestFolder::new().command(&format!("test {}", opa.url())));
    for ran in [&by_name, &by_url] {
        assert_eq!((ran.code, named(ran, "pass").len()), (0, 7));
    }
    // kopf keeps aiohttp's limit on a body, so it fails the largest ConfigMaps that are legal.
    for (ran, passed) in [(&checks, 6), (&labels, 8)] {
        assert_eq!(named(ran, "fail"), ["large_object"]);
        assert_eq!(named(ran, "pass").len(), passed);
        assert_contains(evidence(ran, "large_object"), &["413", "1048576"]);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_live_webhook_gets_only_what_its_registration_would_send_it() {
    let apiserver = Apiserver::start(&[]);
    let backend = injector_but(|request, object| {
        let is_expected = request.json()["apiVersion"] == "admission.k8s.io/v1beta1"
            && object["kind"] == "Deployment"
            && object["metadata"]["labels"]["webhook"] == "narrow";
        (!is_expected).then(|| status(500, "it is never sent that"))
    });
    let mut narrow = webhook("narrow", by_url(backend.port, "/", &CA.chain));
    narrow["admissionReviewVersions"] = json!(["v1beta1"]);
    narrow["rules"] = json!([{
        "operations": ["CREATE"], "apiGroups": ["apps"], "apiVersions": ["v1"],
        "resources": ["deployments"],
    }]);
    let indented = textwrap::indent(&CA.chain, "  ");
    let unreadable = webhook("unreadable", by_url(backend.port, "/", &indented));
    apiserver.register("validating", "narrow", vec![narrow, unreadable]);

    // The apiserver reads no certificate from an indented caBundle, and so sends it nothing.
    let error = apiserver.dry_run("unreadable", json!({})).text();
    assert_contains(error, &["unable to load root certificates"]);
    for command in ["test", "bench"] {
        let arguments = format!("{command} unreadable.example.com --yes");
        let refused = CommandOutput::of(&mut apiserver.webhook_tap(&arguments));
        assert_eq!((refused.code, backend.requests().len()), (2, 0));
        assert_contains(
            refused.stderr,
            &["the apiserver cannot call", "indentation"],
        );
    }

    let tested = |flags: &str| {
        CommandOutput::of(&mut apiserver.webhook_tap(&format!("test narrow.example.com {flags}")))
    };

    let desk = TestFolder::new().with(
        "pod.yaml",
        "{apiVersion: v1, kind: Pod, metadata: {name: p}}",
    );
    let other_kind = format!(
        "--yes --review {}",
        desk.0.path().join("pod.yaml").display()
    );
    for (flags, words) in [
        ("", "add --yes"),
        (other_kind.as_str(), "covers CREATE of pods"),
    ] {
        let refused = tested(flags);
        assert_eq!((refused.code, backend.requests().len()), (2, 0));
        assert_contains(refused.stderr, &[words]);
    }
    let ran = tested("--yes");
    let skipped = vec![
        "keeps_unknown_fields",
        "keeps_list_items",
        "mirror_pod",
        "idempotent",
        "delete",
    ];
    assert_eq!(
        (ran.code, named(&ran, "skipped")),
        (0, skipped),
        "{:#}",
        ran.json
    );
    assert_eq!(check(&ran, "delete")["cause"], "not_applicable");
    assert_contains(evidence(&ran, "delete"), &["covers DELETE of deployments"]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_live_webhook_gets_objects_with_their_defaults_and_none_before_the_user_agrees() {
    let apiserver = Apiserver::start(&[]);
    // It relies on a default, as it may.
    let backend = injector_but(|_, pod| {
        let lacks_it = pod["spec"].is_object() && pod["spec"]["dnsPolicy"].is_null();
        lacks_it.then(|| status(500, "nil pointer dereference"))
    });
    let hook = |name, operation| {
        let mut hook = webhook(name, by_url(backend.port, "/", &CA.chain));
        hook["rules"] = json!([{
            "operations": [operation], "apiGroups": [""], "apiVersions": ["v1"],
            "resources": ["pods"],
        }]);
        hook
    };
    let hooks = vec![hook("creates", "CREATE"), hook("updates", "UPDATE")];
    apiserver.register("mutating", "pods", hooks);
    let desk = TestFolder::new().with(
        "pod.yaml",
        "{apiVersion: v1, kind: Pod, metadata: {name: p, labels: {webhook: creates}}, \
         spec: {containers: [{name: a, image: a}]}}\n---\n\
         {apiVersion: v1, kind: Pod, metadata: {name: q, labels: {webhook: updates}}, \
         spec: {containers: [{name: a, image: a}]}}",
    );
    let file = format!(
        "-n kube-public -f {}",
        desk.0.path().join("pod.yaml").display()
    );
    let tested = |name: &str, flags: &str| {
        CommandOutput::of(&mut apiserver.webhook_tap(&format!("test {name}.example.com {flags}")))
    };

    for flags in ["", &file] {
        let refused = tested("creates", flags);
        assert_eq!((refused.code, backend.requests().len()), (2, 0));
        assert_contains(refused.stderr, &["about 100 dry runs", "add --yes"]);
    }
    for (name, flags, operation) in [
        ("creates", "-n kube-public", "CREATE"),
        ("creates", &file, "CREATE"),
        ("updates", &file, "UPDATE"),
    ] {
        let ran = tested(name, &format!("--yes {flags}"));
        assert_eq!(ran.code, 0, "{:#}\n{}", ran.json, ran.stderr);
        assert_contains(evidence(&ran, "answers"), &[operation]);
        // The dry run's result would have had the sidecar already, and got no patch.
        assert_eq!(check(&ran, "idempotent")["result"], "pass");
    }
    for request in backend.requests() {
        assert_eq!(request.json()["request"]["namespace"], "kube-public");
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_dropped_field_of_a_custom_resource_is_a_failure_only_if_the_apiserver_would_send_it() {
    use super::trace::cluster::{TraceCluster, add, entry};
    let typed = json!({"type": "object", "properties": {"size": {"type": "integer"}}});
    let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    for (spec, expected) in [(typed, "skipped"), (open, "fail")] {
        let cluster = TraceCluster::start();
        cluster.define_knobs_with(json!({"type": "object", "properties": {"spec": spec}}));
        let backend = Webhook::start(|request| {
            vec![crate::support::webhook::respond(
                request,
                add("/spec", json!({"size": 2})),
            )]
        });
        let mut hook = entry("sizer", "knobs", backend.port, "/");
        hook["clientConfig"] = by_url(backend.port, "/", &CA.chain);
        cluster.apiserver.register("mutating", "sizer", vec![hook]);
        let mut knob =
            json!({"apiVersion": "example.com/v1", "kind": "Knob", "metadata": {"name": "k"}});
        knob["spec"] = json!({"size": 1});
        let arguments = format!(
            "test sizer.example.com --yes --review {}",
            cluster.file(&[knob])
        );
        let ran = CommandOutput::of(&mut cluster.apiserver.webhook_tap(&arguments));
        assert_eq!(
            check(&ran, "keeps_unknown_fields")["result"],
            expected,
            "{:#}",
            ran.json
        );
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn an_apps_manifest_gives_a_webhook_on_pods_its_pod_and_bench_names_a_slow_neighbour() {
    use super::trace::cluster::{TraceCluster, entry, with, workload};
    let (cluster, backend) = (TraceCluster::start(), Webhook::start(allow));
    let hanging = Webhook::raw(vec![crate::support::webhook::Act::Hang]);
    let on_pods = |name, port| {
        with(
            entry(name, "pods", port, "/"),
            json!({"clientConfig": by_url(port, "/", &CA.chain)}),
        )
    };
    cluster
        .apiserver
        .register("validating", "pods", vec![on_pods("pods", backend.port)]);
    let account =
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "web"}});
    let file = cluster.file(&[account, workload("Deployment", json!({}))]);
    let run = |command: &str| {
        let arguments = format!("{command} pods.example.com --yes --review {file}");
        let ran = CommandOutput::of(&mut cluster.apiserver.webhook_tap(&arguments));
        assert_eq!(ran.code, 0, "{command}: {}", ran.stderr);
        ran
    };
    run("test");
    run("bench --rate 5 --duration 1s");
    assert!(
        backend
            .requests()
            .iter()
            .all(|call| call.json()["request"]["kind"]["kind"] == "Pod")
    );

    let slow = with(
        on_pods("slow", hanging.port),
        json!({"failurePolicy": "Ignore", "timeoutSeconds": 1}),
    );
    cluster.apiserver.register("mutating", "slow", vec![slow]);
    let ran = run("bench --through-apiserver --rate 4 --duration 1s");
    assert_contains(
        ran.stderr,
        &["slow.example.com had 4 calls", "4 failed open"],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_custom_resource_that_shares_a_built_in_plural_is_probed_as_itself() {
    let (apiserver, backend) = (Apiserver::start(&[]), Webhook::start(allow));
    let schema = json!({"openAPIV3Schema": {"type": "object"}});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema});
    let names = json!({"plural": "services", "kind": "Service"});
    let spec = json!({"group": "example.com", "names": names, "scope": "Namespaced", "versions": [version]});
    let crd = json!({"metadata": {"name": "services.example.com"}, "spec": spec});
    apiserver.create(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        &crd,
    );
    let mut hook = webhook("serving", by_url(backend.port, "/", &CA.chain));
    hook["rules"][0]["apiGroups"] = json!(["example.com"]);
    hook["rules"][0]["resources"] = json!(["services"]);
    apiserver.register("mutating", "serving", vec![hook]);
    wait_until("the probe is answered", || {
        crate::support::check::check(&apiserver, "serving.example.com --probe").report["probes"][0]
            ["failed"]
            == 0
    });
}
