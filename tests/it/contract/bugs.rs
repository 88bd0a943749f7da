//! Each bug fails its own check, and no other.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};

use super::injector::{
    add, annotate, answer, denial, in_old_types, injector_but, mutator, object, old_types_diff,
    patched, raw, sidecar, status,
};
use super::{check, evidence, named, tested};
use crate::bench::{CommandOutput, TestFolder};
use crate::support::assert_contains;
use crate::support::http::Message;
use crate::support::webhook::{Act, Webhook, respond};

#[track_caller]
fn fails_only(
    name: &str,
    cause: &str,
    webhook: &Webhook,
    desk: &TestFolder,
    flags: &str,
) -> CommandOutput {
    let ran = tested(desk, webhook, flags);
    assert_eq!(
        (ran.code, named(&ran, "fail")),
        (1, vec![name]),
        "{:#}",
        ran.json
    );
    let failed = check(&ran, name);
    assert_eq!(failed["cause"], cause, "{failed:#}");
    assert!(failed["fix"].is_string() && failed["review"]["request"].is_object());
    ran
}

#[track_caller]
fn fails(name: &str, cause: &str, webhook: &Webhook) -> CommandOutput {
    fails_only(name, cause, webhook, &TestFolder::new(), "")
}

#[test]
fn an_answer_that_the_apiserver_refuses_leaves_the_rest_skipped() {
    let no_uid = injector_but(|_, _| Some(raw("v1", json!({"allowed": true}))));
    assert_eq!(
        named(&fails("answers", "uid_mismatch", &no_uid), "skipped").len(),
        10
    );
    let patches = injector_but(|_, _| None);
    fails_only(
        "answers",
        "invalid_patch",
        &patches,
        &TestFolder::new(),
        "--type validating",
    );
}

#[test]
fn old_types_are_found_by_their_remove_operations() {
    let ran = fails(
        "keeps_unknown_fields",
        "field_removed",
        &mutator(old_types_diff),
    );
    let lost = [
        "/spec/initContainers/0/restartPolicy",
        "/spec/containers/0/resizePolicy",
    ];
    assert_contains(evidence(&ran, "keeps_unknown_fields"), &lost);
    let image = "registry.example.com/shop/app:1.0";
    assert_eq!(
        check(&ran, "keeps_unknown_fields")["review"]["request"]["object"]["spec"],
        json!({
            "containers": [{"name": "app", "image": image}],
            "initContainers": [{"name": "webhook-tap-test", "image": image, "restartPolicy": "Always"}],
        })
    );
}

#[test]
fn old_types_are_found_by_a_list_that_they_replace_even_where_a_policy_denies_another_field() {
    let webhook = injector_but(|request, pod| {
        if pod["spec"].get("hostUsers").is_some() {
            return Some(denial(request, 403, "no user namespaces"));
        }
        let containers: Vec<_> = pod["spec"]["containers"]
            .as_array()?
            .iter()
            .map(in_old_types)
            .collect();
        let replace = json!({"op": "replace", "path": "/spec/containers", "value": containers});
        Some(respond(
            request,
            patched(&[vec![replace], sidecar(pod, "proxy")].concat()),
        ))
    });
    let ran = fails("keeps_unknown_fields", "field_removed", &webhook);
    assert_contains(
        evidence(&ran, "keeps_unknown_fields"),
        &["/spec/containers/0/resizePolicy"],
    );
}

#[test]
fn old_types_are_found_in_a_pod_template_but_not_where_a_crd_may_prune_the_field() {
    let webhook = injector_but(move |request, object| {
        let typed = json!({"containers": object.pointer("/spec/template/spec/containers")?});
        Some(respond(
            request,
            patched(&[add("/spec/template/spec", typed)]),
        ))
    });
    let desk_with = |api_version: &str, kind: &str| {
        let template = json!({"spec": {"containers": [{"name": "app", "image": "app"}]}});
        let spec = json!({"template": template});
        let object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "w"}, "spec": spec});
        TestFolder::new().with("object.json", object.to_string())
    };
    let flags = "--review object.json";
    let ran = fails_only(
        "keeps_unknown_fields",
        "field_removed",
        &webhook,
        &desk_with("apps/v1", "Deployment"),
        flags,
    );
    assert_contains(
        evidence(&ran, "keeps_unknown_fields"),
        &["/spec/template/spec/schedulingGates"],
    );
    let ran = tested(&desk_with("example.com/v1", "Widget"), &webhook, flags);
    assert_eq!(
        (ran.code, &check(&ran, "keeps_unknown_fields")["result"]),
        (0, &"skipped".into())
    );
}

