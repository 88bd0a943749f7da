//! A capture's table of contents. The calls themselves stay in the file until they are sent.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use crate::capture::{Bookmark, CaptureReader, CapturedCall};
use crate::load::LoadTarget;

/// A capture with more calls is refused, since its index is held in memory.
const MAX_CALLS: usize = 2_000_000;

/// Where each call of a capture is in the file, and which endpoint it went to.
pub struct CaptureIndex {
    reader: CaptureReader,
    calls: Vec<(Rc<CapturedEndpoint>, Bookmark)>,
    /// The size of the longest line, which is roughly that of the largest request.
    pub longest_line: usize,
}

/// The webhooks and the path that a call was captured on.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CapturedEndpoint {
    /// The names, with commas between them.
    webhooks: String,
    path: String,
}

impl CaptureIndex {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_up_to(path, MAX_CALLS)
    }

    fn read_up_to(path: &Path, most_calls: usize) -> Result<Self> {
        let name = path.display();
        let mut reader = CaptureReader::open(path)?.with_context(|| {
            format!(
                "{name} is not a capture; make one with `proxy --capture` or `attach --capture`"
            )
        })?;
        let (mut calls, mut endpoints, mut longest_line) = (Vec::new(), BTreeSet::new(), 0);
        while let Some((call, bookmark)) = reader.next_with_bookmark()? {
            ensure!(
                calls.len() < most_calls,
                "{name} is over the limit of {most_calls} calls; take its start with `head`"
            );
            ensure!(
                call.request["request"].is_object(),
                "{name}: the review of call {} has no `request`; take that line out",
                calls.len() + 1
            );
            let endpoint = Rc::new(CapturedEndpoint {
                webhooks: call.webhook.unwrap_or_default(),
                path: call.path,
            });
            let endpoint = endpoints.get(&endpoint).cloned().unwrap_or(endpoint);
            endpoints.insert(Rc::clone(&endpoint));
            longest_line = longest_line.max(bookmark.length());
            calls.push((endpoint, bookmark));
        }
        reader.warn_of_skipped();
        Ok(Self {
            reader,
            calls,
            longest_line,
        })
    }

    pub fn count(&self) -> usize {
        self.calls.len()
    }

    pub fn call(&self, index: usize) -> Result<CapturedCall> {
        self.reader.call_at(&self.calls[index].1)
    }

    /// The indexes of the calls to send. A live webhook gets only its own, as far as the capture
    /// tells them apart.
    pub fn calls_for(&self, target: &LoadTarget) -> Vec<usize> {
        let endpoints = || self.calls.iter().map(|(endpoint, _)| endpoint);
        let has_one_path = endpoints().all(|endpoint| endpoint.path == self.calls[0].0.path);
        let is_own = |endpoint: &CapturedEndpoint| {
            target.webhook.as_ref().is_none_or(|webhook| {
                has_one_path
                    || endpoint.path == target.path
                    || endpoint
                        .webhooks
                        .split(',')
                        .any(|name| name == webhook.name)
            })
        };
        let own = endpoints()
            .enumerate()
            .filter(|(_, endpoint)| is_own(endpoint));
        own.map(|(index, _)| index).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capture_is_read_up_to_the_limit_on_calls_and_refused_past_it() {
        let call = serde_json::json!({
            "time": "2026-12-25T08:17:55Z", "path": "/", "latency_ms": 1, "redacted": false,
            "request": {"request": {}}, "answer": {},
        });
        let call = &call.to_string();
        let lines = [r#"{"webhook_tap_capture":1}"#, call, call, call, ""];
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, lines.join("\n")).unwrap();
        assert_eq!(CaptureIndex::read_up_to(file.path(), 3).unwrap().count(), 3);
        let refusal = CaptureIndex::read_up_to(file.path(), 2)
            .err()
            .unwrap()
            .to_string();
        assert!(refusal.contains("over the limit of 2 calls"), "{refusal}");
    }
}
