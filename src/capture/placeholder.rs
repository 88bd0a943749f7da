//! What stands in a capture for a value that was taken out.
//!
//! A replay sends it to a webhook, so unlike the marker in other outputs it is a word that is valid
//! as a name or a label. For an `env` value that the webhook wrote, it has just enough of a
//! checksum to notice a change.

use std::fmt;

use crate::redact::SHORTEST_VALUE;

/// The text of a plain placeholder, and the start of every other.
pub const REDACTED: &str = "REDACTED";
/// `REDACTED` for a field that must be valid base64.
pub const REDACTED_BASE64: &str = "UkVEQUNURUQ=";
/// The modulus of the checksum: a prime just under 2^12.
const MODULUS: u32 = 4093;
/// The checksum reads the bytes as digits in this base.
const BASE: u32 = 131;

/// What a capture says of a value that it does not hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placeholder {
    /// Nothing is known of the value.
    Plain,
    /// The webhook wrote a value that was taken out of the request.
    Copy,
    /// The checksum of the webhook's own text, which surrounds `inputs` values of the request.
    Checksum { sum: u32, inputs: usize },
}

impl Placeholder {
    /// The placeholder for a value in which the request's values have been replaced by `REDACTED`.
    pub fn of(masked: &str) -> Self {
        let own = masked.replace(REDACTED, "");
        if own.is_empty() || has_placeholder(&own) {
            return Self::Copy;
        }
        Self::Checksum {
            sum: checksum(&own),
            inputs: masked.matches(REDACTED).count(),
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        match text.strip_prefix(REDACTED)? {
            "" => Some(Self::Plain),
            ":copy" => Some(Self::Copy),
            rest => {
                let rest = rest.strip_prefix(':')?;
                let (sum, inputs) = rest.split_once('+').unwrap_or((rest, "0"));
                Some(Self::Checksum {
                    sum: u32::from_str_radix(sum, 16).ok()?,
                    inputs: inputs.parse().ok()?,
                })
            }
        }
    }

    /// Whether a replay gave the value that this placeholder stands for, if that can be told.
    pub fn is_same_as(self, replayed: Self) -> Option<bool> {
        match (self, replayed) {
            (Self::Plain | Self::Copy, Self::Plain | Self::Copy) => Some(true),
            (Self::Checksum { inputs: old, .. }, Self::Checksum { inputs: new, .. }) => {
                (old == new).then_some(self == replayed)
            }
            // The webhook now leaves the request's value alone.
            (Self::Checksum { .. }, Self::Plain) => Some(false),
            // Its own value may equal one of the request's by chance, or be cut from one.
            _ => None,
        }
    }
}

impl fmt::Display for Placeholder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTED)?;
        match self {
            Self::Plain => Ok(()),
            Self::Copy => f.write_str(":copy"),
            Self::Checksum { sum, inputs: 0 } => write!(f, ":{sum:03x}"),
            Self::Checksum { sum, inputs } => write!(f, ":{sum:03x}+{inputs}"),
        }
    }
}

/// Whether the text has a placeholder, also in lower case or base64, as a webhook may write one.
pub fn has_placeholder(text: &str) -> bool {
    text.to_ascii_uppercase().contains(REDACTED)
        || text.contains(REDACTED_BASE64.trim_end_matches("Q="))
}

/// Whether the texts differ only where the capture hid words. A name that equals an `env`
/// value is redacted along with it, and comes back in a replay.
pub fn may_stand_for(captured: &str, replayed: &str) -> bool {
    let fits = |old: &str, new: &str| {
        let (start, _) = old.split_once(REDACTED)?;
        let (_, end) = old.rsplit_once(REDACTED)?;
        let hidden = new.strip_prefix(start)?.strip_suffix(end)?;
        Some(hidden.len() >= SHORTEST_VALUE && !has_placeholder(hidden))
    };
    let has_as_many_words = captured.split(' ').count() == replayed.split(' ').count();
    let mut words = captured.split(' ').zip(replayed.split(' '));
    has_as_many_words && words.all(|(old, new)| old == new || fits(old, new) == Some(true))
}

/// Twelve bits that depend on every byte of the text.
///
/// It is unsalted and linear on purpose. Each new salt would give away twelve more bits of a
/// password, and so would a hash of each new text around it. This gives the same twelve every time.
fn checksum(text: &str) -> u32 {
    let add = |sum, byte| (sum * BASE + u32::from(byte)) % MODULUS;
    text.bytes().fold(0, add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_compared_only_where_both_placeholders_are_of_the_same_text() {
        for (captured, replayed, is_same) in [
            ("info", "info", Some(true)),
            ("info", "debug", Some(false)),
            ("REDACTED -agent:1", "REDACTED -agent:2", Some(false)),
            ("REDACTED", "redacted", Some(true)),
            ("ab -agent", "REDACTED -agent", None),
            ("REDACTED", "production", None),
        ] {
            let stored = Placeholder::parse(&Placeholder::of(captured).to_string()).unwrap();
            assert_eq!(
                stored.is_same_as(Placeholder::of(replayed)),
                is_same,
                "{captured}"
            );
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
                may_stand_for("shop/REDACTED is locked", replayed),
                fits,
                "{replayed}"
            );
        }
    }

    #[test]
    fn passwords_that_share_a_checksum_share_it_in_any_text() {
        let guesses = (0..1_000_000).map(|number| format!("{number:06}"));
        let alike: Vec<_> = guesses
            .filter(|guess| checksum(guess) == checksum("493817"))
            .collect();
        assert!(alike.len() > 100, "{}", alike.len());
        for host in ["a", "db.shop", "db-2.example.com"] {
            let in_url = |password: &str| checksum(&format!("pg://{host}:{password}@{host}"));
            assert!(alike.iter().all(|guess| in_url(guess) == in_url("493817")));
        }
    }
}
