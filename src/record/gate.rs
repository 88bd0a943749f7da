//! Text that a webhook chose, and the one gate through which it reaches any output.
//!
//! A webhook can quote a secret in any encoding, so no search finds them all. Its text is
//! therefore held in types that cannot be printed, and that only a `Gate` can open.

use std::fmt;

use super::known_words::{is_known, known_start};
use super::{Cause, Failure, MAX_MESSAGE, MAX_NAME, PatchStep};
use crate::util::text::{capped, counted, first_bytes};

/// Stands for the rest of a path, or for a value, that was withheld.
pub const WITHHELD: &str = "[withheld]";
/// How every mark starts.
pub const WITHHELD_START: &str = "[withheld";
const MAX_QUOTE: usize = 256;

#[derive(Clone, PartialEq)]
pub struct WebhookText {
    text: String,
    /// As the webhook sent it.
    bytes: usize,
}

impl<T: Into<String>> From<T> for WebhookText {
    fn from(text: T) -> Self {
        let text = text.into();
        let bytes = text.len();
        Self { text, bytes }
    }
}

impl fmt::Debug for WebhookText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{WITHHELD_START}: {}]", counted(self.bytes, "byte"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Prose,
    Quoted,
    Pointer,
    /// Cut and escaped already, so that a secret in it can no longer be found.
    FirstBytes,
}

#[derive(Clone, Debug, PartialEq)]
enum Piece {
    Ours(String),
    Theirs(Form, WebhookText),
}

/// A sentence of ours that may quote the webhook.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Detail(Vec<Piece>);

impl<T: Into<String>> From<T> for Detail {
    fn from(ours: T) -> Self {
        Self(vec![Piece::Ours(ours.into())])
    }
}

impl Detail {
    pub fn then(mut self, more: impl Into<Self>) -> Self {
        self.0.extend(more.into().0);
        self
    }

    pub fn prose(self, text: impl Into<WebhookText>) -> Self {
        self.with(Form::Prose, text.into())
    }

    pub fn quoted(self, text: impl Into<WebhookText>) -> Self {
        self.with(Form::Quoted, text.into())
    }

    pub fn pointer(self, text: impl Into<WebhookText>) -> Self {
        self.with(Form::Pointer, text.into())
    }

    pub fn first_bytes(self, raw: &[u8]) -> Self {
        let (text, bytes) = (first_bytes(raw), raw.len());
        self.with(Form::FirstBytes, WebhookText { text, bytes })
    }

    fn with(mut self, form: Form, text: WebhookText) -> Self {
        self.0.push(Piece::Theirs(form, text));
        self
    }
}

impl Cause {
    /// The failure's own `detail` withholds every quote. `Gate::detail_of` may give more.
    pub fn quoting(self, detail: impl Into<Detail>) -> Failure {
        let detail = detail.into();
        Failure {
            cause: self,
            detail: Gate::Closed(Reason::NotJudged).sentence(detail.clone()),
            quotes: Some(detail),
            refused_from: None,
        }
    }
}

impl Failure {
    pub fn into_detail(self) -> Detail {
        self.quotes.unwrap_or_else(|| self.detail.into())
    }
}

/// What the user chose for the webhook's text.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TextPolicy {
    /// Withheld for a review that holds credentials, or that could not be read.
    #[default]
    Guarded,
    Keep,
    Omit,
}

impl TextPolicy {
    pub fn from_flags(keep: bool, omit: bool) -> Self {
        match (keep, omit) {
            (_, true) => Self::Omit,
            (true, _) => Self::Keep,
            _ => Self::Guarded,
        }
    }

    /// The flag that passes it on to a pod.
    pub fn flag(self) -> Option<String> {
        match self {
            Self::Guarded => None,
            Self::Keep => Some("--keep-messages".into()),
            Self::Omit => Some("--omit-messages".into()),
        }
    }
}

/// Why text is withheld.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Credentials,
    Unread,
    NotComparable,
    Omitted,
    NotJudged,
}

