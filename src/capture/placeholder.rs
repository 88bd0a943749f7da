//! What stands in a capture for a value that was taken out.
//!
//! A replay sends it to a webhook, so unlike the marker in other outputs it is a word that is valid
//! as a name, a label or base64. For a value that the webhook wrote, it has checksums.

use std::fmt;

use super::checksum::{Checksummer, UNKNOWN_CHECKSUM};
use crate::redact::shown_start;

/// The text of a plain placeholder, and the start of every other.
pub const REDACTED: &str = "REDACTED";
/// `REDACTED` for a Secret's data, which a webhook is likely to decode.
pub const REDACTED_BASE64: &str = "UkVEQUNURUQ=";
/// What `REDACTED` gives within longer base64, at each of the three offsets.
const REDACTED_WITHIN_BASE64: [&str; 3] = ["UkVEQUNURU", "JFREFDVEVE", "SRURBQ1RFR"];

/// What a capture says of a value that it does not hold.
///
/// `whole` is the checksum of the value as it was. It decides where the value only matched one of
/// the request's by chance, so that a replay writes it again. Version 2 of the format has none.
#[derive(Clone, Debug, PartialEq)]
pub enum Placeholder {
    /// Nothing is known of the value.
    Plain,
    /// The webhook wrote a value that was taken out of the request.
    Copy { whole: Option<String> },
    /// `own` is the checksum of the webhook's own text, around `inputs` values of the request.
    Checksum {
        own: String,
        inputs: usize,
        whole: Option<String>,
    },
}

impl Placeholder {
    /// The placeholder for a value. In `masked`, the request's values are replaced by `REDACTED`.
    pub fn of(value: &str, masked: &str, checksummer: &Checksummer) -> Self {
        let is_version_2 = matches!(checksummer, Checksummer::Version2);
        let inputs = masked.matches(REDACTED).count();
        let own = masked.replace(REDACTED, "");
        let is_copy = own.is_empty() || has_placeholder(&own);
        let has_whole = !is_version_2 && (is_copy || inputs > 0);
        let whole = has_whole.then(|| checksummer.checksum(value));
        if is_copy {
            return Self::Copy { whole };
        }
        Self::Checksum {
            own: checksummer.checksum(if is_version_2 { &own } else { masked }),
            inputs,
            whole,
        }
    }

    /// Reads a placeholder, which may follow a flag's name or a URL's scheme.
    pub fn parse(text: &str) -> Option<Self> {
        let rest = text[shown_start(text).len()..].strip_prefix(REDACTED)?;
        if rest.is_empty() {
            return Some(Self::Plain);
        }
        let rest = rest.strip_prefix(':')?;
        let (rest, whole) = match rest.split_once('=') {
            Some((rest, whole)) => (rest, Some(whole.into())),
            None => (rest, None),
        };
        if rest == "copy" {
            return Some(Self::Copy { whole });
        }
        let (own, inputs) = rest.split_once('+').unwrap_or((rest, "0"));
        if own != UNKNOWN_CHECKSUM && u128::from_str_radix(own, 16).is_err() {
            return None;
        }
        Some(Self::Checksum {
            own: own.into(),
            inputs: inputs.parse().ok()?,
            whole,
        })
    }

    /// Whether a replay gave the value that this placeholder stands for, if that can be told.
    pub fn is_same_as(&self, replayed: &Self) -> Option<bool> {
        match (self, replayed) {
            (Self::Plain | Self::Copy { .. }, Self::Plain | Self::Copy { .. }) => Some(true),
            (
                Self::Checksum { own, inputs, .. },
                Self::Checksum {
                    own: new_own,
                    inputs: new_inputs,
                    ..
                },
            ) if inputs == new_inputs => are_equal(own, new_own),
            // Nothing of the request went into the new value, so it is known in full.
            (
                Self::Copy { whole: Some(old) }
                | Self::Checksum {
                    whole: Some(old), ..
                },
                Self::Checksum { own, inputs: 0, .. },
            ) => are_equal(old, own),
            // The webhook now leaves the request's value alone.
            (Self::Checksum { .. }, Self::Plain) => Some(false),
            // The old value may have been cut from one of the request's, or have equalled it.
            _ => None,
        }
    }
}

fn are_equal(captured: &str, replayed: &str) -> Option<bool> {
    (replayed != UNKNOWN_CHECKSUM).then(|| captured == replayed)
}

impl fmt::Display for Placeholder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTED)?;
        let whole = match self {
            Self::Plain => &None,
            Self::Copy { whole } => {
                f.write_str(":copy")?;
                whole
            }
            Self::Checksum { own, inputs, whole } => {
                write!(f, ":{own}")?;
                if *inputs > 0 {
                    write!(f, "+{inputs}")?;
                }
                whole
            }
        };
        whole.iter().try_for_each(|whole| write!(f, "={whole}"))
    }
}

/// Whether the text has a placeholder, also in lower case or base64, as a webhook may write one.
pub fn has_placeholder(text: &str) -> bool {
    text.to_ascii_uppercase().contains(REDACTED)
        || REDACTED_WITHIN_BASE64
            .iter()
            .any(|part| text.contains(part))
}

/// Whether the texts differ only where the first hides words, each of `shortest` bytes or more.
pub fn may_stand_for(redacted: &str, clear: &str, shortest: usize) -> bool {
    let fits = |old: &str, new: &str| {
        let (start, _) = old.split_once(REDACTED)?;
        let (_, end) = old.rsplit_once(REDACTED)?;
        let hidden = new.strip_prefix(start)?.strip_suffix(end)?;
        Some(hidden.len() >= shortest && !has_placeholder(hidden))
    };
    let has_as_many_words = redacted.split(' ').count() == clear.split(' ').count();
    let mut words = redacted.split(' ').zip(clear.split(' '));
    has_as_many_words && words.all(|(old, new)| old == new || fits(old, new) == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_compared_wherever_the_checksums_are_of_the_same_text() {
        // The request had the value `hunter2`.
        for (captured, replayed, is_same, in_version_2) in [
            ("info", "info", Some(true), Some(true)),
            ("info", "debug", Some(false), Some(false)),
            ("hunter2 -a:1", "REDACTED -a:1", Some(true), Some(true)),
            ("hunter2 -a:1", "REDACTED -a:2", Some(false), Some(false)),
            ("hunter2", "redacted", Some(true), Some(true)),
            ("ab -agent", "REDACTED -agent", None, None),
            ("eGh1bnRlcjI=", "eFJFREFDVEVE", None, None),
            ("hunter2", "hunter2", Some(true), None),
            ("hunter2/a", "hunter2/b", Some(false), None),
        ] {
            let compare = |checksummer| {
                let masked = captured.replace("hunter2", REDACTED);
                let stored = Placeholder::of(captured, &masked, &checksummer).to_string();
                let new = Placeholder::of(replayed, replayed, &checksummer);
                Placeholder::parse(&stored).unwrap().is_same_as(&new)
            };
            assert_eq!(compare(Checksummer::Digest), is_same, "{captured}");
            assert_eq!(compare(Checksummer::Version2), in_version_2, "{captured}");
        }
    }

    #[test]
    fn a_placeholder_stands_for_one_word_that_is_long_enough_to_be_hidden() {
        for (replayed, fits) in [
            ("shop/checkout is locked", true),
            ("shop/web is locked", false),
            ("prod/checkout is locked", false),
            ("shop/checkout is locked now", false),
            ("shop/REDACTED-2 is locked", false),
        ] {
            assert_eq!(
                may_stand_for("shop/REDACTED is locked", replayed, 6),
                fits,
                "{replayed}"
            );
        }
    }
}
