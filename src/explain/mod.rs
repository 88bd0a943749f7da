//! The one place that knows the apiserver's sentences. No I/O happens here.
//!
//! `Refusal` reads an answer that we got ourselves. `diagnose` searches a pasted text for errors,
//! and says what may have caused each.

mod boundary;
mod built_in;
mod call;
mod call_error;
mod certificate;
mod chunks;
mod configuration;
mod conversion;
mod denial;
mod explanation;
mod markup;
mod meaning;
mod notes;
mod pasted_text;
mod refusal;
mod response;
mod scan;
mod transport;

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::record::finding_code::{Code, Fault};
use crate::util::text::shell_word;
pub use call_error::{CallError, CallErrorKind};
pub use notes::notes;
pub use refusal::{
    AdmissionPlugin, PolicyMessage, Refusal, complains_of_field, complains_of_parent,
    failed_open_in_log, says_not_found,
};

/// One fault of one webhook, however often the text repeats it.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Diagnosis {
    /// `None` if the text does not name it.
    pub webhook: Option<String>,
    pub count: usize,
    /// Most likely first. Empty if the text ends before the reason, or gives one that is not known.
    pub causes: Vec<Code>,
    /// Whether the words alone decide the first cause. The others then lie behind it, or are wider
    /// names for it.
    pub conclusive: bool,
    /// The command that tells the causes apart.
    pub next: String,
    /// What the error establishes, whatever its cause.
    pub established: String,
    /// What to do or look at, if the wording suggests something.
    pub fix: Option<String>,
    /// The first occurrence, as pasted. It may hold any character.
    pub excerpt: String,
}

impl Diagnosis {
    /// Calls of which an audit log says only that they failed open.
    pub fn of_failed_open(webhook: &str, count: usize) -> Self {
        Self {
            webhook: Some(webhook.into()),
            count,
            causes: vec![Fault::FailingOpen.into()],
            conclusive: true,
            next: format!("webhook-tap check {} --probe", shell_word(webhook)),
            established: "The call failed, and the request went on without this webhook.".into(),
            fix: Some(
                "An audit log has no cause. Give the apiserver's own log of that time too.".into(),
            ),
            excerpt: format!("failed-open: {webhook}"),
        }
    }

    /// The likeliest of its causes that a call's record can have.
    pub fn cause_of_call(&self) -> Option<crate::record::Cause> {
        self.causes.iter().find_map(|code| match code {
            Code::Cause(cause) => Some(*cause),
            Code::Fault(_) => None,
        })
    }

    /// Each cause with its meaning in one sentence.
    pub fn meanings(&self) -> impl Iterator<Item = (Code, &'static str)> {
        self.causes.iter().map(|code| (*code, meaning::of(*code)))
    }
}

/// The number of different errors at which the search ends.
pub const MOST_DIAGNOSES: usize = 10_000;

/// The webhook errors in `text`, in the order in which they first appear.
pub fn diagnose(text: &str) -> Vec<Diagnosis> {
    let mut all = Diagnoses::default();
    for chunk in chunks::of(text) {
        let paste = pasted_text::PastedText::new(chunk);
        for found in scan::errors(&paste) {
            all.add(&found, &paste);
            if all.diagnoses.len() == MOST_DIAGNOSES {
                return all.diagnoses;
            }
        }
    }
    all.diagnoses
}

/// What two errors must share to count as one: the webhook, the causes, and what is established.
type DiagnosisKey = (Option<String>, Vec<Code>, Cow<'static, str>);

/// The diagnoses so far, with repeats counted.
#[derive(Default)]
struct Diagnoses {
    diagnoses: Vec<Diagnosis>,
    seen: BTreeMap<DiagnosisKey, usize>,
    /// The diagnosis of the last error, if that said that it failed open.
    last_failed_open: Option<usize>,
}

impl Diagnoses {
    fn add(&mut self, found: &scan::ErrorMatch, paste: &pasted_text::PastedText) {
        let Self {
            diagnoses,
            seen,
            last_failed_open,
        } = self;
        let key = (
            found.webhook.clone(),
            found.explanation.causes.clone(),
            found.explanation.established.clone(),
        );
        let index = *seen.entry(key).or_insert_with(|| {
            let guess = if found.name_is_guessed {
                conversion::PLURAL_IS_GUESSED
            } else {
                ""
            };
            diagnoses.push(Diagnosis {
                webhook: found.webhook.clone(),
                count: 0,
                causes: found.explanation.causes.clone(),
                conclusive: found.explanation.conclusive,
                fix: found.explanation.fix.as_deref().map(String::from),
                next: found.explanation.next.command(found.webhook.as_deref()),
                established: format!("{}{guess}", found.explanation.established),
                excerpt: paste.excerpt(found.span.clone()),
            });
            diagnoses.len() - 1
        });
        let diagnosis = &mut diagnoses[index];
        // The apiserver logs a call that fails open twice: as a warning that says so, then as an
        // error.
        let is_echo = !found.failed_open && *last_failed_open == Some(index);
        *last_failed_open = found.failed_open.then_some(index);
        diagnosis.count += usize::from(!is_echo);
        if found.failed_open && !diagnosis.causes.contains(&Fault::FailingOpen.into()) {
            diagnosis.causes.push(Fault::FailingOpen.into());
            diagnosis.established += " The request went on without this webhook.";
        }
    }
}

/// A pattern that is written in this module, compiled on first use.
macro_rules! pattern {
    ($source:expr) => {{
        static COMPILED: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($source).expect("the pattern is valid"));
        &*COMPILED
    }};
}
use pattern;
