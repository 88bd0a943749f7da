//! Trying whether our objects can be created. A webhook or a policy may block them, but usually
//! exempts some namespace. Whether to go there is for the user to say.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use serde_json::Value;
use tokio::time::timeout;

use super::objects;
use super::plan::AttachPlan;
use crate::cluster::kinds::{self, Kind};
use crate::cluster::{ApiError, Cluster, HasMetadata, Labels};
use crate::explain::{AdmissionPlugin, Refusal};
use crate::util::json::{Fields, typed};
use crate::webhooks::dry_run::{DryRun, DryRunOptions};
use crate::webhooks::{Registration, RequestAttributes};

/// The most namespaces that are tried after the first.
const MAX_OTHER_NAMESPACES: usize = 4;
/// How long a dry run may take before it counts as hanging.
const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(3);

/// What a dry run showed to be in the way of creating one of our objects.
#[derive(Debug, thiserror::Error)]
enum CreationProblem {
    /// Under Ignore the request succeeds in the end, and that hang may be the very thing to debug.
    #[error("a webhook holds up the creation of a {kind} in {namespace}")]
    Hangs {
        kind: &'static str,
        namespace: String,
    },
    #[error("a {kind} of ours cannot be created in {namespace}: {error}")]
    Refused {
        kind: &'static str,
        namespace: String,
        error: ApiError,
    },
}

impl CreationProblem {
    fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused { .. })
    }

    fn namespace(&self) -> &str {
        let (Self::Hangs { namespace, .. } | Self::Refused { namespace, .. }) = self;
        namespace
    }

    /// The name of the webhook that the apiserver blames.
    fn webhook(&self) -> Option<&str> {
        match self {
            Self::Refused { error, .. } => error.refusal().webhook(),
            Self::Hangs { .. } => None,
        }
    }
}

/// Returns `plan` if its objects can be created. If not, it names a namespace in which they can.
/// `plan_in` makes the same plan for another namespace.
pub async fn try_out(
    cluster: &Cluster,
    mut plan: AttachPlan,
    plan_in: impl Fn(&str) -> Result<AttachPlan>,
) -> Result<AttachPlan> {
    let Some(problem) = worst_problem(cluster, &plan).await else {
        return Ok(plan);
    };
    let is_of_janitor = ![plan.namespace.as_str(), ""].contains(&problem.namespace());
    let mut advice = String::from(if is_of_janitor {
        "Give --janitor-namespace with one in which only administrators may create pods"
    } else {
        "If a policy wants labels, give them with --label. Or choose a namespace that is exempt \
         with --namespace"
    });
    if !is_of_janitor {
        for namespace in exempt_namespaces(&plan, problem.webhook()) {
            if worst_problem(cluster, &plan_in(namespace)?).await.is_none() {
                advice =
                    format!("The namespace {namespace} is exempt: give --namespace {namespace}");
                break;
            }
        }
    }
    if problem.is_refusal() {
        bail!(
            "{problem}. Nothing was changed. {advice}, or run the proxy on this machine with \
             --local HOST:PORT"
        );
    }
    plan.warnings.push(format!(
        "{problem}, so the start waits for that webhook's timeout, of up to 30 s. {advice}"
    ));
    Ok(plan)
}

/// The namespaces in which neither the blamed webhook nor a chosen one is asked about our objects.
fn exempt_namespaces<'a>(plan: &'a AttachPlan, blamed: Option<&str>) -> Vec<&'a str> {
    if plan.options.pods.placement.namespace.is_some() || plan.redirect.method.uses_their_service()
    {
        return Vec::new();
    }
    let state = &plan.state;
    let is_suspect =
        |webhook: &&Registration| state.is_chosen(webhook) || blamed == Some(&webhook.name);
    let suspects: Vec<_> = state.all.iter().filter(is_suspect).collect();
    let mut objects = objects::all(plan, "");
    objects.retain(|(_, object)| !object.namespace().is_empty());
    let is_exempt = |namespace_labels: &Labels| {
        objects.iter().all(|(kind, object)| {
            let labels = typed(object.at("/metadata/labels"));
            let request = RequestAttributes::new("CREATE", *kind, Some(namespace_labels), &labels);
            !suspects
                .iter()
                .any(|webhook| webhook.is_called_for(&request))
        })
    };
    let all = state.catalog.namespaces.iter().flatten();
    let usable = all.filter(|found| !found.is_terminating() && is_exempt(found.labels()));
    let mut names: Vec<&str> = usable
        .map(HasMetadata::name)
        .filter(|name| *name != plan.namespace)
        .collect();
    // kube-system comes first, since it is the one that is most often exempt.
    names.sort_by_key(|name| *name != "kube-system");
    names.truncate(MAX_OTHER_NAMESPACES);
    names
}

/// Sends dry runs of the plan's objects. A refusal is worse than a hang.
async fn worst_problem(cluster: &Cluster, plan: &AttachPlan) -> Option<CreationProblem> {
    let mut dry_runs = Vec::new();
    for (kind, mut object) in objects::all(plan, "") {
        // Bindings and service accounts refer to what a dry run has not created.
        if kind == kinds::PODS {
            object["spec"]["serviceAccountName"].take();
        } else if objects::is_binding(kind) {
            continue;
        }
        dry_runs.push(try_to_create(cluster, kind, object));
    }
    let problems = join_all(dry_runs).await.into_iter().flatten();
    problems.max_by_key(|problem| (problem.is_refusal(), problem.namespace() == plan.namespace))
}

async fn try_to_create(cluster: &Cluster, kind: Kind, object: Value) -> Option<CreationProblem> {
    let namespace = object.namespace().to_owned();
    let dry_run = DryRun::create(kind, object);
    let options = DryRunOptions {
        drops_unknown_fields: true,
        may_retry: true,
        ..DryRunOptions::default()
    };
    let Ok(result) = timeout(DRY_RUN_TIMEOUT, dry_run.submit(cluster, options)).await else {
        return Some(CreationProblem::Hangs {
            kind: kind.kind,
            namespace,
        });
    };
    let error = result.object.err()?;
    // The pod itself will not use the namespace's default account.
    if error.refusal() == Refusal::Forbidden(AdmissionPlugin::ServiceAccount) {
        return None;
    }
    // Missing permissions are listed together, later.
    if error.code == Some(403)
        && cluster
            .may("create", kind, dry_run.object.namespace(), "")
            .await
            == Some(false)
    {
        return None;
    }
    Some(CreationProblem::Refused {
        kind: kind.kind,
        namespace,
        error,
    })
}
