//! Reads a review's identity from a body that arrives in pieces, without holding the body.

use super::credentials::holds_credentials;
use super::json_skip::find_quote_or_backslash;
use super::{ReviewSummary, ReviewType, go_json};
use crate::record::MAX_NAME;
use crate::util::text::capped;

/// How much of the body's end is kept: enough to hold `dryRun` and the `options` after it.
const TAIL_BYTES: usize = 2048;
/// The most that is kept of one string. An escape takes up to six bytes for each byte of a name.
const MAX_TOKEN: usize = 6 * MAX_NAME + 12;
/// The size that the buffers for strings start with.
const USUAL_TOKEN: usize = 96;

/// A JSON object or list of the review that holds something the record needs. All others are
/// skipped.
#[derive(Clone, Copy, PartialEq)]
enum ReviewSection {
    Root,
    Request,
    Kind,
    Resource,
    UserInfo,
    Object,
    Metadata,
    Objects,
}

/// What the next byte of the body is part of.
#[derive(Clone, Copy, Default, PartialEq)]
enum ScanState {
    #[default]
    Structure,
    String,
    Escape,
    /// All is known but `dryRun`, which the apiserver writes after both objects.
    KeepingTail,
    Done,
}

/// Makes a `ReviewSummary` from a request body, as its pieces pass.
#[derive(Default)]
pub struct ReviewScanner {
    state: ScanState,
    containers: Vec<ReviewSection>,
    /// How many containers that are being skipped surround the next byte.
    skipped_depth: usize,
    /// Whether a colon has been passed, so that the next string is no key.
    in_value: bool,
    key: Vec<u8>,
    /// The string that is being read, or in `KeepingTail`, the end of the body.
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
    /// Scans a whole body.
    pub fn read(body: &[u8]) -> ReviewSummary {
        let mut scanner = Self::default();
        scanner.feed(body);
        scanner.finish()
    }

    /// Scans the next piece of the body.
    pub fn feed(&mut self, mut bytes: &[u8]) {
        self.review.request.bytes += bytes.len() as u64;
        while !bytes.is_empty() {
            let used = match self.state {
                ScanState::Done => return,
                ScanState::KeepingTail => return self.keep_tail(bytes),
                ScanState::String => self.string(bytes),
                ScanState::Escape => {
                    self.collect(&bytes[..1]);
                    self.state = ScanState::String;
                    1
                }
                ScanState::Structure if self.skipped_depth > 0 => self.skip(bytes),
                ScanState::Structure => {
                    let position = self.review.request.bytes as usize - bytes.len();
                    self.structure(bytes[0], position);
                    1
                }
            };
            bytes = &bytes[used..];
        }
    }

    /// Whether judging the answer can do without the body, unless the answer holds a patch or text.
    pub fn is_plain_admission(&self) -> bool {
        self.state == ScanState::KeepingTail && !self.holds_credentials
    }

    pub fn finish(mut self) -> ReviewSummary {
        if self.state == ScanState::KeepingTail {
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
        review.is_cut_short = !matches!(self.state, ScanState::Done | ScanState::KeepingTail);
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
            request.group = Some(group.to_owned());
            request.version = Some(version.to_owned());
        }
        review
    }

    fn review_type(&self) -> Option<ReviewType> {
        if !self.has_request {
            return None;
        }
        ReviewType::named(self.api_version.as_ref()?, self.kind.as_ref()?)
    }

    /// Passes over bytes of a container that is of no interest, and returns how many.
    fn skip(&mut self, bytes: &[u8]) -> usize {
        for (at, byte) in bytes.iter().enumerate() {
            match byte {
                b'"' => self.state = ScanState::String,
                b'{' | b'[' => self.skipped_depth += 1,
                b'}' | b']' => self.skipped_depth -= 1,
                _ => continue,
            }
            return at + 1;
        }
        bytes.len()
    }

    /// Reads bytes of a string, and returns how many.
    fn string(&mut self, bytes: &[u8]) -> usize {
        let Some(at) = find_quote_or_backslash(bytes) else {
            self.collect(bytes);
            return bytes.len();
        };
        if bytes[at] == b'\\' {
            self.collect(&bytes[..=at]);
            self.state = ScanState::Escape;
            return at + 1;
        }
        self.collect(&bytes[..at]);
        self.state = ScanState::Structure;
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
        match (byte, self.containers.last()) {
            (b' ' | b'\t' | b'\r' | b'\n', _) => self.has_whitespace = true,
            (b'{', None) => {
                self.containers.push(ReviewSection::Root);
                self.key.reserve(USUAL_TOKEN);
                self.token.reserve(USUAL_TOKEN);
            }
            (_, None) => self.state = ScanState::Done,
            (b'"', _) => self.state = ScanState::String,
            (b':', _) => self.in_value = true,
            (b',', _) => self.in_value = false,
            (b'{' | b'[', Some(&container)) => self.open(container, byte == b'{', position),
            (b'}' | b']', _) => {
                self.containers.pop();
                if self.containers.is_empty() {
                    self.state = ScanState::Done;
                }
            }
            (b't' | b'f', Some(ReviewSection::Request))
                if self.in_value && self.key == b"dryRun" =>
            {
                self.review.request.dry_run = Some(byte == b't');
            }
            _ => {}
        }
    }

