//! The advice that `report` gives on a proxy's records, and the traffic on which it gives none.

use serde_json::{Value, json};

use crate::audit_logs::report_of;
use crate::support::assert_contains;

/// `count` calls to a webhook of this type, one a second. `what` is `OUTCOME OPERATION GROUP/RESOURCE NAME`, where a
/// `#` in the name stands for the call's number.
fn calls(webhook_type: &str, count: i64, what: &str) -> String {
    let [outcome, operation, group, resource, name] =
        what.split([' ', '/']).collect::<Vec<_>>()[..]
    else {
        panic!("{what}");
    };
    let call = |number: i64| {
        let name = name.replace('#', &number.to_string());
        let record = json!({
            "schema": 1,
            "time": jiff::Timestamp::from_second(1_772_330_400 + number).unwrap(),
            "webhook": "policy.example.com",
            "configuration": "policy",
            "type": webhook_type,
            "outcome": outcome,
            "request": {"operation": operation, "group": group, "resource": resource, "name": name, "user": "sync"},
            "timing": {"total_ms": 10.0},
        });
        format!("{record}\n")
    };
    (0..count).map(call).collect()
}

fn advice(webhook_type: &str, traffic: &[(i64, &str)]) -> Value {
    let log: String = traffic
        .iter()
        .map(|(count, what)| calls(webhook_type, *count, what))
        .collect();
    report_of(&log).unwrap()["advice"].take()
}

const RENEWALS: (i64, &str) = (910, "allowed UPDATE coordination.k8s.io/leases leader");
const PODS: (i64, &str) = (90, "allowed CREATE /pods web-#");

#[test]
fn waste_gets_its_share_its_cost_its_window_and_a_patch() {
    let found = &advice("validating", &[RENEWALS, PODS])[0];
    assert_eq!(
        (&found["code"], &found["share"]),
        (&"wasted_calls".into(), &0.91.into())
    );
    assert_contains(
        found["message"].as_str().unwrap(),
        &[
            "91%",
            "2026-03-01T02:00:00Z",
            "UPDATE of leases",
            "601 ms a minute",
        ],
    );
    assert!(!found["patch"].to_string().contains("pods"));
    assert_contains(
        found["command"].as_str().unwrap(),
        &["kubectl patch validatingwebhookconfiguration policy"],
    );

    let unchanged = (900, "allowed UPDATE /configmaps state");
    assert_eq!(
        advice("mutating", &[unchanged, (9, "patched CREATE /pods web-#")])[0]["calls"],
        900
    );
}

#[test]
fn a_loop_is_found_on_one_object_and_on_a_workloads_revisions() {
    for what in [
        "patched UPDATE apps/deployments web",
        "patched CREATE apps/replicasets web-#",
    ] {
        let found = &advice("mutating", &[(40, what)])[0];
        assert_eq!(
            (&found["code"], &found["calls"]),
            (&"mutation_loop".into(), &40.into()),
            "{what}"
        );
    }
}

#[test]
fn ordinary_traffic_gets_no_advice() {
    let cases: [(&str, &[(i64, &str)]); 7] = [
        (
            "validating",
            &[
                (900, "allowed UPDATE /configmaps state"),
                (9, "denied CREATE /pods web-#"),
            ],
        ),
        (
            "validating",
            &[
                RENEWALS,
                PODS,
                (1, "denied DELETE coordination.k8s.io/leases leader"),
            ],
        ),
        ("validating", &[RENEWALS]),
        ("validating", &[(50, RENEWALS.1), (5, PODS.1)]),
        (
            "mutating",
            &[(900, PODS.1), (9, "patched CREATE /pods db-#")],
        ),
        (
            "mutating",
            &[
                (500, "patched CREATE /pods web-#"),
                (500, "patched UPDATE apps/deployments app#"),
            ],
        ),
        (
            "mutating",
            &[(500, "patched UPDATE coordination.k8s.io/leases leader")],
        ),
    ];
    for (webhook_type, traffic) in cases {
        assert_eq!(advice(webhook_type, traffic), json!([]), "{traffic:?}");
    }
}
