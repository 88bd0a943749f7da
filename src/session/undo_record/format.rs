//! The stored form of an [`UndoPlan`]: JSON with a version number. No other file knows of versions.
//!
//! | Version | What it can hold |
//! |---|---|
//! | 1 | The changes `client_config`, `selector` and `failure_policy`, and no `copies` |
//! | 2 | Also `service_port`, `webhook_port`, `webhook_path` and `match_condition`, `copies`, and traces |
//! | 3 | Also `copy` |

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::UndoPlan;

/// The version that is written.
const NEWEST_VERSION: u32 = 3;

/// A plan with its version number beside its own fields.
#[derive(Serialize, Deserialize)]
struct Versioned<Plan> {
    version: u32,
    #[serde(flatten)]
    plan: Plan,
}

/// Writes the plan in the newest version.
pub fn encode(plan: &UndoPlan) -> String {
    let version = NEWEST_VERSION;
    json!(Versioned { version, plan }).to_string()
}

/// Reads a plan of any version that a release wrote. `None` if it is damaged or newer.
pub fn decode(text: &str) -> Option<UndoPlan> {
    let stored: Versioned<UndoPlan> = serde_json::from_str(text).ok()?;
    match stored.version {
        // Each version only added to the one before, so a plan of version 1 is converted by giving
        // it an empty list of copies, which is the field's default, and one of version 2 as it is.
        1..=NEWEST_VERSION => Some(stored.plan),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::session::undo_record::{PLAN_ANNOTATION, SessionKind};
    use crate::util::json::Fields;

    /// The stored plans of the records in a sample.
    fn plans_in(sample: &str) -> Vec<String> {
        let list: Value = serde_json::from_str(sample).unwrap();
        let annotations = list
            .list("/items")
            .iter()
            .map(|item| item.at("/metadata/annotations"));
        annotations
            .filter_map(|annotations| annotations[PLAN_ANNOTATION].as_str().map(String::from))
            .collect()
    }

    #[test]
    fn a_plan_of_any_released_version_becomes_version_3_and_loses_nothing() {
        for (sample, version) in [
            (
                include_str!("../../../tests/samples/formats/undo-v1.json"),
                1,
            ),
            (
                include_str!("../../../tests/samples/formats/undo-v2.json"),
                2,
            ),
            (
                include_str!("../../../tests/samples/formats/undo-v3.json"),
                3,
            ),
        ] {
            let plans = plans_in(sample);
            assert_eq!(plans.len(), 2);
            for stored in plans {
                let mut expected: Value = serde_json::from_str(&stored).unwrap();
                assert_eq!(expected["version"], version);
                expected["version"] = 3.into();
                let written = encode(&decode(&stored).unwrap());
                assert_eq!(serde_json::from_str::<Value>(&written).unwrap(), expected);
            }
        }
    }

    #[test]
    fn a_damaged_plan_or_an_unknown_version_is_not_guessed_at() {
        let written = encode(&UndoPlan::new(SessionKind::Attach, "1", "admin"));
        assert!(decode(&written).is_some());
        for other in [r#""version":0,"#, r#""version":4,"#, ""] {
            assert!(
                decode(&written.replace(r#""version":3,"#, other)).is_none(),
                "{other}"
            );
        }
        assert!(decode(&written[1..]).is_none());
    }
}
