//! Admission policies that stand in the way back.

use serde_json::{Value, json};

use super::fixture::{CHILD_EXIT_CODE, RelayedWebhook, SessionCommand};
use crate::support::apiserver::{Apiserver, MINOR};
use crate::support::registered_webhook::CONFIGURATIONS;
use crate::support::{assert_contains, wait_until};

const GROUP: &str = "/apis/admissionregistration.k8s.io/v1";

/// Runs `test` under a policy on webhook configurations, which must deny a dry run of `request` on
/// the webhook's own.
fn under_policy(
    fixture: &RelayedWebhook<'_>,
    (operation, expression): (&str, &str),
    (method, body): (&str, Value),
    test: impl FnOnce(),
) {
    let (apiserver, name) = (fixture.registered.apiserver, &fixture.name);
    let rule = json!({
        "operations": [operation], "apiGroups": ["admissionregistration.k8s.io"],
        "apiVersions": ["*"], "resources": ["validatingwebhookconfigurations"],
    });
    let validations = json!([{"expression": expression, "message": "not here"}]);
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": validations});
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    let bindings = format!("{GROUP}/validatingadmissionpolicybindings");
    let policies = format!("{GROUP}/validatingadmissionpolicies");
    for (path, spec) in [(&policies, policy), (&bindings, binding)] {
        apiserver.create(path, &json!({"metadata": {"name": name}, "spec": spec}));
    }
    let is_in_force = || {
        let answer = apiserver.request(method, &format!("{}?dryRun=All", fixture.path()), &body);
        answer.text().contains("not here")
    };
    wait_until("the policy is in force", is_in_force);
    test();
    for path in [bindings, policies] {
        apiserver.request("DELETE", &format!("{path}/{name}"), &Value::Null);
    }
    wait_until("the policy has gone", || !is_in_force());
}

#[track_caller]
fn assert_refused(fixture: &RelayedWebhook<'_>, kind: SessionCommand, words: &str) {
    let mut session = fixture.launch(kind);
    assert_eq!(session.process.exit_code(), Some(2), "{}", session.stderr());
    assert_contains(
        session.stderr(),
        &[words, "nothing was changed", "not here"],
    );
    assert!(!session.has_begun() && !fixture.has_marks());
    assert_eq!(fixture.leftovers(), [""; 0]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_session_that_a_policy_would_not_let_end_does_not_begin() {
    // Before that, admission policies are off by default.
    if *MINOR < 30 {
        return;
    }
    let apiserver = Apiserver::start(&[]);

    let fixture = RelayedWebhook::new(&apiserver, "growing");
    let only_grows = "!has(oldObject.webhooks) || \
                      has(object.webhooks) && size(object.webhooks) >= size(oldObject.webhooks)";
    let removal = ("PATCH", json!({"webhooks": []}));
    under_policy(&fixture, ("UPDATE", only_grows), removal, || {
        for kind in [SessionCommand::Bypass, SessionCommand::AttachCopy] {
            assert_refused(&fixture, kind, "would forbid restoring");
        }
    });
    assert!(
        !apiserver
            .get(CONFIGURATIONS)
            .to_string()
            .contains("webhook-tap")
    );

    let fixture = RelayedWebhook::new(&apiserver, "outlawed");
    let url = &fixture.registered.original["clientConfig"]["url"];
    let not_there = format!(
        "!has(object.webhooks) || \
         object.webhooks.all(w, !has(w.clientConfig.url) || w.clientConfig.url != {url})"
    );
    under_policy(
        &fixture,
        ("UPDATE", &not_there),
        ("PATCH", json!({})),
        || {
            assert_refused(&fixture, SessionCommand::Attach, "would forbid restoring");
        },
    );

    let fixture = RelayedWebhook::new(&apiserver, "undeletable");
    under_policy(
        &fixture,
        ("DELETE", "false"),
        ("DELETE", Value::Null),
        || {
            assert_refused(&fixture, SessionCommand::Attach, "forbids deleting");
            // A bypass needs no deletion to end, and the next one takes over its emptied record.
            for _ in 0..2 {
                let mut session = fixture.begin(SessionCommand::Bypass);
                assert_eq!(session.end(), CHILD_EXIT_CODE, "{}", session.stderr());
                assert_contains(session.stderr(), &["is left, empty", "the bypass is over"]);
                assert!(fixture.states().is_empty() && !fixture.has_marks());
            }
        },
    );
}
