//! A capture's table of contents. The calls themselves stay in the file until they are sent.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use crate::capture::{Bookmark, CaptureReader, CapturedCall};
use crate::load::destination::Destination;

const MOST_CALLS: usize = 2_000_000;

pub struct Captured {
    reader: CaptureReader,
    calls: Vec<(Rc<Route>, Bookmark)>,
    /// The size of the longest request, roughly.
    pub largest: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Route {
    /// With commas between them.
    webhooks: String,
    path: String,
}

impl Captured {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_up_to(path, MOST_CALLS)
    }

    fn read_up_to(path: &Path, most_calls: usize) -> Result<Self> {
        let name = path.display();
        let mut reader = CaptureReader::open(path)?.with_context(|| {
            format!(
                "{name} is not a capture; make one with `proxy --capture` or `attach --capture`"
            )
        })?;
        let (mut calls, mut routes, mut largest) = (Vec::new(), BTreeSet::new(), 0);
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
            let route = Rc::new(Route {
                webhooks: call.webhook.unwrap_or_default(),
                path: call.path,
            });
            let route = routes.get(&route).cloned().unwrap_or(route);
            routes.insert(Rc::clone(&route));
            largest = largest.max(bookmark.length());
            calls.push((route, bookmark));
        }
        reader.warn_of_skipped();
        Ok(Self {
            reader,
            calls,
            largest,
        })
    }

    pub fn count(&self) -> usize {
        self.calls.len()
    }

    pub fn call(&self, place: usize) -> Result<CapturedCall> {
        self.reader.call_at(&self.calls[place].1)
    }

    /// A live webhook gets only its own calls, as far as the capture tells them apart.
    pub fn places_for(&self, destination: &Destination) -> Vec<usize> {
        let routes = || self.calls.iter().map(|(route, _)| route);
        let has_one_path = routes().all(|route| route.path == self.calls[0].0.path);
        let is_own = |route: &Route| {
            destination.webhook.as_ref().is_none_or(|webhook| {
                has_one_path
                    || route.path == destination.path
                    || route.webhooks.split(',').any(|name| name == webhook.name)
            })
        };
        let own = routes().enumerate().filter(|(_, route)| is_own(route));
        own.map(|(place, _)| place).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capture_is_read_up_to_the_limit_on_calls_and_refused_past_it() {
        let call = r#"{"time":"2026-12-25T08:17:55Z","path":"/","latency_ms":1,"redacted":false,"request":{"request":{}},"answer":{}}"#;
        let lines = [r#"{"webhook_tap_capture":1}"#, call, call, call, ""];
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, lines.join("\n")).unwrap();
        assert_eq!(Captured::read_up_to(file.path(), 3).unwrap().count(), 3);
        let refusal = Captured::read_up_to(file.path(), 2)
            .err()
            .unwrap()
            .to_string();
        assert!(refusal.contains("over the limit of 2 calls"), "{refusal}");
    }
}
