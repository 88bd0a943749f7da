//! No check fails on a sound webhook, and none passes that showed nothing.

use serde_json::json;

use super::injector::{add, annotate, denial, injector_but, mutator, raw, remove, sidecar};
use super::{check, evidence, named, tested};
use crate::bench::{CommandOutput, TestFolder};
use crate::support::assert_contains;
use crate::support::webhook::{Webhook, allow};

const NEED_A_PATCH: &[&str] = &[
    "keeps_unknown_fields",
    "keeps_list_items",
    "mirror_pod",
    "idempotent",
];

#[track_caller]
fn skips_only(skipped: &[&str], webhook: &Webhook, flags: &str) -> CommandOutput {
    let ran = tested(&TestFolder::new(), webhook, flags);
    assert_eq!(
        (ran.code, &named(&ran, "skipped")[..]),
        (0, skipped),
        "{:#}",
        ran.json
    );
    ran
}

#[test]
fn an_injector_passes_every_check_by_dry_runs_alone() {
    let webhook = injector_but(|_, _| None);
    assert_eq!(named(&skips_only(&[], &webhook, ""), "pass").len(), 11);
    let requests = webhook.requests();
    assert!(requests.len() < 110, "{}", requests.len());
    assert!(
        requests
            .iter()
            .all(|request| request.json()["request"]["dryRun"] == true)
    );
}

#[test]
fn a_time_or_a_random_name_is_skipped_until_it_is_ignored() {
    let stamps = mutator(|pod| vec![annotate(pod, "at", jiff::Timestamp::now().to_string())]);
    let ran = skips_only(&["idempotent", "deterministic"], &stamps, "");
    assert_eq!(check(&ran, "deterministic")["cause"], "generated_values");
    assert_contains(evidence(&ran, "idempotent"), &["/metadata/annotations/at"]);
    skips_only(&[], &stamps, "--ignore /metadata/*/at");
    let names = mutator(|pod| sidecar(pod, &format!("proxy-{:05x}", fastrand::u32(..1 << 20))));
    skips_only(&["deterministic"], &names, "");
    let renames = mutator(|pod| vec![annotate(pod, "id", format!("id-{:x}", fastrand::u64(..)))]);
    skips_only(&["idempotent", "deterministic"], &renames, "");
}

#[test]
fn a_denial_is_an_answer_that_leaves_the_rest_unchecked() {
    let ran = tested(
        &TestFolder::new(),
        &injector_but(|request, _| Some(denial(request, 403, "no team label"))),
        "",
    );
    assert_eq!((ran.code, named(&ran, "pass")), (0, vec!["answers"]));
    assert_contains(
        evidence(&ran, "sparse_object"),
        &["no team label", "--review"],
    );
    let needs_labels = injector_but(|request, pod| {
        pod["metadata"]["labels"]
            .is_null()
            .then(|| denial(request, 500, "no labels"))
    });
    skips_only(&[], &needs_labels, "");
}

#[test]
fn one_that_changes_nothing_has_no_patch_to_check() {
    for flags in ["", "--type validating"] {
        skips_only(NEED_A_PATCH, &Webhook::start(allow), flags);
    }
}

#[test]
fn one_that_speaks_only_v1beta1_is_tested_in_that_unless_it_is_held_to_v1() {
    let webhook = injector_but(|request, _| {
        Some(raw(
            "v1beta1",
            json!({"allowed": true, "uid": request.json()["request"]["uid"]}),
        ))
    });
    let ran = skips_only(NEED_A_PATCH, &webhook, "");
    assert_contains(&ran.stderr, &["answers v1beta1 but not v1"]);
    let held = tested(&TestFolder::new(), &webhook, "--review-version v1");
    assert_eq!(check(&held, "answers")["cause"], "wrong_review_type");
}

#[test]
fn a_field_that_is_removed_or_overwritten_on_purpose_is_no_failure() {
    let webhook = mutator(|pod| {
        let unwanted = [
            "/spec/hostUsers",
            "/spec/containers/0/resources",
            "/spec/tolerations",
        ];
        let present = unwanted
            .into_iter()
            .filter(|path| pod.pointer(path).is_some());
        let enforced = [
            "/spec/securityContext",
            "/spec/containers/0/securityContext",
        ];
        let overwritten = enforced.map(|path| add(path, json!({"runAsNonRoot": true})));
        present.map(remove).chain(overwritten).collect()
    });
    let ran = skips_only(&[], &webhook, "");
    assert_contains(
        evidence(&ran, "keeps_unknown_fields"),
        &["/spec/hostUsers on purpose"],
    );
}

#[test]
fn a_bare_admission_request_is_a_review() {
    let review: serde_json::Value =
        serde_json::from_slice(&crate::support::sample("configmap-create")).unwrap();
    let desk = TestFolder::new().with("bare.json", review["request"].to_string());
    let webhook = Webhook::start(allow);
    assert_eq!(tested(&desk, &webhook, "--review bare.json").code, 0);
    assert_eq!(
        webhook.requests()[0].json()["request"]["object"],
        review["request"]["object"]
    );
}

#[test]
fn dropping_only_fields_that_no_apiserver_sends_is_no_failure() {
    let webhook = mutator(|pod| {
        let invented = ["/spec/fieldOfALaterRelease"]
            .into_iter()
            .filter(|path| pod.pointer(path).is_some());
        invented.map(remove).chain(sidecar(pod, "proxy")).collect()
    });
    assert_contains(
        evidence(&skips_only(&[], &webhook, ""), "keeps_unknown_fields"),
        &["a later release"],
    );
}