#[test]
fn a_list_that_is_written_anew_loses_its_items() {
    let webhook = mutator(|_| vec![add("/spec/imagePullSecrets", json!([{"name": "mirror"}]))]);
    let ran = fails("keeps_list_items", "items_replaced", &webhook);
    assert_contains(
        evidence(&ran, "keeps_list_items"),
        &["/spec/imagePullSecrets"],
    );
}

#[test]
fn a_sidecar_in_a_mirror_pod_would_never_run() {
    let webhook = Webhook::start(|request| {
        let pod = object(request);
        let is_readable = pod["spec"]["containers"].is_array();
        vec![if is_readable {
            respond(request, patched(&sidecar(&pod, "proxy")))
        } else {
            answer(request, |_| Vec::new())
        }]
    });
    fails("mirror_pod", "mirror_pod_changed", &webhook);
}

#[test]
fn a_strict_decoder_fails_on_unknown_fields() {
    let webhook = injector_but(|_, pod| {
        pod["spec"]
            .get("hostUsers")
            .map(|_| status(400, "unknown field"))
    });
    let ran = fails("keeps_unknown_fields", "http_status", &webhook);
    assert_contains(
        evidence(&ran, "keeps_unknown_fields"),
        &["/spec/hostUsers", "unknown field"],
    );
}

#[test]
fn a_second_sidecar_is_not_idempotent_even_under_a_random_name() {
    for name in [(|| "proxy".into()) as fn() -> String, || {
        format!("proxy-{:x}", fastrand::u64(..))
    }] {
        let webhook = mutator(move |_| vec![add("/spec/containers/-", json!({"name": name()}))]);
        assert_contains(
            evidence(
                &fails("idempotent", "changed_again", &webhook),
                "idempotent",
            ),
            &["/spec/containers/2"],
        );
    }
    let prefixes = mutator(|pod| {
        let image = format!(
            "mirror/{}",
            pod["spec"]["containers"][0]["image"].as_str().unwrap()
        );
        vec![add("/spec/containers/0/image", image.into())]
    });
    fails("idempotent", "changed_again", &prefixes);
}

#[test]
fn counting_on_a_name_labels_or_annotations_fails_on_a_sparse_object() {
    for map in ["labels", "annotations"] {
        let webhook =
            mutator(move |_| vec![add(&format!("/metadata/{map}/injected"), "yes".into())]);
        let ran = fails("sparse_object", "patch_does_not_apply", &webhook);
        assert_contains(
            evidence(&ran, "sparse_object"),
            &[&format!("with no {map}")],
        );
    }
    let needs_name = injector_but(|request, pod| {
        let is_unnamed = pod.is_object() && pod["metadata"]["name"].is_null();
        is_unnamed.then(|| {
            denial(
                request,
                500,
                "panic: runtime error: index out of range [recovered]",
            )
        })
    });
    fails("sparse_object", "crashed", &needs_name);
}

#[test]
fn a_crash_or_a_patch_on_a_null_object_fails_delete() {
    let crashes = injector_but(|_, pod| pod.is_null().then_some(Act::Close));
    fails("delete", "eof_before_response", &crashes);
    assert_eq!(
        tested(&TestFolder::new(), &crashes, "--skip delete").code,
        0
    );
    let patches = injector_but(|request, pod| {
        pod.is_null()
            .then(|| respond(request, patched(&[add("/a", 1.into())])))
    });
    fails("delete", "patch_does_not_apply", &patches);
}

