//! Text that a webhook chose, and the one filter through which it reaches any output.
//!
//! A webhook can quote a secret in any encoding, so no search finds them all. Its text is
//! therefore held in types that cannot be printed, and that only a `TextFilter` can read.

use std::fmt;

use super::known_words::{is_known, known_start};
use super::{Cause, Failure, MAX_MESSAGE, MAX_NAME, PatchStep};
use crate::util::text::{capped, counted, first_bytes};

/// The marker that stands for a value, or for the rest of a path, that was withheld.
pub const WITHHELD: &str = "[withheld]";
/// How the marker starts, both alone and with a size or a checksum after a colon.
const MARKER_START: &str = "[withheld";
/// The most bytes that are shown of a value in quotes.
const MAX_QUOTE: usize = 256;
/// The most bytes that are shown of a patch's `op`.
const MAX_OP: usize = 32;

/// Whether the text is a marker, such as `[withheld]` or `[withheld: 7 bytes]`.
pub fn is_marker(text: &str) -> bool {
    text.starts_with(MARKER_START)
}

/// Text from a webhook's response. Even its `Debug` shows only the size.
#[derive(Clone, PartialEq)]
pub struct WebhookText {
    text: String,
    /// The size of the text as the webhook sent it.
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
        write!(f, "{MARKER_START}: {}]", counted(self.bytes, "byte"))
    }
}

/// How a webhook's text is written into a sentence of ours.
#[derive(Clone, Copy, Debug, PartialEq)]
enum QuoteStyle {
    Prose,
    Quoted,
    /// A JSON Pointer, of which the well-known start can always be shown.
    Pointer,
    /// Cut and escaped already, so that a secret in it can no longer be found.
    FirstBytes,
}

/// A part of a `Detail`.
#[derive(Clone, Debug, PartialEq)]
enum DetailPart {
    Ours(String),
    Theirs(QuoteStyle, WebhookText),
}

/// A sentence of ours that may quote the webhook. It becomes the `detail` of a record.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Detail(Vec<DetailPart>);

impl<T: Into<String>> From<T> for Detail {
    fn from(ours: T) -> Self {
        Self(vec![DetailPart::Ours(ours.into())])
    }
}

impl Detail {
    /// Appends more words of ours, or another sentence.
    pub fn then(mut self, more: impl Into<Self>) -> Self {
        self.0.extend(more.into().0);
        self
    }

    /// Appends the webhook's text as it is.
    pub fn prose(self, text: impl Into<WebhookText>) -> Self {
        self.with(QuoteStyle::Prose, text.into())
    }

    /// Appends the webhook's text in quotes.
    pub fn quoted(self, text: impl Into<WebhookText>) -> Self {
        self.with(QuoteStyle::Quoted, text.into())
    }

    /// Appends a JSON Pointer from the webhook's patch.
    pub fn pointer(self, text: impl Into<WebhookText>) -> Self {
        self.with(QuoteStyle::Pointer, text.into())
    }

    /// Appends the start of bytes that may not be text.
    pub fn first_bytes(self, raw: &[u8]) -> Self {
        let text = WebhookText {
            text: first_bytes(raw),
            bytes: raw.len(),
        };
        self.with(QuoteStyle::FirstBytes, text)
    }

    fn with(mut self, style: QuoteStyle, text: WebhookText) -> Self {
        self.0.push(DetailPart::Theirs(style, text));
        self
    }
}

