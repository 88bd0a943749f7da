//! What must hold of every kind of change.

use serde_json::{Value, json};

use super::Change;

/// Each kind that can be made, as a record holds it, with an object that it applies to.
fn every_kind() -> Vec<(Change, Value)> {
    let webhook = json!({"type": "validating", "configuration": "policy", "name": "a"});
    let config = json!({
        "service": {"namespace": "hooks", "name": "policy", "port": 443},
        "caBundle": "Y2EK",
    });
    let entry = json!({"name": "a", "clientConfig": config, "failurePolicy": "Fail"});
    let configuration = json!({"metadata": {"uid": "1"}, "webhooks": [entry]});
    let service =
        json!({"spec": {"selector": {"app": "a"}, "ports": [{"name": "https", "port": 443}]}});
    let ca = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    let changes = json!([
        {
            "change": "client_config", "webhook": webhook,
            "original": config, "ours": {"url": "https://a:1/"}, "ca": ca,
        },
        {"change": "webhook_port", "webhook": webhook, "field": "port", "original": 443, "ours": 14443},
        {"change": "webhook_path", "webhook": webhook, "field": "path", "original": null, "ours": "/"},
        {"change": "match_condition", "webhook": webhook, "name": "ours", "expression": "false"},
        {
            "change": "copy", "webhook": webhook, "session": "1", "users": ["a"],
            "difference": "fails_open", "marker": "0.1.marker.webhook-tap.invalid",
        },
        {
            "change": "copy", "webhook": webhook, "session": "1", "users": [],
            "difference": {"calls_proxy": {"destination": {"url": "https://a:1"}, "ca": ca}},
        },
        {
            "change": "selector", "namespace": "hooks", "service": "policy",
            "original": {"app": "a"}, "session": "1",
        },
        {"change": "service_port", "namespace": "hooks", "service": "policy", "name": "tap-1", "port": 14443},
    ]);
    let with_object = |change: Change| {
        let object = if change.target().namespace.is_empty() {
            &configuration
        } else {
            &service
        };
        (change, object.clone())
    };
    let changes: Vec<Change> = serde_json::from_value(changes).unwrap();
    changes.into_iter().map(with_object).collect()
}

#[test]
fn making_twice_is_making_once_and_undoing_gives_the_original() {
    for (change, original) in every_kind() {
        let mut object = original.clone();
        assert!(change.reverted_by_others(&object).is_some(), "{change:?}");
        assert!(change.make(&mut object), "{change:?}");
        let made = object.clone();
        assert!(
            made != original && change.reverted_by_others(&made).is_none(),
            "{change:?}"
        );
        assert!(change.make(&mut object) && object == made, "{change:?}");
        for _ in 0..2 {
            change.undo(&mut object);
            assert_eq!(object, original, "{change:?}");
        }
    }
}

#[test]
fn an_object_that_has_gone_is_neither_changed_nor_brought_back() {
    for (change, _) in every_kind() {
        let mut object = Value::Null;
        assert!(!change.make(&mut object) && change.reverted_by_others(&object).is_some());
        change.undo(&mut object);
        assert_eq!(object, Value::Null, "{change:?}");
    }
}

#[test]
fn a_second_sessions_condition_is_refused() {
    let (_, mut object) = every_kind().remove(0);
    let condition = |session: &str| -> Change {
        let webhook = json!({"type": "validating", "configuration": "policy", "name": "a"});
        let name = format!("{}{session}", super::CONDITION_PREFIX);
        let change = json!({
            "change": "match_condition",
            "webhook": webhook,
            "name": name,
            "expression": "false",
        });
        serde_json::from_value(change).unwrap()
    };
    assert!(condition("1").make(&mut object));
    assert!(!condition("2").make(&mut object));
    assert!(condition("2").reverted_by_others(&object).is_some());
}

#[test]
fn a_path_that_was_changed_during_a_redirect_stays() {
    let (Change::ClientConfig(mut redirect), mut object) = every_kind().remove(0) else {
        panic!()
    };
    redirect.ours = json!({"service": {"namespace": "hooks", "name": "ours", "path": "/"}});
    let change = Change::ClientConfig(redirect);
    assert!(change.make(&mut object));
    object["webhooks"][0]["clientConfig"]["service"]["path"] = "/v2".into();
    change.undo(&mut object);
    let expected = json!({"namespace": "hooks", "name": "policy", "port": 443, "path": "/v2"});
    assert_eq!(object["webhooks"][0]["clientConfig"]["service"], expected);
}

#[test]
fn a_stored_change_of_failure_policy_is_undone_unless_the_owner_wants_ignore() {
    let webhook = json!({"type": "validating", "configuration": "policy", "name": "a"});
    let stored = json!({"change": "failure_policy", "webhook": webhook, "uid": "1"});
    let change: Change = serde_json::from_value(stored).unwrap();
    let written_by = |manager: &str| {
        let fields = json!({"f:webhooks": {r#"k:{"name":"a"}"#: {"f:failurePolicy": {}}}});
        json!({"uid": "1", "managedFields": [{"manager": manager, "fieldsV1": fields}]})
    };
    for (metadata, expected) in [
        (written_by(crate::cluster::MANAGER), "Fail"),
        (written_by("helm"), "Ignore"),
        (
            json!({"uid": "of a configuration that was made anew"}),
            "Ignore",
        ),
    ] {
        let entry = json!({"name": "a", "failurePolicy": "Ignore"});
        let mut object = json!({"metadata": metadata, "webhooks": [entry]});
        for _ in 0..2 {
            change.undo(&mut object);
            assert_eq!(
                object["webhooks"][0]["failurePolicy"], expected,
                "{metadata}"
            );
        }
    }
    let mut deleted = Value::Null;
    change.undo(&mut deleted);
    assert_eq!(deleted, Value::Null);
}
