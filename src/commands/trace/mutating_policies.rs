//! Giving each MutatingAdmissionPolicy a step of its own.
//!
//! The policies act before any webhook, in no fixed order, and cannot be left out of a request. So
//! the apiserver shows their changes only together with its defaults. Each policy's mutations are
//! evaluated here, and it gets those of the real changes that are what it writes.

use serde_json::{Map, Value};

use super::chain::BoundPolicy;
use super::plan::TracePlan;
use super::request::TracedRequest;
use super::result::{StepType, TraceStep, UnseparatedAuthors};
use crate::admission::{CelError, CelVariables};
use crate::cluster::{Cluster, HasMetadata};
use crate::output::NotChecked;
use crate::util::json::Fields;
use crate::util::json_diff::{ValueChange, item_by_item};
use crate::util::json_pointer::JsonPointer;
use crate::webhooks::Requester;

/// A value that a policy writes, or null for one that it removes, with the keys that lead to it.
/// A list's index is `*`, since other policies and plugins add items too.
type Written = (Vec<String>, Value);

/// What a policy's expressions give for one object.
enum Evaluation {
    /// The `matchCondition` of this name is false.
    Skipped(String),
    Writes(Vec<Written>),
}

/// Splits the policies' steps off the steps that hold the apiserver's own changes. Returns a note
/// for each policy whose changes had to stay there.
pub async fn separate(
    cluster: &Cluster,
    plan: &TracePlan,
    request: &TracedRequest,
    steps: &mut Vec<TraceStep>,
) -> Vec<NotChecked> {
    let mut notes = Vec::new();
    let mut before = request.object().clone();
    for (position, step) in std::mem::take(steps).into_iter().enumerate() {
        let after = step.object_after.clone().unwrap_or(before.clone());
        if step.webhook.is_none() && !step.rejects() && (position == 0 || step.reinvoked) {
            let split = StepSplit {
                cluster,
                plan,
                request,
                states: [&before, &after],
            };
            steps.extend(split.steps_of(step, &mut notes).await);
        } else {
            steps.push(step);
        }
        before = after;
    }
    notes
}

/// The splitting of one step.
struct StepSplit<'a> {
    cluster: &'a Cluster,
    plan: &'a TracePlan,
    request: &'a TracedRequest,
    /// The object before the step and after it. A policy met one in between, so both are tried.
    states: [&'a Value; 2],
}

impl StepSplit<'_> {
    async fn steps_of(&self, mut joint: TraceStep, notes: &mut Vec<NotChecked>) -> Vec<TraceStep> {
        let chain = &self.plan.chain;
        let mut left = item_by_item(&joint.changes);
        let mut of_policies = Vec::new();
        for bound in &chain.mutating_policies {
            if joint.reinvoked && bound.policy.at("/spec/reinvocationPolicy") != "IfNeeded" {
                continue;
            }
            let step = match self.step_of(bound, &mut left).await {
                Ok(step) => step,
                Err(error) => {
                    let what = format!("the changes of the policy {} by themselves", bound.name());
                    notes.push(NotChecked::new(
                        what,
                        format!("it cannot be evaluated here: {error}"),
                    ));
                    joint = joint.together_with(UnseparatedAuthors::Policies);
                    continue;
                }
            };
            if !joint.reinvoked || !step.changes.is_empty() {
                of_policies.push(TraceStep {
                    step_type: StepType::MutatingPolicy,
                    reinvoked: joint.reinvoked,
                    ..step
                });
            }
        }
        if chain.has_static_mutators && joint.together_with.is_none() {
            joint = joint.together_with(UnseparatedAuthors::Static);
        }
        if of_policies.iter().any(|step| !step.changes.is_empty()) {
            // Each step's object is the last one, without the changes of the steps after it.
            let mut object = self.states[1].clone();
            for step in of_policies
                .iter_mut()
                .rev()
                .filter(|step| !step.changes.is_empty())
            {
                step.object_after = Some(object.clone());
                for change in step.changes.iter().rev() {
                    change.path.write(&mut object, &change.before);
                }
            }
            joint = joint.unpatched().patched(left, &object);
        }
        [joint].into_iter().chain(of_policies).collect()
    }

    /// A policy's step, with the changes that are its own taken out of `left`.
    async fn step_of(
        &self,
        bound: &BoundPolicy,
        left: &mut Vec<ValueChange>,
    ) -> Result<TraceStep, CelError> {
        let [before, after] = self.states;
        let excluded = |object| bound.excluded(self.request, object, &self.plan.catalog);
        if let (Some(step), Some(_)) = (excluded(before), excluded(after)) {
            return Ok(step);
        }
        let params = self.params(bound).await?;
        let written = match self
            .states
            .map(|object| self.evaluate(bound, object, &params))
        {
            [Ok(Evaluation::Writes(one)), Ok(Evaluation::Writes(other))] => [one, other].concat(),
            [Ok(Evaluation::Writes(written)), _] => written,
            [_, Ok(Evaluation::Writes(written))] => written,
            [Err(error), _] | [_, Err(error)] => return Err(error),
            [Ok(Evaluation::Skipped(name)), _] => {
                return Ok(bound
                    .step()
                    .skipped(format!("its matchCondition {name} is false")));
            }
        };
        let is_its_own = |change: &mut ValueChange| {
            let keys = pattern_of(&change.path);
            written
                .iter()
                .any(|(at, value)| *at == keys && holds(&change.after, value))
        };
        Ok(bound
            .step()
            .patched(left.extract_if(.., is_its_own).collect(), after))
    }

    /// The parameter that the binding names, or null if the policy takes none.
    async fn params(&self, bound: &BoundPolicy) -> Result<Value, CelError> {
        let (kind, reference) = (
            bound.policy.at("/spec/paramKind"),
            bound.binding.at("/spec/paramRef"),
        );
        if kind.is_null() || reference.is_null() {
            return Ok(Value::Null);
        }
        let mut resources = self.plan.catalog.resources();
        let resource = resources.find(|resource| {
            kind["apiVersion"] == resource.api_version() && kind["kind"] == resource.kind
        });
        let (Some(resource), Some(name)) = (resource, reference["name"].as_str()) else {
            return Err(CelError::Unsupported);
        };
        let namespace = reference["namespace"]
            .as_str()
            .unwrap_or(self.request.object().namespace());
        let read = self.cluster.read(&resource.path(namespace, name)).await;
        read.map_err(|_| CelError::Unsupported)
    }

    fn evaluate(
        &self,
        bound: &BoundPolicy,
        object: &Value,
        params: &Value,
    ) -> Result<Evaluation, CelError> {
        let dry_run = &self.request.dry_run;
        let requester = Requester {
            user: self.request.user.as_deref(),
            is_dry_run: true,
        };
        let mut variables = dry_run.write(object).cel_variables(requester);
        variables.set("params", params);
        let mut namespaces = self.plan.catalog.namespaces.iter().flatten();
        if let Some(namespace) = namespaces.find(|namespace| namespace.name() == object.namespace())
        {
            variables.set("namespaceObject", &serde_json::json!(namespace));
        }
        for condition in bound.policy.list("/spec/matchConditions") {
            if variables.evaluate(condition.text("/expression")) == Ok(false.into()) {
                return Ok(Evaluation::Skipped(condition.text("/name").into()));
            }
        }
        written_by(&bound.policy["spec"], variables).map(Evaluation::Writes)
    }
}

