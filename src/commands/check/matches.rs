//! Which webhooks the objects of `-f` meet.

use serde_json::Value;

use super::report::{Match, Report};
use super::survey::Survey;
use crate::k8s::dry_run::DryRun;
use crate::k8s::{Cluster, Registration};
use crate::record::WebhookType;

/// Which webhooks each object meets, in the apiserver's order, and what keeps it from the others.
pub async fn matches(
    cluster: &Cluster,
    survey: &Survey,
    objects: &[Value],
    report: &mut Report,
) -> anyhow::Result<()> {
    let mut ordered: Vec<&Registration> = survey
        .all
        .iter()
        .filter(|webhook| webhook.webhook_type != WebhookType::Conversion)
        .collect();
    ordered.sort_by_key(|webhook| (webhook.webhook_type, &webhook.configuration));
    for object in objects {
        let request = DryRun::given(cluster, &survey.catalog, object.clone())
            .await
            .map_err(|why| anyhow::anyhow!("-f: {why}"))?;
        for webhook in &ordered {
            let exclusion = request.exclusion(&survey.catalog, webhook);
            let caveat = (!webhook.match_conditions.is_empty())
                .then(|| "if its matchConditions hold, which are not evaluated".to_owned());
            let is_once = webhook.webhook_type == WebhookType::Mutating && !webhook.is_reinvoked;
            report.matches.push(Match {
                object: request.title(),
                webhook: webhook.name.clone(),
                configuration: webhook.configuration.clone(),
                webhook_type: webhook.webhook_type,
                matches: exclusion.is_none(),
                reason: exclusion.or(caveat).or(is_once
                    .then(|| "not reinvoked, so it never sees what later webhooks add".into())),
            });
        }
    }
    Ok(())
}
