//! One dry run through the rig, and what came of it.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::temporary_webhooks::{LABEL, Part, Rig};
use super::request::{Answer, Subject};
use super::cel::{read_object, told};
use crate::cluster::Cluster;
use crate::webhooks::dry_run::without_bookkeeping;

const PAUSE: Duration = Duration::from_millis(100);

/// Why the steps cannot be followed any further.
pub enum Stop {
    /// The dry run went past the rig: a webhook removed the label, or the rig is not in force.
    Missed,
    Blind(String),
    Broken(anyhow::Error),
}

impl From<anyhow::Error> for Stop {
    fn from(error: anyhow::Error) -> Self {
        Self::Broken(error)
    }
}

pub enum Seen {
    Object(Value),
    /// The webhook's rules and selectors match. The text has the values of its conditions.
    Gate(String),
    /// By the copy that was asked for.
    Refusal(String),
}

pub struct Sight {
    pub seen: Seen,
    pub warnings: Vec<String>,
    pub took_ms: f64,
}

#[derive(Clone, Copy)]
pub struct Sender<'a> {
    pub cluster: &'a Cluster,
    pub rig: &'a Rig,
    pub subject: &'a Subject,
}

impl Sender<'_> {
    pub async fn send(&self, object: &Value, parts: &[Part]) -> anyhow::Result<Answer> {
        let mut object = object.clone();
        let labels = &object["metadata"]["labels"];
        if self.rig.is_labelled && (labels.is_object() || labels.is_null()) {
            object["metadata"]["labels"][LABEL] = self.rig.session.as_str().into();
        }
        let manager = self.rig.manager(parts);
        self.subject.send(self.cluster, &object, &manager).await
    }

    /// Sends `object` through the copies of `replay`, and then `part`. It is tried again until
    /// `patience` is over, and at least once, since each apiserver learns of the rig in its own time.
    pub async fn look(
        &self,
        object: &Value,
        replay: &[Part],
        part: Option<Part>,
        patience: Duration,
    ) -> Result<Sight, Stop> {
        let parts = [replay, part.as_slice(), &[Part::Witness]].concat();
        let (start, mut is_repeat) = (Instant::now(), false);
        loop {
            let answer = self.send(object, &parts).await?;
            match self.read(&answer, replay, part) {
                Ok(seen) => {
                    return Ok(Sight {
                        seen,
                        warnings: answer.warnings,
                        took_ms: answer.took_ms,
                    });
                }
                Err(stop) if is_repeat && start.elapsed() >= patience => return Err(stop),
                Err(stop @ Stop::Blind(_)) if is_repeat => return Err(stop),
                Err(_) => is_repeat = true,
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    fn read(&self, answer: &Answer, replay: &[Part], part: Option<Part>) -> Result<Seen, Stop> {
        let Err(error) = &answer.result else {
            return Err(Stop::Missed);
        };
        let refusal = &error.message;
        let names = |part: &Part| refusal.contains(&format!("\"{}\"", part.webhook_name()));
        if let Some(object) = witnessed(refusal, Part::Witness) {
            return object.map(Seen::Object);
        }
        match part {
            Some(gate @ Part::Gate(_)) if told(refusal, &gate.tag(0)).is_some() => {
                Ok(Seen::Gate(refusal.clone()))
            }
            Some(copy) if names(&copy) => Ok(Seen::Refusal(refusal.clone())),
            _ if replay.iter().any(names) => Err(Stop::Blind(
                "a mutating webhook that had answered well then refused the same object".into(),
            )),
            // The error for a patch that does not apply names nobody. If a label can have been
            // lost, it may be that of a real webhook further on.
            Some(Part::Copy(_) | Part::SecondCopy(_))
                if error.code == Some(500)
                    && !self.rig.is_labelled
                    && !refusal.contains("webhook \"") =>
            {
                Ok(Seen::Refusal(refusal.clone()))
            }
            _ => Err(Stop::Missed),
        }
    }
}

/// The object that this witness told of, if the refusal is its own.
pub fn witnessed(refusal: &str, witness: Part) -> Option<Result<Value, Stop>> {
    let object = told(refusal, &witness.tag(0))?
        .and_then(|text| read_object(text).ok_or("its text could not be read"));
    let without_label = |mut object: Value| {
        if let Some(labels) = object["metadata"]["labels"].as_object_mut() {
            labels.shift_remove(LABEL);
            if labels.is_empty() {
                object["metadata"]["labels"] = Value::Null;
            }
        }
        without_bookkeeping(object)
    };
    let blind = |why| {
        Stop::Blind(format!(
            "the apiserver could not show the object, which may be too large: {why}"
        ))
    };
    Some(object.map(without_label).map_err(blind))
}
