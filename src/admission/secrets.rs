//! The values of a Secret under review, so that text which quotes them can be cleaned.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::go_json::Json;

const REDACTED: &str = "[redacted]";
/// Shorter values occur in any sentence by chance.
const SHORTEST: usize = 4;
/// Text is cut to this before it is searched, which bounds the search.
const LONGEST_TEXT: usize = 8 << 10;
/// A quotation that was cut short is still recognised by this many bytes.
const PREFIX: usize = 24;

pub struct SecretValues(Vec<String>);

impl SecretValues {
    pub fn in_review(body: &[u8]) -> Self {
        let mut values = Self(Vec::new());
        if let Ok(review) = Json::parse(&String::from_utf8_lossy(body)) {
            for key in ["object", "oldObject"] {
                let secret = review.get("request").get(key);
                values.collect(secret);
                let applied =
                    secret.get("metadata").get("annotations").get("kubectl.kubernetes.io/last-applied-configuration");
                if let Some(Ok(applied)) = applied.string().as_deref().map(Json::parse) {
                    values.collect(applied);
                }
            }
        }
        values.0.retain(|value| value.len() >= SHORTEST);
        values.0.sort_unstable();
        values.0.dedup();
        values
    }

    fn collect(&mut self, secret: Json<'_>) {
        secret.get("data").each_member(|_, value| {
            let encoded = value.string().unwrap_or_default();
            self.add(&BASE64_STANDARD.decode(&*encoded).unwrap_or_else(|_| encoded.as_bytes().to_vec()));
        });
        secret.get("stringData").each_member(|_, value| self.add(value.string().unwrap_or_default().as_bytes()));
    }

    fn add(&mut self, value: &[u8]) {
        let value = &value[..value.len().min(LONGEST_TEXT)];
        let clear = String::from_utf8_lossy(value).trim().to_owned();
        let quoted = serde_json::Value::from(clear.as_str()).to_string();
        self.0.extend([BASE64_STANDARD.encode(value), quoted[1..quoted.len() - 1].to_owned(), clear]);
    }

    pub fn redact(&self, text: &str) -> String {
        let text = &text[..text.floor_char_boundary(LONGEST_TEXT)];
        let mut hidden = vec![false; text.len()];
        for value in &self.0 {
            let prefix = &value.as_bytes()[..value.len().min(PREFIX)];
            for at in memchr::memmem::find_iter(text.as_bytes(), prefix) {
                let common = text.as_bytes()[at..].iter().zip(value.as_bytes()).take_while(|(a, b)| a == b).count();
                hidden[at..at + common].fill(true);
            }
        }
        let mut clean = String::new();
        for (at, c) in text.char_indices() {
            match hidden[at] {
                false => clean.push(c),
                true if at == 0 || !hidden[at - 1] => clean.push_str(REDACTED),
                true => {}
            }
        }
        clean
    }
}