impl Reason {
    fn words(self) -> &'static str {
        match self {
            Self::Credentials => ", since the review holds credentials; see --keep-messages",
            Self::Unread => ", since the review could not be read; see --keep-messages",
            Self::NotComparable => ", which could not be compared with the review's values",
            Self::Omitted => ", by --omit-messages",
            Self::NotJudged => "",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Gate<'a> {
    Open,
    /// Open, once the function has taken the values of this review out of the texts.
    Redacting(&'a [u8], fn(&[u8], &mut [&mut String])),
    Closed(Reason),
}

/// All the text of one answer.
#[derive(Default)]
pub struct Said {
    pub detail: Option<Detail>,
    pub message: Option<WebhookText>,
    pub warnings: Vec<WebhookText>,
    /// Each step's `op` and `path`.
    pub patch: Vec<(WebhookText, WebhookText)>,
}

/// What may be shown of it.
pub struct Shown {
    pub detail: Option<String>,
    pub message: Option<String>,
    pub warnings: Vec<String>,
    pub patch: Vec<PatchStep>,
    pub is_withheld: bool,
}

impl Said {
    fn texts(&mut self) -> Vec<&mut String> {
        let pieces = self.detail.iter_mut().flat_map(|detail| &mut detail.0);
        let quotes = pieces.filter_map(|piece| match piece {
            Piece::Ours(_) => None,
            Piece::Theirs(_, text) => Some(text),
        });
        let steps = self.patch.iter_mut().flat_map(|(op, path)| [op, path]);
        let all = quotes.chain(&mut self.message).chain(&mut self.warnings);
        all.chain(steps).map(|theirs| &mut theirs.text).collect()
    }
}

impl Gate<'_> {
    pub fn pass(self, mut said: Said) -> Shown {
        if let Self::Redacting(review, redact) = self {
            redact(review, &mut said.texts());
        }
        let mut is_withheld = false;
        if matches!(self, Self::Closed(Reason::Omitted)) {
            is_withheld = said.message.take().is_some() || !said.warnings.is_empty();
            said.warnings.clear();
        }
        let mut show = |form: Form, theirs: WebhookText, limit: usize| {
            let mark = self.mark_for(form, &theirs);
            is_withheld |= mark.is_some();
            mark.unwrap_or_else(|| match form {
                Form::Quoted => format!("{:?}", capped(&theirs.text, MAX_QUOTE)),
                Form::Pointer => capped(&theirs.text, MAX_NAME),
                Form::Prose | Form::FirstBytes => capped(&theirs.text, limit),
            })
        };
        let detail = said.detail.map(|Detail(pieces)| {
            let words = pieces.into_iter().map(|piece| match piece {
                Piece::Ours(words) => words,
                Piece::Theirs(form, theirs) => show(form, theirs, MAX_MESSAGE),
            });
            words.collect()
        });
        let mut prose = |theirs| show(Form::Prose, theirs, MAX_MESSAGE);
        let message = said.message.map(&mut prose);
        let warnings = said.warnings.into_iter().map(prose).collect();
        let steps = said.patch.into_iter().map(|(op, path)| PatchStep {
            op: show(Form::Prose, op, 32),
            path: show(Form::Pointer, path, MAX_NAME),
        });
        let patch = steps.collect();
        Shown {
            detail,
            message,
            warnings,
            patch,
            is_withheld,
        }
    }

    pub fn sentence(self, detail: Detail) -> String {
        let said = Said {
            detail: Some(detail),
            ..Said::default()
        };
        self.pass(said).detail.unwrap_or_default()
    }

    pub fn prose(self, text: impl Into<WebhookText>) -> String {
        self.sentence(Detail::default().prose(text))
    }

    pub fn pointer(self, text: impl Into<WebhookText>) -> String {
        self.sentence(Detail::default().pointer(text))
    }

    pub fn detail_of(self, failure: &Failure) -> String {
        self.sentence(failure.clone().into_detail())
    }

    /// What stands in the text's place, if it may not pass.
    fn mark_for(self, form: Form, theirs: &WebhookText) -> Option<String> {
        let reason = match self {
            Self::Closed(reason) => reason,
            Self::Redacting(..) if form == Form::FirstBytes => Reason::NotComparable,
            _ => return None,
        };
        if form == Form::Pointer {
            let known = known_start(&theirs.text);
            return (known != theirs.text).then(|| format!("{known}/{WITHHELD}"));
        }
        (!is_known(&theirs.text)).then(|| {
            let size = counted(theirs.bytes, "byte");
            format!("{WITHHELD_START}: {size}{}]", reason.words())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_shows_its_quotes_only_through_an_open_gate() {
        let detail = Detail::from("the uid is ").quoted("hunter2");
        let failure = Cause::UidMismatch.quoting(detail);
        assert_eq!(failure.detail, "the uid is [withheld: 7 bytes]");
        assert!(!format!("{failure} {failure:?}").contains("hunter2"));
        assert_eq!(Gate::Open.detail_of(&failure), "the uid is \"hunter2\"");
    }

    #[test]
    fn a_closed_gate_passes_only_words_that_we_know() {
        let gate = Gate::Closed(Reason::NotJudged);
        for (path, shown) in [
            ("/metadata/labels", "/metadata/labels"),
            ("/data/hunter2/name", "/data/[withheld]"),
            ("/spec/containers/0/env/-", "/spec/containers/0/env/-"),
            ("/data/104/117", "/data/[withheld]"),
            ("hunter2/data", "/[withheld]"),
            ("", ""),
        ] {
            assert_eq!(gate.pointer(path), shown);
        }
        assert_eq!(gate.prose("add"), "add");
        assert_eq!(gate.prose("add hunter2"), "[withheld: 11 bytes]");
    }
}
