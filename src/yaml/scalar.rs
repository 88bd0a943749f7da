//! What a scalar means to go-yaml, which follows YAML 1.1.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::Error;

/// The value of a scalar. `plain` is whether it has no quotes, and `tag` is what follows its `!!`.
pub fn resolve(text: &str, plain: bool, tag: Option<&str>) -> Result<Value, Error> {
    if tag == Some("binary") {
        let bytes = BASE64_STANDARD.decode(text.replace(['\r', '\n'], ""));
        let bytes = bytes.map_err(|_| Error::Syntax("a !!binary value is not base64".into()))?;
        return Ok(String::from_utf8_lossy(&bytes).into());
    }
    let typed = tag.map_or(plain, |tag| {
        matches!(tag, "bool" | "int" | "float" | "null")
    });
    if !typed {
        return Ok(text.into());
    }
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            true.into()
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            false.into()
        }
        _ if matches!(text, ".nan" | ".NaN" | ".NAN")
            || matches!(
                text.trim_start_matches(['+', '-']),
                ".inf" | ".Inf" | ".INF"
            ) =>
        {
            return Err(Error::Syntax(format!("{text} has no JSON form")));
        }
        _ => number(text).unwrap_or_else(|| text.into()),
    })
}

fn number(text: &str) -> Option<Value> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    if !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
        return None;
    }
    let digits = unsigned.replace('_', "").to_ascii_lowercase();
    let (radix, body) = match digits.split_at_checked(2) {
        Some(("0x", body)) => (16, body),
        Some(("0o", body)) => (8, body),
        Some(("0b", body)) => (2, body),
        _ if digits.starts_with('0') => (8, digits.as_str()),
        _ => (10, digits.as_str()),
    };
    let sign = if text.starts_with('-') { -1 } else { 1 };
    if let Ok(integer) = i64::from_str_radix(body, radix) {
        return Some(integer.wrapping_mul(sign).into());
    }
    let float = digits
        .parse::<f64>()
        .ok()
        .filter(|float| float.is_finite())?
        * sign as f64;
    // Go writes a whole float without its fraction, so it then decodes as an integer.
    Some(if float.fract() == 0.0 && float.abs() < 9e15 {
        (float as i64).into()
    } else {
        float.into()
    })
}
