//! A route from the apiserver to a webhook's pods that a GET through `services/proxy` found broken.

use super::route::RouteFacts;
use crate::commands::check::evidence::{Evidence, ServiceProxyResult, target_name};
use crate::commands::check::finding::{EvidenceKind, Findings, Severity};
use crate::commands::check::fix::{Fix, FollowUpCommand, FollowUpQuestion};
use crate::output::NotChecked;
use crate::record::finding_code::Fault;
use crate::webhooks::{CallCounts, Registration};

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    let error = match evidence.service_proxy(webhook) {
        None | Some(ServiceProxyResult::Reached) => return Findings::default(),
        Some(ServiceProxyResult::Unknown(why)) => {
            let what = format!("the apiserver's route to {}", target_name(webhook));
            return NotChecked::new(what, why).into();
        }
        Some(ServiceProxyResult::Failed(error)) => error.as_deref(),
    };
    let was_answered =
        |activity: CallCounts| activity.calls > activity.failed + activity.cancelled();
    if evidence.recent_calls(webhook).is_some_and(was_answered) {
        return Findings::default();
    }
    let seen = match error {
        Some(error) => format!("a GET through its service proxy failed: {error}"),
        None => "a GET through its service proxy got no answer in 3 s".into(),
    };
    let mut finding = RouteFacts::of(evidence, webhook).fault(error, &seen);
    // NO_PROXY may name the Service, and not its pods' addresses.
    let may_differ_for_calls = finding.is(Fault::ApiserverProxy);
    if may_differ_for_calls || evidence.total_calls(webhook).is_some_and(was_answered) {
        finding.severity = Severity::Warning;
        finding.fix = Fix::investigate(
            FollowUpQuestion::WhetherCallsGetThrough,
            FollowUpCommand::Probe,
            webhook,
        );
    }
    finding.based_on(EvidenceKind::ServiceProxy).into()
}