/// All that the mutations of a policy's spec write.
fn written_by(spec: &Value, mut variables: CelVariables) -> Result<Vec<Written>, CelError> {
    let mut own = Map::new();
    for variable in spec.list("/variables") {
        // The apiserver evaluates a variable only where it is used, so one may fail unnoticed.
        if let Ok(value) = variables.evaluate(variable.text("/expression")) {
            own.insert(variable.text("/name").into(), value);
            variables.set("variables", &own.clone().into());
        }
    }
    let mut written = Vec::new();
    for mutation in spec.list("/mutations") {
        if let Some(expression) = mutation.at("/applyConfiguration/expression").as_str() {
            add_parts(Vec::new(), &variables.evaluate(expression)?, &mut written);
            continue;
        }
        for operation in variables
            .evaluate(mutation.text("/jsonPatch/expression"))?
            .list("")
        {
            let path = operation
                .text("/path")
                .parse()
                .map_err(|_| CelError::Unsupported)?;
            match operation.text("/op") {
                "add" | "replace" | "remove" => {
                    add_parts(pattern_of(&path), &operation["value"], &mut written)
                }
                "test" => {}
                _ => return Err(CelError::Unsupported),
            }
        }
    }
    Ok(written)
}

fn pattern_of(path: &JsonPointer) -> Vec<String> {
    let is_index = |key: &str| key == "-" || key.parse::<usize>().is_ok();
    let keys = path.keys().into_iter();
    keys.map(|key| if is_index(&key) { "*".into() } else { key })
        .collect()
}

/// Adds a value and each value within it. An empty map or list says nothing of who made it.
fn add_parts(keys: Vec<String>, value: &Value, written: &mut Vec<Written>) {
    let parts: Vec<_> = match value {
        Value::Object(members) => members.iter().map(|(key, part)| (&**key, part)).collect(),
        Value::Array(items) => items.iter().map(|item| ("*", item)).collect(),
        _ => return written.push((keys, value.clone())),
    };
    for (key, part) in &parts {
        add_parts([&keys[..], &[key.to_string()]].concat(), part, written);
    }
    if !parts.is_empty() {
        written.push((keys, value.clone()));
    }
}

/// Whether the real value is the written one, but for the defaults that were filled in.
fn holds(real: &Value, written: &Value) -> bool {
    match written {
        Value::Object(members) => members
            .iter()
            .all(|(key, member)| holds(&real[key], member)),
        Value::Array(items) => items
            .iter()
            .all(|item| real.list("").iter().any(|other| holds(other, item))),
        _ => real == written,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_item_is_a_policys_only_if_it_has_all_that_the_policy_writes() {
        let patch = "[JSONPatch{op: 'add', path: '/spec/tolerations/-', \
                     value: {'key': variables.key, 'operator': 'Exists'}}]";
        let spec = json!({
            "variables": [{"name": "key", "expression": "'gpu'"}],
            "mutations": [{"jsonPatch": {"expression": patch}}],
        });
        let written = written_by(&spec, CelVariables::new([])).unwrap();
        let (keys, item) = written.last().unwrap();
        assert_eq!(*keys, pattern_of(&"/spec/tolerations/2".parse().unwrap()));
        assert!(holds(
            &json!({"key": "gpu", "operator": "Exists", "effect": ""}),
            item
        ));
        assert!(!holds(
            &json!({"key": "not-ready", "operator": "Exists"}),
            item
        ));
    }
}