#[test]
fn an_error_path_with_no_review_or_no_uid_fails_on_a_bad_object() {
    for (cause, act) in [
        ("http_status", status(400, "cannot decode")),
        ("uid_mismatch", raw("v1", json!({"allowed": false}))),
    ] {
        let webhook = injector_but(move |_, pod| {
            (pod.is_object() && !pod["spec"]["containers"].is_array()).then(|| act.clone())
        });
        fails("bad_object", cause, &webhook);
    }
}

#[test]
fn a_verdict_or_an_order_that_varies_is_not_deterministic() {
    let calls = AtomicUsize::new(0);
    let wavers = injector_but(move |request, _| {
        (calls.fetch_add(1, SeqCst) % 5 == 4).then(|| denial(request, 403, "no"))
    });
    fails("deterministic", "verdict_varies", &wavers);
    let shuffles = mutator(|pod| {
        let mut names = ["ALPHA", "BRAVO", "CHARLIE", "DELTA"];
        fastrand::shuffle(&mut names);
        let operation = add(
            "/spec/imagePullSecrets",
            json!(names.map(|name| json!({"name": name}))),
        );
        if pod["spec"]["imagePullSecrets"].is_null() {
            vec![operation]
        } else {
            Vec::new()
        }
    });
    fails("deterministic", "result_varies", &shuffles);
}

/// Keeps the request in one variable for all calls, and works for a moment before it reads that
/// again.
fn sharing(reply: fn(&Message, &Message) -> Act) -> Webhook {
    let shared = Mutex::new(Message::default());
    Webhook::start(move |own| {
        *shared.lock().unwrap() = own.clone();
        std::thread::sleep(Duration::from_millis(25));
        let latest = shared.lock().unwrap().clone();
        vec![reply(own, &latest)]
    })
}

#[test]
fn a_request_that_calls_share_fails_concurrent() {
    let whole = sharing(|_, latest| answer(latest, |pod| sidecar(pod, "proxy")));
    fails("concurrent", "answers_mixed", &whole);
    let only_object = sharing(|own, latest| {
        let name = object(latest)["metadata"]["name"].to_string();
        answer(own, |pod: &Value| vec![annotate(pod, "for", name.clone())])
    });
    let ran = fails("concurrent", "answers_mixed", &only_object);
    assert_contains(evidence(&ran, "concurrent"), &["another's object"]);
}

#[test]
fn a_body_limit_or_a_hang_fails_on_a_large_object() {
    let limited = injector_but(|request, _| {
        (request.body.len() > 100 << 10).then(|| status(413, "too large"))
    });
    let ran = fails("large_object", "http_status", &limited);
    assert_contains(evidence(&ran, "large_object"), &["112.0 KiB", "413"]);
    assert!(ran.json.to_string().len() < 10_000);
    let hangs = injector_but(|request, _| (request.body.len() > 100 << 10).then_some(Act::Hang));
    fails_only(
        "large_object",
        "timeout",
        &hangs,
        &TestFolder::new(),
        "--timeout 5s",
    );
    let large = hangs
        .requests()
        .into_iter()
        .filter(|request| request.body.len() > 1 << 20);
    assert_eq!(large.count(), 1);
}

#[test]
fn a_value_of_the_wrong_type_fails_in_a_built_in_kind_and_in_any_metadata() {
    let patch = [add("/metadata/annotations", json!({"port": 9090}))];
    let numbering = Webhook::start(move |request| vec![respond(request, patched(&patch))]);
    let ran = fails("answers", "patch_does_not_apply", &numbering);
    assert_contains(
        evidence(&ran, "answers"),
        &["a number at /metadata/annotations/port"],
    );

    let widget = "{apiVersion: example.com/v1, kind: Widget, metadata: {name: a}}";
    let folder = TestFolder::new().with("widget.yaml", widget);
    let ran = fails_only(
        "answers",
        "metadata_dropped",
        &numbering,
        &folder,
        "-f widget.yaml",
    );
    assert_contains(
        evidence(&ran, "answers"),
        &["drops all of", "metadata.annotations"],
    );
}
