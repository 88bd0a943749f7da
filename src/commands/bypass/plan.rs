//! From the configurations to the changes that bypass some of their webhooks. It does no I/O.
//!
//! Helm writes `failurePolicy` back, or conflicts on it. So the webhook is skipped by a condition
//! of ours, and a copy of it at Ignore takes its calls, which keeps its denials in force.

use anyhow::{Result, bail};

use crate::cluster::Object;
use crate::record::FailurePolicy;
use crate::session::copies;
use crate::session::owners::{Rewrites, owners_of};
use crate::session::undo_record;
use crate::session::undo_record::{Change, Entry, FailOpen, Undo};
use crate::webhooks::{Configuration, Registration, Selector, WebhookId};

pub struct Request<'a> {
    pub selectors: &'a [Selector],
    /// With none, it is for everyone.
    pub users: Vec<String>,
    pub has_match_conditions: bool,
    pub session: String,
    pub by: String,
}

pub struct Plan {
    pub undo: Undo,
    pub users: Vec<String>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Plan {
    pub fn new(configurations: &[Configuration], request: Request<'_>) -> Result<Self> {
        let chosen = choose(configurations, request.selectors)?;
        if !request.users.is_empty() && !request.has_match_conditions {
            bail!(
                "a bypass for some users only needs Kubernetes 1.28 or later; leave out --only-me and --only-user"
            );
        }
        let mut plan = Self {
            undo: Undo::new(
                undo_record::Kind::Bypass,
                request.session,
                request.by,
                Vec::new(),
                Vec::new(),
            ),
            users: request.users,
            notes: Vec::new(),
            warnings: Vec::new(),
        };
        for configuration in configurations {
            let named = configuration
                .webhooks
                .iter()
                .filter(|webhook| chosen.contains(&(*webhook).into()));
            let (closed, open): (Vec<_>, Vec<_>) =
                named.partition(|webhook| webhook.policy == FailurePolicy::Fail);
            plan.notes.extend(
                open.iter()
                    .map(|webhook| format!("{webhook} is at Ignore already, and stays so")),
            );
            let Some(first) = closed.first() else {
                continue;
            };
            for owner in owners_of(configuration)
                .iter()
                .filter(|owner| owner.rewrites != Rewrites::CaBundle)
            {
                plan.warnings.push(format!(
                    "{} manages {first}, and may undo the bypass before the command ends",
                    owner.name
                ));
            }
            let ids = closed.iter().map(|webhook| WebhookId::from(*webhook));
            plan.undo.webhooks.extend(ids.clone());
            if request.has_match_conditions {
                copies::plan(&mut plan.undo, configuration, &plan.users)?;
            } else {
                let fail_open = |webhook| {
                    Change::FailurePolicy(FailOpen {
                        webhook,
                        uid: configuration.uid().into(),
                    })
                };
                plan.undo.changes.extend(ids.map(fail_open));
            }
        }
        Ok(plan)
    }
}

fn choose(configurations: &[Configuration], selectors: &[Selector]) -> Result<Vec<WebhookId>> {
    let (all, mut chosen) = (Registration::all_in(configurations), Vec::new());
    for selector in selectors {
        if selector.crd().is_some() {
            bail!("{selector} is a conversion webhook, which has no failurePolicy to change");
        }
        chosen.extend(
            selector
                .choose_in_one_place(&all)?
                .iter()
                .map(WebhookId::from),
        );
    }
    let active: Vec<Entry> = configurations
        .iter()
        .filter_map(Entry::read)
        .collect::<Result<_>>()?;
    undo_record::refuse_overlap(&active, undo_record::Kind::Bypass, &chosen, None)?;
    Ok(chosen)
}
