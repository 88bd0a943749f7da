//! Things that webhooks do, each with the word that its record must have. They are played through
//! the proxy alone, and against a real apiserver with and without it.

mod answers;
mod certificates;
pub mod openssl;
mod patches;
mod transport;

use std::any::Any;
use std::sync::Arc;

use crate::support::SERVICE;
use crate::support::http::{Message, with_length};
use crate::support::pki::{CA, SERVING};
use crate::support::proxy::Builder;
use crate::support::webhook::{Act, OK_JSON, Webhook};

/// A webhook that is listening, or failing to.
pub struct RunningWebhook {
    pub port: u16,
    /// Empty for the system's roots.
    pub bundle: String,
    _alive: Box<dyn Any + Send + Sync>,
}

impl RunningWebhook {
    fn new(port: u16, alive: impl Any + Send + Sync) -> Self {
        Self {
            port,
            bundle: CA.chain.clone(),
            _alive: Box::new(alive),
        }
    }

    fn of(webhook: Webhook) -> Self {
        Self::new(webhook.port, webhook)
    }
}

/// One thing that a webhook may do, and what its record must then say.
#[derive(Clone)]
pub struct Behaviour {
    pub id: String,
    /// The outcome, or the cause of a failure.
    pub word: &'static str,
    /// Text that the record must hold.
    pub evidence: &'static [&'static str],
    pub mutating: bool,
    pub beta: bool,
    pub delete: bool,
    pub timeout_seconds: u32,
    /// The apiserver accepts it, and the proxy says that it cannot.
    pub unsupported_by_proxy: bool,
    /// It takes the apiserver's redirects or retries to show it.
    pub many_calls: bool,
    start: Arc<dyn Fn() -> RunningWebhook + Send + Sync>,
}

impl Behaviour {
    fn new(
        id: &str,
        word: &'static str,
        start: impl Fn() -> RunningWebhook + Send + Sync + 'static,
    ) -> Self {
        let timeout_seconds = if word.ends_with("timeout") { 3 } else { 30 };
        let (id, start) = (id.to_owned(), Arc::new(start));
        Self {
            id,
            word,
            evidence: &[],
            mutating: false,
            beta: false,
            delete: false,
            timeout_seconds,
            unsupported_by_proxy: false,
            many_calls: false,
            start,
        }
    }

    fn acting(
        id: &str,
        word: &'static str,
        script: impl Fn(&Message) -> Vec<Act> + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::new(id, word, move || {
            RunningWebhook::of(Webhook::start(script.clone()))
        })
    }

    /// Answers with this head and body. See `fill` for the body's placeholders.
    fn answering(id: &str, word: &'static str, head: &str, body: impl Into<Vec<u8>>) -> Self {
        let (head, body) = (head.to_owned(), body.into());
        Self::acting(id, word, move |request| {
            vec![Act::Send(with_length(&head, &fill(&body, request)))]
        })
    }

    fn body(id: &str, word: &'static str, body: impl Into<Vec<u8>>) -> Self {
        Self::answering(id, word, OK_JSON, body)
    }

    /// A well-formed review whose response has the right uid and these members.
    fn response(id: &str, word: &'static str, members: &str) -> Self {
        Self::body(
            id,
            word,
            format!(r#"{{$TYPE,"response":{{"uid":"$UID",{members}}}}}"#),
        )
    }

    fn showing(self, evidence: &'static [&'static str]) -> Self {
        Self { evidence, ..self }
    }

    fn mutating(self) -> Self {
        Self {
            mutating: true,
            ..self
        }
    }

    fn beta(self) -> Self {
        Self { beta: true, ..self }
    }

    pub fn start(&self) -> RunningWebhook {
        (self.start)()
    }

    pub fn kind(&self) -> &'static str {
        if self.mutating {
            "mutating"
        } else {
            "validating"
        }
    }

    /// A proxy that knows `/fail` and `/ignore` by those policies.
    pub fn proxy(&self, webhook: &RunningWebhook) -> Builder {
        let mut builder =
            Builder::bare(&format!("https://127.0.0.1:{}", webhook.port)).serving(&SERVING);
        builder = match webhook.bundle.as_str() {
            "" => builder.args(&["--upstream-server-name", SERVICE]),
            bundle => builder.trusting(bundle),
        };
        for policy in ["fail", "ignore"] {
            builder = builder.args(&[
                "--webhook",
                &format!(
                    "name={},path=/{policy},type={},failure-policy={policy}",
                    self.id,
                    self.kind()
                ),
            ]);
        }
        builder
    }

    pub fn check_record(&self, record: &serde_json::Value) -> Result<(), String> {
        let text = record.to_string();
        let is_right = crate::support::proxy::word(record) == self.word
            && self.evidence.iter().all(|part| text.contains(part));
        if is_right {
            Ok(())
        } else {
            Err(format!(
                "{}: wanted {} with {:?}, got {text}",
                self.id, self.word, self.evidence
            ))
        }
    }
}

/// The template of an answer that allows.
pub const ALLOW: &str = r#"{$TYPE,"response":{"uid":"$UID","allowed":true}}"#;

/// Replaces `$UID`, `$TYPE` (the request's apiVersion and kind) and `$FF` (that byte).
fn fill(template: &[u8], request: &Message) -> Vec<u8> {
    let review = request.json();
    let text = String::from_utf8_lossy(template)
        .replace(
            "$UID",
            review["request"]["uid"].as_str().unwrap_or_default(),
        )
        .replace(
            "$TYPE",
            &format!(
                r#""apiVersion":{},"kind":{}"#,
                review["apiVersion"], review["kind"]
            ),
        );
    text.split("$FF")
        .map(str::as_bytes)
        .collect::<Vec<_>>()
        .join(&0xff)
}

/// All but those that need OpenSSL.
pub fn all() -> Vec<Behaviour> {
    [
        transport::all(),
        certificates::all(),
        answers::all(),
        patches::all(),
    ]
    .concat()
}
