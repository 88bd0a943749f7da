//! Reads a review's identity from a body that arrives in pieces, without holding the body.

use super::credentials::holds_credentials;
use super::{ReviewSummary, ReviewType, go_json};
use crate::record::MAX_NAME;
use crate::util::text::capped;

/// Enough of the body's end to hold `dryRun` and the `options` after it.
const TAIL: usize = 2048;
/// An escape takes up to six bytes for each byte of a name.
const MAX_TOKEN: usize = 6 * MAX_NAME + 12;
const USUAL_TOKEN: usize = 96;

/// The containers that hold something the record needs. All others are skipped.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Root,
    Request,
    Kind,
    Resource,
    UserInfo,
    Object,
    Metadata,
    Objects,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Structure,
    String,
    Escape,
    /// All is known but `dryRun`, which the apiserver writes after both objects.
    Coasting,
    Done,
}

#[derive(Default)]
pub struct ReviewScanner {
    state: State,
    places: Vec<Place>,
    skipped_depth: usize,
    in_value: bool,
    key: Vec<u8>,
    token: Vec<u8>,
    api_version: Option<String>,
    kind: Option<String>,
    has_request: bool,
    has_request_kind: bool,
    has_whitespace: bool,
    holds_credentials: bool,
    object_at: Option<usize>,
    object_name: Option<String>,
    generate_name: Option<String>,
    review: ReviewSummary,
}

impl ReviewScanner {
    pub fn read(body: &[u8]) -> ReviewSummary {
        let mut scanner = Self::default();
        scanner.feed(body);
        scanner.finish()
    }

    pub fn feed(&mut self, mut bytes: &[u8]) {
        self.review.request.bytes += bytes.len() as u64;
        while !bytes.is_empty() {
            let used = match self.state {
                State::Done => return,
                State::Coasting => return self.keep_tail(bytes),
                State::String => self.string(bytes),
                State::Escape => {
                    self.collect(&bytes[..1]);
                    self.state = State::String;
                    1
                }
                State::Structure if self.skipped_depth > 0 => self.skip(bytes),
                State::Structure => {
                    let position = self.review.request.bytes as usize - bytes.len();
                    self.structure(bytes[0], position);
                    1
                }
            };
            bytes = &bytes[used..];
        }
    }

    /// Whether judging the answer can do without the body, unless the answer holds a patch.
    pub fn is_plain_admission(&self) -> bool {
        self.state == State::Coasting && !self.holds_credentials
    }

    pub fn finish(mut self) -> ReviewSummary {
        if self.state == State::Coasting {
            self.review.request.dry_run = dry_run_in(&self.token).or(self.review.request.dry_run);
        }
        let review_type = self.review_type();
        let mut review = self.review;
        if review_type.is_none() {
            let bytes = review.request.bytes;
            review = ReviewSummary::default();
            review.request.bytes = bytes;
            return review;
        }
        review.review_type = review_type;
        review.is_cut_short = !matches!(self.state, State::Done | State::Coasting);
        let request = &mut review.request;
        request.name = request
            .name
            .take()
            .or(self.object_name)
            .or(self.generate_name);
        if let Some((group, version)) = review
            .desired_api_version
            .as_ref()
            .and_then(|v| v.split_once('/'))
        {
            (request.group, request.version) = (Some(group.to_owned()), Some(version.to_owned()));
        }
        review
    }

    fn review_type(&self) -> Option<ReviewType> {
        ReviewType::named(self.api_version.as_ref()?, self.kind.as_ref()?)
            .filter(|_| self.has_request)
    }

    fn skip(&mut self, bytes: &[u8]) -> usize {
        for (at, byte) in bytes.iter().enumerate() {
            match byte {
                b'"' => self.state = State::String,
                b'{' | b'[' => self.skipped_depth += 1,
                b'}' | b']' => self.skipped_depth -= 1,
                _ => continue,
            }
            return at + 1;
        }
        bytes.len()
    }

    fn string(&mut self, bytes: &[u8]) -> usize {
        let Some(at) = memchr::memchr2(b'"', b'\\', bytes) else {
            self.collect(bytes);
            return bytes.len();
        };
        if bytes[at] == b'\\' {
            self.collect(&bytes[..=at]);
            self.state = State::Escape;
            return at + 1;
        }
        self.collect(&bytes[..at]);
        self.state = State::Structure;
        if self.skipped_depth == 0 {
            if self.in_value {
                self.value();
            } else {
                std::mem::swap(&mut self.key, &mut self.token);
            }
            self.token.clear();
        }
        at + 1
    }

    fn collect(&mut self, bytes: &[u8]) {
        if self.skipped_depth == 0 {
            let room = MAX_TOKEN.saturating_sub(self.token.len());
            self.token
                .extend_from_slice(&bytes[..bytes.len().min(room)]);
        }
    }

    fn structure(&mut self, byte: u8, position: usize) {
        match (byte, self.places.last()) {
            (b' ' | b'\t' | b'\r' | b'\n', _) => self.has_whitespace = true,
            (b'{', None) => {
                self.places.push(Place::Root);
                (self.key, self.token) = (
                    Vec::with_capacity(USUAL_TOKEN),
                    Vec::with_capacity(USUAL_TOKEN),
                );
            }
            (_, None) => self.state = State::Done,
            (b'"', _) => self.state = State::String,
            (b':', _) => self.in_value = true,
            (b',', _) => self.in_value = false,
            (b'{' | b'[', Some(&place)) => self.open(place, byte == b'{', position),
            (b'}' | b']', _) => {
                self.places.pop();
                if self.places.is_empty() {
                    self.state = State::Done;
                }
            }
            (b't' | b'f', Some(Place::Request)) if self.in_value && self.key == b"dryRun" => {
                self.review.request.dry_run = Some(byte == b't');
            }
            _ => {}
        }
    }