impl Cause {
    /// The failure's own `detail` withholds every quote. `TextFilter::detail_of` may give more.
    pub fn quoting(self, detail: impl Into<Detail>) -> Failure {
        let detail = detail.into();
        let withheld = TextFilter::Closed(WithholdReason::NotJudged).sentence(detail.clone());
        Failure {
            quotes: Some(detail),
            ..self.because(withheld)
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
    /// Withheld for a review that holds credentials, or that could not be read. Of any other,
    /// shown less the values that a capture would redact.
    #[default]
    Guarded,
    /// Shown, less the values of credentials that are found in it.
    Keep,
    /// Always withheld.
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

/// Why a webhook's text is withheld.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WithholdReason {
    /// The review holds credentials.
    Credentials,
    /// The review was cut short or names no kind, so it might hold credentials.
    Unread,
    /// The text or the review is not there whole, so the one cannot be searched for the other.
    NotComparable,
    /// The user gave `--omit-messages`.
    Omitted,
    /// The code that words the text does not know the review.
    NotJudged,
}

impl WithholdReason {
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

/// How much is shown of what a webhook said about one review.
#[derive(Clone, Copy)]
pub enum TextFilter<'a> {
    /// All of it is shown.
    Open,
    /// As `Open`, less the values of this review that the function finds in it. A patch's steps are
    /// only keys, and are not searched. With no review at hand, a message or a warning is withheld.
    Searching(Option<&'a [u8]>, fn(&[u8], &mut [&mut String])),
    /// It is shown once the function has taken the values of this review out of it.
    Redacting(&'a [u8], fn(&[u8], &mut [&mut String])),
    /// Only Kubernetes' own words are shown, and a marker for the rest.
    Closed(WithholdReason),
}

/// All the text of one response, before it is filtered.
#[derive(Default)]
pub struct ResponseText {
    pub detail: Option<Detail>,
    pub message: Option<WebhookText>,
    pub warnings: Vec<WebhookText>,
    /// Each step's `op` and `path`.
    pub patch: Vec<(WebhookText, WebhookText)>,
}

/// What a `TextFilter` leaves of a `ResponseText`.
pub struct FilteredText {
    pub detail: Option<String>,
    pub message: Option<String>,
    pub warnings: Vec<String>,
    pub patch: Vec<PatchStep>,
    /// Whether anything was left out.
    pub is_withheld: bool,
}

impl ResponseText {
    fn texts(&mut self, with_steps: bool) -> Vec<&mut String> {
        let parts = self.detail.iter_mut().flat_map(|detail| &mut detail.0);
        let quotes = parts.filter_map(|part| match part {
            DetailPart::Ours(_) => None,
            DetailPart::Theirs(QuoteStyle::Pointer, _) if !with_steps => None,
            DetailPart::Theirs(_, text) => Some(text),
        });
        let steps = if with_steps {
            &mut self.patch[..]
        } else {
            &mut []
        };
        let steps = steps.iter_mut().flat_map(|(op, path)| [op, path]);
        let all = quotes.chain(&mut self.message).chain(&mut self.warnings);
        all.chain(steps).map(|theirs| &mut theirs.text).collect()
    }
}

impl TextFilter<'_> {
    pub fn apply(self, mut response: ResponseText) -> FilteredText {
        let mut is_withheld = false;
        match self {
            Self::Redacting(review, redact) => redact(review, &mut response.texts(true)),
            Self::Searching(Some(review), redact) => redact(review, &mut response.texts(false)),
            Self::Searching(None, _) => {
                let closed = Self::Closed(WithholdReason::NotComparable);
                for theirs in response.message.iter_mut().chain(&mut response.warnings) {
                    if let Some(marker) = closed.marker_for(QuoteStyle::Prose, theirs) {
                        theirs.text = marker;
                        is_withheld = true;
                    }
                }
            }
            Self::Open | Self::Closed(_) => {}
        }
        if matches!(self, Self::Closed(WithholdReason::Omitted)) {
            is_withheld = response.message.take().is_some() || !response.warnings.is_empty();
            response.warnings.clear();
        }
        let mut show = |style: QuoteStyle, theirs: WebhookText, limit: usize| {
            let marker = self.marker_for(style, &theirs);
            is_withheld |= marker.is_some();
            marker.unwrap_or_else(|| match style {
                QuoteStyle::Quoted => format!("{:?}", capped(&theirs.text, MAX_QUOTE)),
                QuoteStyle::Pointer => capped(&theirs.text, MAX_NAME),
                QuoteStyle::Prose | QuoteStyle::FirstBytes => capped(&theirs.text, limit),
            })
        };
        let detail = response.detail.map(|Detail(parts)| {
            let words = parts.into_iter().map(|part| match part {
                DetailPart::Ours(words) => words,
                DetailPart::Theirs(style, theirs) => show(style, theirs, MAX_MESSAGE),
            });
            words.collect()
        });
        let mut prose = |theirs| show(QuoteStyle::Prose, theirs, MAX_MESSAGE);
        let message = response.message.map(&mut prose);
        let warnings = response.warnings.into_iter().map(prose).collect();
        let steps = response.patch.into_iter().map(|(op, path)| PatchStep {
            op: show(QuoteStyle::Prose, op, MAX_OP),
            path: show(QuoteStyle::Pointer, path, MAX_NAME),
        });
        let patch = steps.collect();
        FilteredText {
            detail,
            message,
            warnings,
            patch,
            is_withheld,
        }
    }

    /// The sentence, with as much of its quotes as may be shown.
    pub fn sentence(self, detail: Detail) -> String {
        let response = ResponseText {
            detail: Some(detail),
            ..ResponseText::default()
        };
        self.apply(response).detail.unwrap_or_default()
    }

    /// The text, or a marker with its size.
    pub fn prose(self, text: impl Into<WebhookText>) -> String {
        self.sentence(Detail::default().prose(text))
    }

    /// The JSON Pointer, or its well-known start and a marker.
    pub fn pointer(self, text: impl Into<WebhookText>) -> String {
        self.sentence(Detail::default().pointer(text))
    }

    pub fn detail_of(self, failure: &Failure) -> String {
        self.sentence(failure.clone().into_detail())
    }

    /// What stands in the text's place, if it may not be shown.
    fn marker_for(self, style: QuoteStyle, theirs: &WebhookText) -> Option<String> {
        let reason = match self {
            Self::Closed(reason) => reason,
            Self::Redacting(..) if style == QuoteStyle::FirstBytes => WithholdReason::NotComparable,
            _ => return None,
        };
        if style == QuoteStyle::Pointer {
            let known = known_start(&theirs.text);
            return (known != theirs.text).then(|| format!("{known}/{WITHHELD}"));
        }
        (!is_known(&theirs.text)).then(|| {
            let size = counted(theirs.bytes, "byte");
            format!("{MARKER_START}: {size}{}]", reason.words())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_shows_its_quotes_only_through_an_open_filter() {
        let detail = Detail::from("the uid is ").quoted("hunter2");
        let failure = Cause::UidMismatch.quoting(detail);
        assert_eq!(failure.detail, "the uid is [withheld: 7 bytes]");
        assert!(!format!("{failure} {failure:?}").contains("hunter2"));
        assert_eq!(
            TextFilter::Open.detail_of(&failure),
            "the uid is \"hunter2\""
        );
    }

    #[test]
    fn a_closed_filter_shows_only_words_that_we_know() {
        let filter = TextFilter::Closed(WithholdReason::NotJudged);
        for (path, shown) in [
            ("/metadata/labels", "/metadata/labels"),
            ("/data/hunter2/name", "/data/[withheld]"),
            ("/spec/containers/0/env/-", "/spec/containers/0/env/-"),
            ("/data/104/117", "/data/[withheld]"),
            ("hunter2/data", "/[withheld]"),
            ("", ""),
        ] {
            assert_eq!(filter.pointer(path), shown);
        }
        assert_eq!(filter.prose("add"), "add");
        assert_eq!(filter.prose("add hunter2"), "[withheld: 11 bytes]");
    }
}
