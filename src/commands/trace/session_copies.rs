//! Showing a webhook once while a `bypass` or an `attach` has its calls go to a copy.

use super::result::{StepOutcome, TraceStep};
use crate::session::undo_record::CONDITION_PREFIX;
use crate::webhooks::original_name;

/// What follows the original's name in that of a configuration which holds only copies.
const COPY_CONFIGURATION: &str = "--webhook-tap-";

/// Names each copy's step for its original, and keeps of the two the one that says more.
pub fn merge_into_originals(steps: &mut Vec<TraceStep>) {
    // The session's own condition skips one of the two, for no reason that concerns the user.
    let is_stood_in_for = |step: &TraceStep| {
        step.outcome == StepOutcome::Skipped
            && step
                .reason
                .as_ref()
                .is_some_and(|reason| reason.contains(CONDITION_PREFIX))
    };
    for mut step in std::mem::take(steps) {
        step.webhook = step.webhook.map(|name| original_name(&name).into());
        if let Some(name) = &mut step.configuration {
            name.truncate(name.find(COPY_CONFIGURATION).unwrap_or(name.len()));
        }
        let is_twin = |other: &TraceStep| {
            step.webhook.is_some()
                && (&other.webhook, &other.configuration) == (&step.webhook, &step.configuration)
                && (other.step_type, other.reinvoked) == (step.step_type, step.reinvoked)
        };
        match steps.iter().position(is_twin) {
            Some(twin) if is_stood_in_for(&steps[twin]) || step.outcome != StepOutcome::Skipped => {
                steps.remove(twin);
                steps.push(step);
            }
            Some(_) => {}
            None => steps.push(step),
        }
    }
}
