//! From an answer's bytes to JSON of the right type: gzip, YAML, `apiVersion` and `kind`.

use std::borrow::Cow;
use std::io::Read;

use super::go_json::RawJson;
use super::verdict::JudgeError;
use super::{ReviewType, WebhookResponse, media_type, schema};
use crate::record::{Cause, Detail};
use crate::util::text::lossy;
use crate::util::units::show_size;
use crate::yaml;

/// A larger answer is passed on without a verdict.
const MAX_ANSWER_BYTES: usize = 32 << 20;
/// The same limit for text that is not valid JSON as it stands, which takes many times its size to
/// read.
const MAX_NON_JSON_BYTES: usize = 512 << 10;
/// The memory that an answer in YAML may take once its aliases are expanded.
const MAX_YAML_VALUES: usize = 16 << 20;

/// The body without its gzip encoding.
pub fn inflated(answer: &WebhookResponse) -> Result<Cow<'_, [u8]>, JudgeError> {
    if !answer.gzip || answer.body.is_empty() {
        return Ok(Cow::Borrowed(&answer.body));
    }
    let stream = || {
        flate2::read::MultiGzDecoder::new(answer.body.as_ref()).take(MAX_ANSWER_BYTES as u64 + 1)
    };
    let broken = |error| {
        undecodable(format!(
            "the answer is labelled gzip but does not inflate: {error}"
        ))
    };
    // Measured first, so that a bomb costs no memory.
    let size = std::io::copy(&mut stream(), &mut std::io::sink()).map_err(broken)?;
    if size > MAX_ANSWER_BYTES as u64 {
        return Err(JudgeError::NotJudged(format!(
            "it inflates to more than {}",
            show_size(MAX_ANSWER_BYTES as u64)
        )));
    }
    let mut body = Vec::with_capacity(size as usize);
    stream().read_to_end(&mut body).map_err(broken)?;
    Ok(Cow::Owned(body))
}

/// The body as JSON. The apiserver ignores Content-Type: what starts with a brace is JSON, and the
/// rest is YAML.
pub fn json_text<'a>(answer: &WebhookResponse, body: &'a [u8]) -> Result<Cow<'a, str>, JudgeError> {
    if let Some(header) = answer
        .content_type
        .as_deref()
        .filter(|header| !header.is_empty())
        && !media_type::parses(header)
    {
        let detail = Detail::from("the Content-Type ").quoted(header);
        return Err(undecodable(detail.then(" does not parse")));
    }
    if body.is_empty() {
        return Err(undecodable(format!(
            "the answer is HTTP {} with an empty body",
            answer.status
        )));
    }
    if body.starts_with(b"k8s\0") {
        return Err(JudgeError::NotJudged("it is protobuf".into()));
    }
    let is_json = || body.trim_ascii_start().starts_with(b"{") && str::from_utf8(body).is_ok();
    if body.len() > MAX_ANSWER_BYTES {
        return Err(JudgeError::NotJudged(format!(
            "it is larger than {}",
            show_size(MAX_ANSWER_BYTES as u64)
        )));
    } else if body.len() > MAX_NON_JSON_BYTES && !is_json() {
        let limit = show_size(MAX_NON_JSON_BYTES as u64);
        return Err(JudgeError::NotJudged(format!(
            "it is larger than {limit}, and is not JSON in valid UTF-8"
        )));
    }
    let text = lossy(body);
    if text.trim_start().starts_with('{') {
        return Ok(text);
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(body);
    let is_binary = |c: char| c.is_control() && !matches!(c, '\t' | '\n' | '\r' | '\u{85}');
    if is_malformed || text.contains(is_binary) {
        return Err(undecodable("the answer is neither JSON nor text"));
    }
    match yaml::first_document(&text, MAX_YAML_VALUES) {
        Ok(value) => Ok(value.to_string().into()),
        Err(yaml::Error::Syntax(_) | yaml::Error::At { .. }) => {
            Err(undecodable("the answer is neither JSON nor YAML"))
        }
        Err(error) => Err(JudgeError::NotJudged(format!("it is YAML, and {error}"))),
    }
}

/// An answer that Go would decode as a review of the type that was sent.
pub struct DecodedAnswer<'a> {
    /// Each `response` since the last null one. Go merges repeated objects.
    pub responses: Vec<RawJson<'a>>,
    api_version: Cow<'a, str>,
    kind: Cow<'a, str>,
    sent: ReviewType,
}