    fn open(&mut self, parent: Place, is_object: bool, position: usize) {
        let place = match (parent, self.key.as_slice(), is_object) {
            (Place::Objects, ..) => {
                let count = self.review.request.objects.get_or_insert(0);
                *count += 1;
                (*count == 1 && is_object).then_some(Place::Object)
            }
            (Place::Root, b"request", true) => {
                self.has_request = true;
                Some(Place::Request)
            }
            (Place::Request, b"kind", true) => Some(Place::Kind),
            (Place::Request, b"resource", true) => Some(Place::Resource),
            (Place::Request, b"userInfo", true) => Some(Place::UserInfo),
            (Place::Request, b"requestKind", true) => {
                self.has_request_kind = true;
                None
            }
            (Place::Request, key @ (b"object" | b"oldObject"), true) => {
                if key == b"object" {
                    (self.review.has_object, self.object_at) = (true, Some(position));
                }
                Some(Place::Object)
            }
            (Place::Request, b"objects", false) => {
                self.review.request.objects = Some(0);
                Some(Place::Objects)
            }
            (Place::Object, b"metadata", true) => Some(Place::Metadata),
            _ => None,
        };
        match place {
            Some(place) => self.places.push(place),
            None => self.skipped_depth = 1,
        }
        self.in_value = false;
        if place == Some(Place::Object) {
            self.coast_if_all_is_known();
        }
    }

    fn value(&mut self) {
        let request = &mut self.review.request;
        let converting = request.objects.is_some();
        let slot = match (self.places.last(), self.key.as_slice()) {
            (Some(Place::Root), b"apiVersion") => &mut self.api_version,
            (Some(Place::Root), b"kind") => &mut self.kind,
            (Some(Place::Request), b"uid") => &mut request.uid,
            (Some(Place::Request), b"operation") => &mut request.operation,
            (Some(Place::Request), b"subResource") => &mut request.subresource,
            (Some(Place::Request), b"name") => &mut request.name,
            (Some(Place::Request), b"namespace") => &mut request.namespace,
            (Some(Place::Request), b"desiredAPIVersion") => &mut self.review.desired_api_version,
            (Some(Place::Kind), b"group") => &mut request.group,
            (Some(Place::Kind), b"version") => &mut request.version,
            (Some(Place::Kind), b"kind") => &mut request.kind,
            (Some(Place::Resource), b"resource") => &mut request.resource,
            (Some(Place::UserInfo), b"username") => &mut request.user,
            (Some(Place::Object), b"kind") if converting => &mut request.kind,
            (Some(Place::Metadata), b"namespace") if converting => &mut request.namespace,
            (Some(Place::Metadata), b"name") => &mut self.object_name,
            (Some(Place::Metadata), b"generateName") => &mut self.generate_name,
            _ => return,
        };
        // The core group is the one name that is rightly empty.
        if !self.token.is_empty() || self.key == b"group" {
            *slot = Some(capped(&go_json::unescape(&self.token), MAX_NAME));
        }
        // A DELETE always has a name, which a custom resource lists after its `generateName`.
        if self.places.last() == Some(&Place::Metadata)
            && (self.review.has_object || self.key == b"name")
        {
            self.coast_if_all_is_known();
        }
    }

    /// Skipping through JSON costs as much as forwarding it, so a body in the apiserver's own
    /// layout is read only up to the object's name. Any other layout is read to its end.
    fn coast_if_all_is_known(&mut self) {
        let request = &self.review.request;
        let named =
            request.name.is_some() || self.object_name.is_some() || self.generate_name.is_some();
        let head = [
            &request.uid,
            &request.kind,
            &request.resource,
            &request.operation,
            &request.user,
        ];
        let object_is_known =
            self.review.has_object || request.operation.as_deref() == Some("DELETE");
        let apiserver_layout = self.has_request_kind && !self.has_whitespace;
        if apiserver_layout
            && named
            && object_is_known
            && head.iter().all(|field| field.is_some())
            && self.review_type().is_some_and(|review| !review.conversion)
        {
            self.holds_credentials = holds_credentials(request);
            self.review.object_at = self.object_at;
            self.state = State::Coasting;
            self.token.clear();
        }
    }

    fn keep_tail(&mut self, bytes: &[u8]) {
        let fresh = &bytes[bytes.len().saturating_sub(TAIL)..];
        let excess = (self.token.len() + fresh.len()).saturating_sub(TAIL);
        self.token.drain(..excess);
        self.token.extend_from_slice(fresh);
    }
}

/// Finds the `dryRun` that exactly two closing braces follow, which makes it the request's own
/// and not one in `options` or in the object.
fn dry_run_in(tail: &[u8]) -> Option<bool> {
    const KEY: &[u8] = b",\"dryRun\":";
    memchr::memrchr_iter(b',', tail).find_map(|at| {
        let rest = tail[at..].strip_prefix(KEY)?;
        let flag = rest.starts_with(b"true");
        let is_boolean = flag || rest.starts_with(b"false");
        (is_boolean && go_json::depths(rest).last() == Some(-2)).then_some(flag)
    })
}

#[cfg(test)]
#[path = "scan_tests.rs"]
mod tests;
