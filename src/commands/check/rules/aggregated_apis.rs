//! Aggregated APIs that break discovery, on which webhooks such as Kyverno depend.

use crate::commands::check::evidence::{AggregatedApi, ApiListing, Evidence};
use crate::commands::check::finding::{Finding, Findings, Severity};
use crate::commands::check::fix::Fix;
use crate::record::finding_code::Fault;

pub fn check(evidence: &Evidence) -> Findings {
    let mut findings = Findings::default();
    for AggregatedApi {
        name,
        service,
        listing,
    } in &evidence.aggregated_apis
    {
        let fault = match listing {
            ApiListing::Unavailable { reason, message } => {
                format!("is unavailable ({reason}: {message})")
            }
            ApiListing::TimedOut => "does not answer".into(),
            ApiListing::Resources(0) => "is available but lists no resources".into(),
            ApiListing::Resources(_) => continue,
            // These are about us, and not about the API.
            ApiListing::Failed(error) if matches!(error.code, Some(401 | 403 | 429)) => {
                findings.skip(error.left_unchecked(format!("the resources of {name}")));
                continue;
            }
            ApiListing::Failed(error) => {
                format!("cannot list its resources ({})", error.message.trim())
            }
        };
        let mut message = format!(
            "the aggregated API {name}, served by {service}, {fault}; clients that need complete \
             discovery fail, and a webhook may turn that into a denial"
        );
        if evidence.has_selector {
            message += " (whether this one does is not known)";
        }
        let code = Fault::ApiDiscoveryBroken.into();
        let fix = Fix::MendOrDeleteApiService {
            name: name.clone(),
            service: service.clone(),
        };
        findings.push(Finding::about(None, Severity::Warning, code, message, fix));
    }
    findings
}