impl<'a> DecodedAnswer<'a> {
    pub fn decode(text: &'a str, sent: ReviewType) -> Result<Self, JudgeError> {
        let body = RawJson::parse(text)
            .map_err(|why| undecodable(format!("the answer is not valid JSON: {why}")))?;
        if !body.is_object() && !body.is_null() {
            return Err(undecodable(format!(
                "the answer is {}, not a review",
                body.type_name()
            )));
        }
        let mut decoded = Self {
            responses: Vec::new(),
            api_version: "".into(),
            kind: "".into(),
            sent,
        };
        // The decoder is chosen by these two keys in any case, and then reads only the exact ones.
        let (mut any_version, mut any_kind) = (Cow::from(""), Cow::from(""));
        let mut mistyped = None;
        body.each_member(|key, value| {
            let (name, loose, exact) = match key {
                "response" if value.is_null() => return decoded.responses.clear(),
                "response" => return decoded.responses.push(value),
                _ if key.eq_ignore_ascii_case("kind") => ("kind", &mut any_kind, &mut decoded.kind),
                _ if key.eq_ignore_ascii_case("apiVersion") => {
                    ("apiVersion", &mut any_version, &mut decoded.api_version)
                }
                _ => return,
            };
            match value.string() {
                Some(text) if key == name => (*loose, *exact) = (text.clone(), text),
                Some(text) => *loose = text,
                None if value.is_null() => {}
                None => mistyped = Some(format!("{name} is {}, not a string", value.type_name())),
            }
        });
        if let Some(problem) = mistyped {
            return Err(undecodable(format!("the answer's {problem}")));
        }
        let version_fits = match any_version.split_once('/') {
            None => any_version.is_empty(),
            Some(("", "")) => true,
            Some((group, version)) => {
                group == sent.group() && (version.is_empty() || version == sent.version())
            }
        };
        if !version_fits || !(any_kind.is_empty() || any_kind == sent.kind()) {
            return Err(wrong_type(sent, &any_version, &any_kind));
        }
        schema::check(sent, body)
            .map_err(|problem| undecodable(format!("the answer's {problem}")))?;
        Ok(decoded)
    }

    pub fn require_response(&self) -> Result<(), JudgeError> {
        if self.responses.is_empty() {
            return Err(Cause::MissingResponse
                .because("the answer has no `response`")
                .into());
        }
        Ok(())
    }

    /// v1 demands both keys; v1beta1 lets them be absent.
    pub fn require_type(&self) -> Result<(), JudgeError> {
        if self.sent.beta || ReviewType::named(&self.api_version, &self.kind) == Some(self.sent) {
            return Ok(());
        }
        Err(wrong_type(self.sent, &self.api_version, &self.kind))
    }

    /// v1 demands the request's uid back, and v1beta1 does not.
    pub fn require_uid(&self, sent: Option<&str>, answered: &str) -> Result<(), JudgeError> {
        let sent = sent.unwrap_or_default();
        if self.sent.beta || sent == answered {
            return Ok(());
        }
        let ours = format!("the request's uid was {sent:?}, but the answer's is ");
        let detail = Detail::from(ours).quoted(answered);
        Err(Cause::UidMismatch.quoting(detail).into())
    }
}

/// The fields of a `metav1.ResultStatus` that matter here.
#[derive(Default)]
pub struct ResultStatus<'a> {
    pub status: Cow<'a, str>,
    pub message: Cow<'a, str>,
    pub reason: Cow<'a, str>,
    pub code: Option<i32>,
}

impl<'a> ResultStatus<'a> {
    /// Reads one object over the earlier ones, as Go does with a repeated key.
    pub fn merge(&mut self, object: RawJson<'a>) {
        object.each_member(|key, value| match (key, value.string()) {
            ("status", Some(text)) => self.status = text,
            ("message", Some(text)) => self.message = text,
            ("reason", Some(text)) => self.reason = text,
            ("code", _) => self.code = value.literal().or(self.code),
            _ => {}
        });
    }

    /// What the apiserver shows the user.
    pub fn text(&self) -> Option<&str> {
        [&*self.message, &*self.reason]
            .into_iter()
            .find(|text| !text.is_empty())
    }
}

fn undecodable(detail: impl Into<Detail>) -> JudgeError {
    Cause::UndecodableReview.quoting(detail).into()
}

fn wrong_type(sent: ReviewType, api_version: &str, kind: &str) -> JudgeError {
    let ours = format!(
        "the request's apiVersion and kind were \"{}/{}\" and {:?}, but the answer's are ",
        sent.group(),
        sent.version(),
        sent.kind(),
    );
    let detail = Detail::from(ours)
        .quoted(api_version)
        .then(" and ")
        .quoted(kind);
    Cause::WrongReviewType.quoting(detail).into()
}
