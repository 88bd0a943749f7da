//! What stands for a value that was taken out. For an `env` value that the webhook wrote, it has
//! just enough of a checksum to notice a change.

use std::fmt;

use super::echoes::SHORTEST;

pub const PLACEHOLDER: &str = "REDACTED";
pub const PLACEHOLDER_AS_BASE64: &str = "UkVEQUNURUQ=";
/// A prime just under 2^12.
const MODULUS: u32 = 4093;
const BASE: u32 = 131;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    /// Nothing is known of the value.
    Plain,
    /// The webhook wrote a value that was taken out of the request.
    Copy,
    /// Of the webhook's own text, which stands around this many of the request's values.
    Checksum { sum: u32, inputs: usize },
}

impl Mark {
    /// For a value in which the request's values have become placeholders.
    pub fn of(masked: &str) -> Self {
        let own = masked.replace(PLACEHOLDER, "");
        if own.is_empty() || has_placeholder(&own) {
            return Self::Copy;
        }
        Self::Checksum {
            sum: checksum(&own),
            inputs: masked.matches(PLACEHOLDER).count(),
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        match text.strip_prefix(PLACEHOLDER)? {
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

    /// Whether a replay gave the value that this captured mark stands for, if that can be told.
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

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(PLACEHOLDER)?;
        match self {
            Self::Plain => Ok(()),
            Self::Copy => f.write_str(":copy"),
            Self::Checksum { sum, inputs: 0 } => write!(f, ":{sum:03x}"),
            Self::Checksum { sum, inputs } => write!(f, ":{sum:03x}+{inputs}"),
        }
    }
}

/// Also in the forms that a webhook is likely to give one.
pub fn has_placeholder(text: &str) -> bool {
    text.to_ascii_uppercase().contains(PLACEHOLDER)
        || text.contains(PLACEHOLDER_AS_BASE64.trim_end_matches("Q="))
}

/// Whether the texts differ only where the capture hid words. A name that equals an `env` value is
/// hidden as an echo of it, and comes back in a replay.
pub fn may_stand_for(captured: &str, replayed: &str) -> bool {
    let fits = |old: &str, new: &str| {
        let (start, _) = old.split_once(PLACEHOLDER)?;
        let (_, end) = old.rsplit_once(PLACEHOLDER)?;
        let hidden = new.strip_prefix(start)?.strip_suffix(end)?;
        Some(hidden.len() >= SHORTEST && !has_placeholder(hidden))
    };
    let (old, mut new) = (captured.split(' '), replayed.split(' '));
    let mut pairs = old.map(|word| (word, new.next()));
    pairs.all(|(old, new)| new.is_some_and(|new| old == new || fits(old, new) == Some(true)))
        && new.next().is_none()
}

/// Unsalted and linear on purpose. Each new salt would give away twelve more bits of a password,
/// and so would a hash of each new text around it. This gives the same twelve every time.
fn checksum(text: &str) -> u32 {
    let add = |sum, byte| (sum * BASE + u32::from(byte)) % MODULUS;
    text.bytes().fold(0, add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_compared_only_where_both_marks_are_of_the_same_text() {
        for (captured, replayed, is_same) in [
            ("info", "info", Some(true)),
            ("info", "debug", Some(false)),
            ("REDACTED -agent:1", "REDACTED -agent:2", Some(false)),
            ("REDACTED", "redacted", Some(true)),
            ("ab -agent", "REDACTED -agent", None),
            ("REDACTED", "production", None),
        ] {
            let stored = Mark::parse(&Mark::of(captured).to_string()).unwrap();
            assert_eq!(stored.is_same_as(Mark::of(replayed)), is_same, "{captured}");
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