    /// Enters the container that starts at `position`, or starts to skip it.
    fn open(&mut self, parent: ReviewSection, is_object: bool, position: usize) {
        let container = match (parent, self.key.as_slice(), is_object) {
            (ReviewSection::Objects, ..) => {
                let count = self.review.request.objects.get_or_insert(0);
                *count += 1;
                (*count == 1 && is_object).then_some(ReviewSection::Object)
            }
            (ReviewSection::Root, b"request", true) => {
                self.has_request = true;
                Some(ReviewSection::Request)
            }
            (ReviewSection::Request, b"kind", true) => Some(ReviewSection::Kind),
            (ReviewSection::Request, b"resource", true) => Some(ReviewSection::Resource),
            (ReviewSection::Request, b"userInfo", true) => Some(ReviewSection::UserInfo),
            (ReviewSection::Request, b"requestKind", true) => {
                self.has_request_kind = true;
                None
            }
            (ReviewSection::Request, key @ (b"object" | b"oldObject"), true) => {
                if key == b"object" {
                    self.review.has_object = true;
                    self.object_at = Some(position);
                }
                Some(ReviewSection::Object)
            }
            (ReviewSection::Request, b"objects", false) => {
                self.review.request.objects = Some(0);
                Some(ReviewSection::Objects)
            }
            (ReviewSection::Object, b"metadata", true) => Some(ReviewSection::Metadata),
            _ => None,
        };
        match container {
            Some(container) => self.containers.push(container),
            None => self.skipped_depth = 1,
        }
        self.in_value = false;
        if container == Some(ReviewSection::Object) {
            self.stop_parsing_if_all_is_known();
        }
    }

    /// Keeps the string that has just ended, if the record needs it.
    fn value(&mut self) {
        let request = &mut self.review.request;
        let converting = request.objects.is_some();
        let slot = match (self.containers.last(), self.key.as_slice()) {
            (Some(ReviewSection::Root), b"apiVersion") => &mut self.api_version,
            (Some(ReviewSection::Root), b"kind") => &mut self.kind,
            (Some(ReviewSection::Request), b"uid") => &mut request.uid,
            (Some(ReviewSection::Request), b"operation") => &mut request.operation,
            (Some(ReviewSection::Request), b"subResource") => &mut request.subresource,
            (Some(ReviewSection::Request), b"name") => &mut request.name,
            (Some(ReviewSection::Request), b"namespace") => &mut request.namespace,
            (Some(ReviewSection::Request), b"desiredAPIVersion") => {
                &mut self.review.desired_api_version
            }
            (Some(ReviewSection::Kind), b"group") => &mut request.group,
            (Some(ReviewSection::Kind), b"version") => &mut request.version,
            (Some(ReviewSection::Kind), b"kind") => &mut request.kind,
            (Some(ReviewSection::Resource), b"resource") => &mut request.resource,
            (Some(ReviewSection::UserInfo), b"username") => &mut request.user,
            (Some(ReviewSection::Object), b"kind") if converting => &mut request.kind,
            (Some(ReviewSection::Metadata), b"namespace") if converting => &mut request.namespace,
            (Some(ReviewSection::Metadata), b"name") => &mut self.object_name,
            (Some(ReviewSection::Metadata), b"generateName") => &mut self.generate_name,
            _ => return,
        };
        // The core group is the one name that is rightly empty.
        if !self.token.is_empty() || self.key == b"group" {
            *slot = Some(capped(&go_json::unescape(&self.token), MAX_NAME));
        }
        // A DELETE always has a name, which a custom resource lists after its `generateName`.
        if self.containers.last() == Some(&ReviewSection::Metadata)
            && (self.review.has_object || self.key == b"name")
        {
            self.stop_parsing_if_all_is_known();
        }
    }

    /// Skipping through JSON costs as much as forwarding it, so a body in the apiserver's own
    /// layout is read only up to the object's name. Any other layout is read to its end.
    fn stop_parsing_if_all_is_known(&mut self) {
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
            self.state = ScanState::KeepingTail;
            self.token.clear();
        }
    }

    fn keep_tail(&mut self, bytes: &[u8]) {
        let fresh = &bytes[bytes.len().saturating_sub(TAIL_BYTES)..];
        let excess = (self.token.len() + fresh.len()).saturating_sub(TAIL_BYTES);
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
