//! Following objects through admission by server-side dry runs, with nothing installed.

mod chain;
mod differences;
mod field_history;
mod pass;
pub mod html;
mod baseline;
mod plan;
mod policies;
mod result;
mod temporary_webhooks;
mod redaction;
mod session;
mod observe;
pub mod spans;
mod request;
pub mod text;
mod webhook_step;
mod stepper;
mod cel;

use anyhow::{Context, Result};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::cluster::{Cluster, MANAGER};
use crate::record::Effect;
use crate::util::text::some_of;
use pass::{Follower, Pass};
use baseline::Plain;
pub use plan::{Plan, Target};
use result::lay_out;
pub use result::{FieldHistory, NotChecked, Outcome, Step, StepType, Trace, Traced};
use redaction::Secrets;
use session::Session;
use observe::{Sender, Stop};
use request::Subject;
#[cfg(any(test, fuzzing))]
pub use cel::{mark_of, read_object, restore, told};

pub struct Options {
    pub field: Option<String>,
    pub keep_messages: bool,
}

/// Whatever it created has gone when it returns, also with an error.
#[tracing::instrument(name = "trace", skip_all)]
pub async fn run(
    cluster: &Cluster,
    plan: &Plan,
    options: &Options,
    interrupted: &CancellationToken,
) -> Result<Trace> {
    let session = Session::open(cluster, plan).await?;
    let mut tracer = Tracer {
        cluster,
        plan,
        options,
        session: &session,
        trace: Trace {
            objects: Vec::new(),
            not_checked: plan.not_checked.clone(),
        },
    };
    let traced = interrupted.run_until_cancelled(tracer.trace_all()).await;
    let closed = session.close().await;
    traced.context("interrupted").flatten().and(closed)?;
    Ok(tracer.trace)
}

struct Tracer<'a> {
    cluster: &'a Cluster,
    plan: &'a Plan,
    options: &'a Options,
    session: &'a Session<'a>,
    trace: Trace,
}

