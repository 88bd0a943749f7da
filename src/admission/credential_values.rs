//! Taking the credentials under review out of text that quotes them, whole or in part.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::go_json::RawJson;
use crate::redact::{
    FieldRule, FragmentSearch, LAST_APPLIED, Visibility, WITHHELD, unescaped_forms,
};

/// Text is cut to this many bytes before it is searched, which bounds the search.
const LONGEST_TEXT: usize = 4 << 10;
/// What lies deeper in an object is taken as one value, which bounds how often a byte is read.
const MAX_DEPTH: usize = 9;

/// Replaces the values of the review's objects wherever the texts quote them.
pub fn redact_credentials(review: &[u8], texts: &mut [&mut String]) {
    if texts.is_empty() {
        return;
    }
    for text in texts.iter_mut() {
        text.truncate(text.floor_char_boundary(LONGEST_TEXT));
    }
    let unescaped: Vec<_> = texts
        .iter()
        .flat_map(|text| unescaped_forms(text))
        .collect();
    let forms = unescaped.iter().map(|form| &form.bytes[..]);
    let mut search =
        FragmentSearch::in_texts(forms.chain(texts.iter().map(|text| text.as_bytes())));
    let review = String::from_utf8_lossy(review);
    let review = RawJson::parse(&review).unwrap_or(RawJson::NULL);
    for (key, value) in review.get("request").members() {
        match &*key {
            "object" | "oldObject" => add_object(&mut search, value),
            "objects" => value.items().for_each(|item| add_object(&mut search, item)),
            _ => {}
        }
    }
    let matcher = search.into_matcher();
    for text in texts {
        if let Some(redacted) = matcher.replace(text, WITHHELD) {
            **text = redacted;
        }
    }
}

/// Adds the values of an object, and of the copy that `kubectl apply` left in it.
fn add_object(search: &mut FragmentSearch<'_>, object: RawJson<'_>) {
    // The review may name no kind, so every object is read as a Secret.
    let rule = FieldRule::for_kind("Secret");
    add_values(search, &rule, object, &mut Vec::new());
    let copy = object.get("metadata").get("annotations").get(LAST_APPLIED);
    if let Some(Ok(copy)) = copy.string().as_deref().map(RawJson::parse) {
        add_values(search, &rule, copy, &mut Vec::new());
    }
}

fn add_values(
    search: &mut FragmentSearch<'_>,
    rule: &FieldRule<'_>,
    value: RawJson<'_>,
    keys: &mut Vec<String>,
) {
    let visibility = rule.visibility(keys);
    // Metadata is ordinary words, whose fragments would be found in any sentence.
    if visibility == Visibility::Shown || *keys == ["metadata"] {
        return;
    }
    if let Some(text) = value.string() {
        match (visibility, BASE64_STANDARD.decode(&*text)) {
            (Visibility::SecretBase64, Ok(decoded)) => search.add(&decoded),
            _ => search.add(text.as_bytes()),
        }
    } else if keys.len() == MAX_DEPTH {
        search.add(value.text().as_bytes());
    } else {
        let members = value
            .members()
            .map(|(key, member)| (key.into_owned(), member));
        let items = value.items().enumerate();
        for (key, part) in members.chain(items.map(|(index, item)| (index.to_string(), item))) {
            keys.push(key);
            add_values(search, rule, part, keys);
            keys.pop();
        }
    }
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
        let request = serde_json::json!({"oldObject": {"data": data}});
        let review = serde_json::json!({"request": request}).to_string();
        for (text, expected) in [
            ("line 2: Zq8LmT0pX is weak", "line 2: [withheld] is weak"),
            (r"got a\u0026Yw7KsU1qV.", "got [withheld]."),
            (
                "é tiny! dGlueSE= [116 105 110 121 33]",
                "é [withheld] [withheld] [[withheld]]",
            ),
            ("nothing of the kind", "nothing of the kind"),
        ] {
            let mut text = text.to_owned();
            redact_credentials(review.as_bytes(), &mut [&mut text]);
            assert_eq!(text, expected);
        }
    }

    #[test]
    fn every_field_that_may_not_be_shown_is_searched_for_but_for_metadata() {
        let object = serde_json::json!({
            "metadata": {"labels": {"team": "checkout"}},
            "spec": {"audiences": ["kubernetes"]},
            "refreshToken": "Zq8LmT0pX",
        });
        let review = serde_json::json!({"request": {"object": object}}).to_string();
        let mut text = "checkout gave kubernetes Zq8LmT0pX".to_owned();
        redact_credentials(review.as_bytes(), &mut [&mut text]);
        assert_eq!(text, "checkout gave kubernetes [withheld]");
    }
}
