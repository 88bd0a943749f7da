//! Taking the credentials under review out of text that quotes them, whole or in part.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::go_json::Json;

const REDACTED: &str = "[redacted]";
/// Shorter values occur in any sentence by chance.
const SHORTEST: usize = 4;
/// Any run of this many bytes from a value is hidden, which finds one line of a file, a field of
/// a JSON value, or a value with some characters escaped.
const RUN: usize = 8;
/// Text is cut to this before it is searched, which bounds the search.
const LONGEST_TEXT: usize = 4 << 10;
/// What lies deeper is taken as one value, which bounds how often a byte is read.
const DEEPEST: usize = 8;

pub fn redact_secret_values(review: &[u8], texts: &mut [&mut String]) {
    if texts.is_empty() {
        return;
    }
    texts
        .iter_mut()
        .for_each(|text| text.truncate(text.floor_char_boundary(LONGEST_TEXT)));
    let runs = texts
        .iter()
        .flat_map(|text| (SHORTEST..=RUN).flat_map(|length| text.as_bytes().windows(length)));
    let mut is_secret: HashMap<&[u8], bool> = runs.map(|run| (run, false)).collect();
    each_value(review, &mut |value| {
        // As it is, as the review has it, and as Go prints a byte slice.
        let numbers: String = value
            .iter()
            .take(LONGEST_TEXT)
            .map(|byte| format!("{byte} "))
            .collect();
        for spelling in [
            value.trim_ascii(),
            BASE64_STANDARD.encode(value).as_bytes(),
            numbers.trim_end().as_bytes(),
        ] {
            for run in spelling.windows(spelling.len().clamp(SHORTEST, RUN)) {
                is_secret
                    .get_mut(run)
                    .into_iter()
                    .for_each(|found| *found = true);
            }
        }
    });
    let cleaned: Vec<String> = texts.iter().map(|text| without(text, &is_secret)).collect();
    texts
        .iter_mut()
        .zip(cleaned)
        .for_each(|(text, clean)| **text = clean);
}

fn each_value(review: &[u8], visit: &mut dyn FnMut(&[u8])) {
    let mut in_secret = |secret: Json<'_>| {
        secret.get("data").each_member(|_, value| {
            let encoded = value.string().unwrap_or_default();
            visit(
                &BASE64_STANDARD
                    .decode(&*encoded)
                    .unwrap_or_else(|_| encoded.as_bytes().to_vec()),
            );
        });
        for key in ["stringData", "spec", "status"] {
            each_string(secret.get(key), DEEPEST, visit);
        }
    };
    let mut with_copy = |secret: Json<'_>| {
        in_secret(secret);
        let applied = secret
            .get("metadata")
            .get("annotations")
            .get("kubectl.kubernetes.io/last-applied-configuration");
        if let Some(Ok(applied)) = applied.string().as_deref().map(Json::parse) {
            in_secret(applied);
        }
    };
    let review = String::from_utf8_lossy(review);
    let request = Json::parse(&review).unwrap_or(Json::NULL).get("request");
    request.each_member(|key, value| match key {
        "object" | "oldObject" => with_copy(value),
        "objects" => value.items().for_each(&mut with_copy),
        _ => {}
    });
}

fn each_string(value: Json<'_>, depth: usize, visit: &mut dyn FnMut(&[u8])) {
    match value.string() {
        Some(text) => visit(text.as_bytes()),
        None if depth == 0 => visit(value.text().as_bytes()),
        None => {
            value.each_member(|_, member| each_string(member, depth - 1, visit));
            value
                .items()
                .for_each(|item| each_string(item, depth - 1, visit));
        }
    }
}

fn without(text: &str, is_secret: &HashMap<&[u8], bool>) -> String {
    let mut hidden = vec![false; text.len()];
    for length in SHORTEST..=RUN {
        for (at, _) in text
            .as_bytes()
            .windows(length)
            .enumerate()
            .filter(|(_, run)| is_secret.get(run) == Some(&true))
        {
            hidden[at..at + length].fill(true);
        }
    }
    with_marks(text, &hidden, REDACTED)
}

/// The text with one mark for each stretch of hidden bytes.
pub fn with_marks(text: &str, hidden: &[bool], mark: &str) -> String {
    let mut clean = String::new();
    for (at, c) in text.char_indices() {
        match hidden[at..at + c.len_utf8()].contains(&true) {
            false => clean.push(c),
            true if clean.ends_with(mark) => {}
            true => clean.push_str(mark),
        }
    }
    clean
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_found_in_part_and_in_any_spelling() {
        let values = [
            "USER=app\nPASSWORD=Zq8LmT0pX\n",
            r#"{"auth":"a&Yw7KsU1qV"}"#,
            "tiny!",
        ];
        let data: serde_json::Value = values
            .iter()
            .map(|value| (value.to_string(), BASE64_STANDARD.encode(value)))
            .collect();
        let review = serde_json::json!({"request": {"oldObject": {"data": data}}}).to_string();
        for (text, expected) in [
            ("line 2: Zq8LmT0pX is weak", "line 2: [redacted] is weak"),
            (r"got a\u0026Yw7KsU1qV.", r"got a\u0026[redacted]."),
            (
                "é tiny! dGlueSE= [116 105 110 121 33]",
                "é [redacted] [redacted] [[redacted]]",
            ),
            ("nothing of the kind", "nothing of the kind"),
        ] {
            let mut text = text.to_owned();
            redact_secret_values(review.as_bytes(), &mut [&mut text]);
            assert_eq!(text, expected);
        }
    }
}