impl Tracer<'_> {
    async fn trace_all(&mut self) -> Result<()> {
        for subject in &self.plan.subjects {
            let admitted = self.trace_one(subject).await?;
            self.trace_pod_of(admitted.as_ref().unwrap_or(&subject.object))
                .await?;
        }
        match &self.plan.workload {
            Some(workload) => self.trace_pod_of(workload).await,
            None => Ok(()),
        }
    }

    async fn trace_pod_of(&mut self, workload: &Value) -> Result<()> {
        if !crate::manifests::workload_pod::is_workload(workload) {
            return Ok(());
        }
        if let Some((pod, doubt)) = Subject::pod_of(self.cluster, workload).await {
            let what = format!(
                "{} as its controller's user, so it was sent as you",
                pod.title()
            );
            (self.trace.not_checked).extend(doubt.map(|reason| NotChecked::new(what, reason)));
            self.trace_one(&pod).await?;
        }
        Ok(())
    }

    /// Returns the object as it was admitted.
    async fn trace_one(&mut self, subject: &Subject) -> Result<Option<Value>> {
        let Plan { chain, catalog, .. } = self.plan;
        let is_worth_a_rig = chain.covers(&subject.resource);
        // First, so that the apiserver takes it up during the plain dry run.
        if is_worth_a_rig {
            self.session.rig(true).await?.ok();
        }
        let plain = Plain::new(
            subject.send(self.cluster, &subject.object, MANAGER).await?,
            subject,
        );
        let title = subject.title();
        let dependency = plain.built_in_step().and(plain.refusal());
        if let Some(needed) = dependency.and_then(|refusal| self.plan.missing_dependency(refusal)) {
            let reason = format!(
                "it needs {}, which is in the same files, and a dry run does not create it; apply the {} first",
                needed.title(),
                needed.resource.kind
            );
            self.trace.not_checked.push(NotChecked::new(title, reason));
            return Ok(None);
        }
        let followed = if is_worth_a_rig {
            self.follow(subject, &plain).await?
        } else {
            Err(String::new())
        };
        let (mut steps, adds_up, mut notes) = match followed {
            Ok(Pass {
                mut steps,
                mismatch,
                mut not_checked,
                ..
            }) => {
                let adds_up = mismatch.is_none();
                let what = format!("the steps of {title} do not add up");
                not_checked.extend(mismatch.map(|reason| NotChecked::new(what, reason)));
                plain.overrule(chain, &mut steps);
                (steps, Some(adds_up), not_checked)
            }
            Err(reason) => {
                let (steps, matching) = plain.alone(subject, chain, catalog);
                let what = format!(
                    "the steps of {}, whose rules and selectors match {title}",
                    some_of(&matching, 20)
                );
                let unseen = (!matching.is_empty()).then(|| NotChecked::new(what, reason));
                (steps, None, Vec::from_iter(unseen))
            }
        };
        lay_out(&mut steps);
        let mut traced = self.describe(subject, &plain, steps, adds_up);
        let objects = [&subject.object, plain.object()]
            .into_iter()
            .chain(&subject.live);
        let left = traced.steps.iter().filter_map(|step| step.left.as_ref());
        let secrets = Secrets::of(subject.holds_credentials(), objects.chain(left));
        secrets.clean(&mut traced, self.options.keep_messages);
        for note in &mut notes {
            secrets.clean_note(&mut note.what);
            secrets.clean_note(&mut note.reason);
        }
        self.trace.objects.push(traced);
        self.trace.not_checked.extend(notes);
        Ok(plain.answer.result.ok())
    }

    /// With the label, and again without it if it may be what made the difference. The inner error
    /// says why the steps could not be seen.
    async fn follow(&self, subject: &Subject, plain: &Plain) -> Result<Result<Pass, String>> {
        let mut best = Err(String::new());
        for is_labelled in [true, false] {
            let (rig, rig_created) = match self.session.rig(is_labelled).await? {
                Ok(made) => made,
                Err(reason) => return Ok(best.or(Err(reason))),
            };
            let follower = Follower {
                sender: Sender {
                    cluster: self.cluster,
                    rig: &rig,
                    subject,
                },
                chain: &self.plan.chain,
                catalog: &self.plan.catalog,
                plain,
                rig_created,
            };
            match follower.pass().await {
                Ok(pass) if pass.mismatch.is_none() && !pass.may_have_seen_label => {
                    return Ok(Ok(pass));
                }
                Ok(pass) => best = Ok(pass),
                Err(Stop::Missed) => {
                    self.session.require_active().await?;
                    best = best.or(Err("a dry run went past our temporary configuration".into()));
                }
                Err(Stop::Blind(reason)) => return Ok(best.or(Err(reason))),
                Err(Stop::Broken(error)) => return Err(error),
            }
        }
        Ok(best)
    }

    fn describe(
        &self,
        subject: &Subject,
        plain: &Plain,
        steps: Vec<Step>,
        adds_up: Option<bool>,
    ) -> Traced {
        let namespace = subject.object["metadata"]["namespace"].as_str();
        let field = self.options.field.as_ref();
        Traced {
            kind: subject.resource.kind.clone(),
            namespace: namespace
                .filter(|_| subject.resource.namespaced)
                .map(Into::into),
            name: subject.name().into(),
            operation: subject.operation(),
            user: subject.user.clone(),
            owner: subject.owner.clone(),
            result: if plain.refuser.is_some() {
                Effect::Rejected
            } else {
                Effect::Admitted
            },
            message: plain.refusal().map(Into::into),
            took_ms: plain.answer.took_ms,
            changes: match plain.object() {
                Value::Null => Vec::new(),
                admitted => differences::by_the_apiserver(&subject.object, admitted),
            },
            adds_up,
            field: field.map(|pointer| field_history::history(pointer, &subject.object, &steps)),
            steps,
        }
    }
}
