//! The cause of a failed call, from the apiserver's words for it.

use std::collections::HashMap;
use std::sync::Arc;

use crate::explain::{CallErrorKind, Refusal, diagnose};
use crate::record::{Cause, MAX_MESSAGE};
use crate::util::text::capped;

/// How many different errors are remembered.
const MAX_REMEMBERED: usize = 4096;

/// Why a call failed.
#[derive(Clone)]
pub struct CallFailure {
    pub cause: Option<Cause>,
    /// The apiserver's error, unless it may quote what the webhook answered.
    pub error: Option<Arc<str>>,
}

/// Reads errors, and remembers them, since an outage repeats a few very often.
#[derive(Default)]
pub struct FailureReader(HashMap<String, CallFailure>);

impl FailureReader {
    pub fn read(&mut self, message: &str) -> CallFailure {
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE)];
        if let Some(known) = self.0.get(message) {
            return known.clone();
        }
        if self.0.len() == MAX_REMEMBERED {
            self.0.clear();
        }
        let failure = failure_of(message);
        self.0.insert(message.into(), failure.clone());
        failure
    }
}

fn failure_of(message: &str) -> CallFailure {
    let error = Refusal::quoted_in(message).call_error();
    let likeliest = || {
        let diagnosis = diagnose(message).into_iter().next()?;
        // What is left, such as a missing Service, kept the call from connecting.
        let otherwise = diagnosis.causes.first().map(|_| Cause::ConnectFailed);
        diagnosis.cause_of_call().or(otherwise)
    };
    let cause = match error.map(|error| error.kind) {
        Some(CallErrorKind::Proxy(cause)) => Some(cause),
        Some(CallErrorKind::Timeout) => Some(Cause::Timeout),
        Some(CallErrorKind::NoEndpoints) => Some(Cause::ConnectFailed),
        _ => likeliest(),
    };
    let is_before_an_answer = cause == Some(Cause::ConnectFailed);
    let error = error.filter(|error| is_before_an_answer || !error.was_answered());
    CallFailure {
        cause,
        error: error.map(|error| capped(error.text, MAX_MESSAGE).into()),
    }
}
