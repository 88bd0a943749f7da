//! The answer with which the text and the page begin.

use super::result::{ObjectTrace, TraceResult, TraceStep, WebhookSession};
use crate::output::Tone;
use crate::record::Effect;
use crate::session::undo_record::SessionKind;
use crate::util::text::{counted, some_of};
use crate::util::units::show_millis;

/// A verdict in one sentence: a word or two that are shown in colour, and the rest.
pub struct Answer {
    pub tone: Tone,
    pub verdict: String,
    pub detail: String,
}

impl ObjectTrace {
    fn failed_open(&self) -> Vec<&str> {
        self.names_of(|step| step.effect == Some(Effect::FailedOpen))
    }

    /// The end of a sentence that names those who changed it, if any did.
    fn changed_by(&self) -> Option<String> {
        let names = self.names_of(TraceStep::is_mutation);
        (!names.is_empty()).then(|| format!("changed by {}", some_of(&names, 5)))
    }

    pub fn answer(&self) -> Answer {
        let failed_open = self.failed_open();
        let rejecting: Vec<_> = self
            .steps
            .iter()
            .filter(|step| step.rejects())
            .map(TraceStep::name)
            .collect();
        let (tone, verdict, detail) = match &self.message {
            Some(message) if rejecting.len() < 2 => (Tone::Bad, "rejected", format!(": {message}")),
            Some(_) => {
                let detail = format!(
                    " by {}: {}",
                    counted(rejecting.len(), "step"),
                    some_of(&rejecting, 5)
                );
                (Tone::Bad, "rejected", detail)
            }
            None if !failed_open.is_empty() => (
                Tone::Warning,
                "admitted unchecked",
                format!(": {} failed open", some_of(&failed_open, 5)),
            ),
            None => {
                let changed = self.changed_by().map(|words| format!(", {words}"));
                let detail = format!(
                    " in {}{}",
                    show_millis(self.took_ms),
                    changed.unwrap_or_default()
                );
                (Tone::Good, "admitted", detail)
            }
        };
        Answer {
            tone,
            verdict: verdict.into(),
            detail,
        }
    }
}

impl TraceResult {
    pub fn answer(&self) -> Answer {
        let objects: Vec<_> = self
            .objects
            .iter()
            .filter(|object| !object.assumed)
            .collect();
        let titles = |tone| -> Vec<String> {
            let of_tone = objects.iter().filter(|object| object.answer().tone == tone);
            of_tone.map(|object| object.title()).collect()
        };
        let (rejected, unchecked) = (titles(Tone::Bad), titles(Tone::Warning));
        let of_all = |titles: &[String]| {
            format!(
                " of {}: {}",
                counted(objects.len(), "object"),
                some_of(titles, 4)
            )
        };
        let (tone, verdict, detail) = match &objects[..] {
            _ if rejected.is_empty() && !self.missing_namespaces.is_empty() => {
                let names = some_of(&self.missing_namespaces, 4);
                let detail = format!(
                    ": what is in the namespace {names}, which does not exist yet. Apply the Namespace first."
                );
                (Tone::Bad, "not traced".into(), detail)
            }
            [] => (Tone::Warning, "nothing was traced".into(), String::new()),
            [only] => return only.answer(),
            _ if !rejected.is_empty() => (
                Tone::Bad,
                format!("{} rejected", rejected.len()),
                of_all(&rejected),
            ),
            _ if !unchecked.is_empty() => (
                Tone::Warning,
                format!("{} admitted unchecked", unchecked.len()),
                of_all(&unchecked),
            ),
            _ => {
                let changed = |object: &&ObjectTrace| {
                    Some(format!("; {} is {}", object.title(), object.changed_by()?))
                };
                let changed: Vec<_> = objects.iter().filter_map(changed).collect();
                let rest = match &changed[..] {
                    [] | [_] => changed.concat(),
                    several => format!("; {} are changed", several.len()),
                };
                (
                    Tone::Good,
                    "admitted".into(),
                    format!(": all {} objects{rest}", objects.len()),
                )
            }
        };
        Answer {
            tone,
            verdict,
            detail,
        }
    }
}

impl WebhookSession {
    pub fn sentence(&self) -> String {
        let Self { webhook, by, .. } = self;
        match self.kind {
            SessionKind::Bypass => format!(
                "A bypass of {webhook} by {by} is in force, so its failures reject nothing."
            ),
            _ => {
                format!("An attach to {webhook} by {by} is in force, so its calls pass the proxy.")
            }
        }
    }
}
