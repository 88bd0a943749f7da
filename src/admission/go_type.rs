//! Go's types, as far as they decide whether JSON decodes into them.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::{self, GeneralPurposeConfig};
use regex::Regex;

use super::go_json::{JsonCursor, RawJson};

/// Base64 as Go reads it: it demands padding, but not that the unused bits are zero.
const GO_BASE64: GeneralPurposeConfig =
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static BASE64: LazyLock<engine::Simd> = LazyLock::new(|| engine::Simd::standard(GO_BASE64));
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
static BASE64: LazyLock<engine::GeneralPurpose> =
    LazyLock::new(|| engine::GeneralPurpose::new(&base64::alphabet::STANDARD, GO_BASE64));

/// The type of a field in Go. Null decodes into each.
#[derive(Clone, Copy)]
pub enum GoType {
    Text,
    Flag,
    Int32,
    Int64,
    Float,
    /// A `[]byte`.
    Bytes,
    IntOrString,
    /// A `resource.Quantity`, such as `100m` or `1Gi`.
    Quantity,
    /// A `metav1.Time` or `metav1.MicroTime`.
    Time,
    List(&'static GoType),
    Map(&'static GoType),
    /// Go ignores a key that is none of these fields.
    Struct(&'static [(&'static str, GoType)]),
    Any,
}

/// A value that Go could not decode, and where it is.
pub struct TypeMismatch {
    /// The way to the value, from the inside out.
    pub steps: Vec<PathStep>,
    /// What the value is, such as "a number".
    pub found: &'static str,
    pub wanted: &'static str,
}

/// One step from a container to a value in it.
pub enum PathStep {
    Field(&'static str),
    /// A map's key, which is the webhook's own text.
    Key(String),
    Index(usize),
}

impl TypeMismatch {
    /// The same mismatch, as seen from the container that this step leads out of.
    pub fn within(mut self, step: PathStep) -> Self {
        self.steps.push(step);
        self
    }
}

impl GoType {
    /// Passes over the next value, and finds the first part of it that does not decode.
    pub fn check(&self, cursor: &mut JsonCursor<'_>) -> Result<(), TypeMismatch> {
        match self {
            Self::List(inner) if cursor.pass('[') => {
                let mut index = 0;
                while cursor.has_more_before(']') {
                    let result = inner.check(cursor);
                    result.map_err(|mismatch| mismatch.within(PathStep::Index(index)))?;
                    index += 1;
                }
            }
            Self::Map(_) | Self::Struct(_) if cursor.pass('{') => {
                while cursor.has_more_before('}') {
                    let key = cursor.next_or_null().string().unwrap_or_default();
                    let result = self.member(&key).check(cursor);
                    result.map_err(|mismatch| mismatch.within(self.step_to(&key)))?;
                }
            }
            _ => {
                let value = cursor.next_or_null();
                if !value.is_null() && !self.takes(value) {
                    return Err(self.mismatch(value.type_name()));
                }
            }
        }
        Ok(())
    }

    /// The type of the member with this key, if this is a map or a struct.
    pub fn member(&self, key: &str) -> &'static Self {
        match self {
            Self::Map(inner) => inner,
            _ => self.field(key).map_or(&Self::Any, |(_, inner)| inner),
        }
    }

    pub fn step_to(&self, key: &str) -> PathStep {
        match self.field(key) {
            Some((name, _)) => PathStep::Field(name),
            None => PathStep::Key(key.into()),
        }
    }

    fn field(&self, key: &str) -> Option<&'static (&'static str, Self)> {
        match self {
            Self::Struct(fields) => fields.iter().find(|(name, _)| *name == key),
            _ => None,
        }
    }

    /// Whether this type, which holds no other, takes the value.
    fn takes(&self, value: RawJson<'_>) -> bool {
        // A quantity is read as it is written, without unescaping.
        let unquoted = || value.text().trim_matches('"');
        match self {
            Self::Text => value.is_string(),
            Self::Flag => value.literal::<bool>().is_some(),
            Self::Int32 => value.literal::<i32>().is_some(),
            Self::Int64 => value.literal::<i64>().is_some(),
            Self::Float => value.literal::<f64>().is_some_and(f64::is_finite),
            Self::Bytes => go_bytes(value).is_some(),
            Self::IntOrString => value.is_string() || value.literal::<i32>().is_some(),
            Self::Quantity => is_quantity(unquoted().trim()),
            Self::Time => value.string().is_some_and(|text| is_time(&text)),
            Self::List(_) | Self::Map(_) | Self::Struct(_) => false,
            Self::Any => true,
        }
    }

    pub fn mismatch(&self, found: &'static str) -> TypeMismatch {
        let wanted = match self {
            Self::Text => "a string",
            Self::Flag => "a boolean",
            Self::Int32 => "a 32-bit integer",
            Self::Int64 => "an integer",
            Self::Float => "a number",
            Self::Bytes => "standard base64 with padding",
            Self::IntOrString => "a 32-bit integer or a string",
            Self::Quantity => "a quantity such as 100m or 1Gi",
            Self::Time => "a time such as 2006-01-02T15:04:05Z",
            Self::List(_) => "an array",
            Self::Map(_) | Self::Struct(_) | Self::Any => "an object",
        };
        TypeMismatch {
            steps: Vec::new(),
            found,
            wanted,
        }
    }
}

/// Decodes a Go `[]byte`: base64 that may be broken into lines, or an array of byte values.
pub fn go_bytes(value: RawJson<'_>) -> Option<Vec<u8>> {
    if let Some(text) = value.string() {
        let in_one_line = |_| BASE64.decode(text.replace(['\r', '\n'], ""));
        return BASE64.decode(&*text).or_else(in_one_line).ok();
    }
    if !value.is_array() && !value.is_null() {
        return None;
    }
    let byte = |item: RawJson<'_>| {
        if item.is_null() {
            Some(0)
        } else {
            item.literal()
        }
    };
    value.items().map(byte).collect()
}

/// Whether apimachinery reads the text as a quantity. It takes missing digits for zero.
fn is_quantity(text: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let rest = unsigned.trim_start_matches(is_digit);
    let fraction = rest.strip_prefix('.');
    let suffix = fraction.map_or(rest, |fraction| fraction.trim_start_matches(is_digit));
    match suffix.as_bytes() {
        [] => !text.is_empty(),
        [b'n' | b'u' | b'm' | b'k' | b'M' | b'G' | b'T' | b'P' | b'E'] => true,
        [b'K' | b'M' | b'G' | b'T' | b'P' | b'E', b'i'] => true,
        [b'e' | b'E', ..] => suffix[1..].parse::<i64>().is_ok(),
        _ => false,
    }
}

/// Whether Go reads the text as RFC 3339. It also takes an hour of one digit, and a decimal comma.
fn is_time(text: &str) -> bool {
    static TIME_OF_DAY: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = "^([01]?[0-9]|2[0-3])(:[0-5][0-9]){2}([.,][0-9]+)?\
                       (Z|[+-]([01][0-9]|2[0-4]):([0-5][0-9]|60))$";
        Regex::new(pattern).expect("the pattern is valid")
    });
    text.split_once('T').is_some_and(|(date, time)| {
        date.len() == "2006-01-02".len()
            && date.parse::<jiff::civil::Date>().is_ok()
            && TIME_OF_DAY.is_match(time)
    })
}
