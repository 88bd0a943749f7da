//! Manifests as people keep them. A document that is not changed comes out byte for byte, and one
//! that is keeps its comments and layout.

pub mod apply;
mod patch;
pub mod workload_pod;

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use serde_json::Value;

use crate::input;
use crate::util::json::{Fields, weight, weight_of_text};
use crate::util::units::show_size;
use crate::yaml;
pub use patch::strategic_merge_patch;

const BOM: &str = "\u{feff}";

// `inject` holds three copies of every object, and three more of the document that it edits.
const MAX_TEXT: usize = 16 << 20;
const MAX_WEIGHT: usize = 96 << 20;
const MAX_DOCUMENT_WEIGHT: usize = 48 << 20;
const GIVE_LESS: &str = "give only the objects that matter here; CRDs are usually the bulk";

#[derive(Default)]
pub struct Manifests {
    documents: Vec<Document>,
    bytes: usize,
    weight: usize,
}

struct Document {
    /// A BOM, if the file began with one.
    prefix: &'static str,
    /// With its `---` line, if it has one.
    text: String,
    value: Value,
    starts_file: bool,
}

impl Document {
    fn is_list(&self) -> bool {
        self.value.is_array()
            || (self.value.kind().ends_with("List") && self.value["items"].is_array())
    }

    fn objects(&self) -> &[Value] {
        match &self.value {
            Value::Array(items) => items,
            Value::Null => &[],
            _ if self.is_list() => self.value.list("/items"),
            object => std::slice::from_ref(object),
        }
    }

    fn is_json(&self) -> bool {
        serde_json::from_str::<serde::de::IgnoredAny>(unmarked(&self.text)).is_ok()
    }
}

impl Manifests {
    /// Each path is a file, a folder of them, or `-` for stdin.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut manifests = Self::default();
        paths
            .iter()
            .try_for_each(|path| manifests.add_path(path))
            .map(|()| manifests)
    }

    fn add_path(&mut self, path: &Path) -> Result<()> {
        let unreadable = |error| {
            anyhow!(
                "{}: cannot read it: {error}; check the path",
                path.display()
            )
        };
        let is_stdin = path == Path::new("-");
        if is_stdin || !path.is_dir() {
            let name = if is_stdin {
                "stdin".into()
            } else {
                path.display().to_string()
            };
            let file = input::open(path).map_err(unreadable)?;
            let Some(bytes) = input::at_most(file, MAX_TEXT - self.bytes).map_err(unreadable)?
            else {
                let limit = show_size(MAX_TEXT as u64);
                bail!("{name}: the manifests are over the limit of {limit}; {GIVE_LESS}");
            };
            self.bytes += bytes.len();
            return self.add_file(&name, &bytes);
        }
        let mut files: Vec<PathBuf> = path
            .read_dir()
            .map_err(unreadable)?
            .flatten()
            .map(|entry| entry.path())
            .collect();
        files.retain(|file| {
            file.is_file()
                && file
                    .extension()
                    .is_some_and(|ending| ending == "yaml" || ending == "yml" || ending == "json")
        });
        files.sort();
        files.iter().try_for_each(|file| self.add_path(file))
    }

    pub fn add_file(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let (text, encoding, is_malformed) = UTF_8.decode(bytes);
        if is_malformed && encoding == UTF_8 {
            let valid = &bytes[..Encoding::utf8_valid_up_to(bytes)];
            let line = 1 + memchr::memchr_iter(b'\n', valid).count();
            bail!("{name}: line {line} is not UTF-8; save the file as UTF-8");
        }
        let mut lines_before = 0;
        for (index, piece) in split(&text).enumerate() {
            let value = parse(piece).map_err(|error| {
                let hint = if piece.contains("{{") {
                    "if this is a Helm template, render it with `helm template` first"
                } else if piece.contains('\r') && !piece.contains('\n') {
                    "its lines end in CR alone, so save it with LF or CRLF"
                } else {
                    "mend it, and try again"
                };
                match error {
                    yaml::Error::At { line, problem } => {
                        anyhow!(
                            "{name}: line {} is not valid YAML: {problem}; {hint}",
                            lines_before + line
                        )
                    }
                    yaml::Error::TooComplex => anyhow!(
                        "{name}: the document at line {} is over the limit of about 250,000 values with its aliases expanded, \
                         or of 200 levels; if it is a List, give its items as documents of their own",
                        lines_before + 1
                    ),
                    other => {
                        anyhow!(
                            "{name}: the document at line {} is not valid YAML: {other}; {hint}",
                            lines_before + 1
                        )
                    }
                }
            })?;
            self.weight += size_of::<Document>() + weight(&value);
            ensure!(
                self.weight <= MAX_WEIGHT,
                "{name}: the manifests are over the limit of about 500,000 values; {GIVE_LESS}"
            );
            let prefix =
                if index == 0 && self.documents.is_empty() && bytes.starts_with(BOM.as_bytes()) {
                    BOM
                } else {
                    ""
                };
            self.documents.push(Document {
                prefix,
                text: piece.to_owned(),
                value,
                starts_file: index == 0,
            });
            lines_before += piece.matches('\n').count();
        }
        Ok(())
    }

    /// The objects of every document, with Lists opened.
    pub fn objects(&self) -> Vec<Value> {
        self.documents
            .iter()
            .flat_map(Document::objects)
            .cloned()
            .collect()
    }

    /// Takes `objects()` after editing: null for one that is gone, and new ones at the end.
    pub fn render(&self, edited: &[Value]) -> String {
        let (mut own, added) = edited.split_at(
            self.documents
                .iter()
                .map(|document| document.objects().len())
                .sum(),
        );
        let mut added: Vec<&Value> = added.iter().filter(|object| !object.is_null()).collect();
        let mut out = String::new();
        let newline = if self
            .documents
            .iter()
            .any(|document| document.text.contains("\r\n"))
        {
            "\r\n"
        } else {
            "\n"
        };
        // kubectl reads a stream that starts as JSON as JSON throughout.
        let all_json = !self.documents.is_empty() && self.documents.iter().all(Document::is_json);
        let append = |out: &mut String, text: &str, needs_marker: bool| {
            if !out.is_empty() && needs_marker {
                *out += if out.ends_with('\n') { "" } else { newline };
                if !all_json && !text.starts_with("---") {
                    *out += &format!("---{newline}");
                }
            }
            *out += text;
        };
        let fresh = |value: &Value| {
            if all_json {
                format!("{value:#}\n")
            } else {
                yaml::to_yaml(value)
            }
            .replace('\n', newline)
        };
        for document in &self.documents {
            let mine = own
                .split_off(..document.objects().len())
                .unwrap_or_default();
            let mut wanted = document.value.clone();
            if document.is_list() {
                let adopted = if self.documents.len() == 1 {
                    std::mem::take(&mut added)
                } else {
                    Vec::new()
                };
                let items = if wanted.is_array() {
                    &mut wanted
                } else {
                    &mut wanted["items"]
                };
                let kept = mine
                    .iter()
                    .zip(document.objects())
                    .filter(|(now, was)| !now.is_null() || was.is_null());
                *items = kept.map(|(now, _)| now).chain(adopted).cloned().collect();
            } else if let [object] = mine {
                wanted = object.clone();
            }
            out += document.prefix;
            if wanted == document.value {
                append(
                    &mut out,
                    &document.text,
                    document.starts_file && document.prefix.is_empty(),
                );
            } else if wanted.is_null() {
                continue;
            } else if let Some(text) = yaml::rewrite(&document.text, &wanted) {
                append(
                    &mut out,
                    &text,
                    document.starts_file && document.prefix.is_empty(),
                );
            } else {
                tracing::warn!(
                    "{} had to be written afresh, so its comments are not in the output",
                    wanted.title()
                );
                append(&mut out, &fresh(&wanted), true);
            }
        }
        added
            .into_iter()
            .for_each(|object| append(&mut out, &fresh(object), true));
        // A file with no final line break stays so, whichever document now comes last.
        let last = self.documents.last();
        if last.is_some_and(|last| !last.text.ends_with('\n')) && out.ends_with(newline) {
            out.truncate(out.len() - newline.len());
        }
        out
    }
}

/// Without the byte order marks that joining files leaves between documents.
fn unmarked(piece: &str) -> &str {
    piece.trim_matches(|c: char| c.is_whitespace() || BOM.contains(c))
}

fn parse(piece: &str) -> Result<Value, yaml::Error> {
    // Neither parser can be stopped within one long `[…]`.
    if weight_of_text(piece.as_bytes()) > MAX_DOCUMENT_WEIGHT {
        return Err(yaml::Error::TooComplex);
    }
    let value = parse_json_or_yaml(piece)?;
    if weight(&value) > MAX_DOCUMENT_WEIGHT {
        return Err(yaml::Error::TooComplex);
    }
    Ok(value)
}

fn parse_json_or_yaml(piece: &str) -> Result<Value, yaml::Error> {
    // Directives come before the marker of the document that they belong to.
    let is_directive = piece
        .split(['\r', '\n'])
        .all(|line| line.starts_with(['%', '#']) || line.trim().is_empty());
    match serde_json::from_str(unmarked(piece)) {
        Ok(value) => Ok(value),
        Err(_) if is_directive => Ok(Value::Null),
        Err(_) => match <[Value; 1]>::try_from(yaml::documents_within(piece, MAX_DOCUMENT_WEIGHT)?)
        {
            Ok([value]) => Ok(value),
            Err(none) if none.is_empty() => Ok(Value::Null),
            Err(_) => Err(yaml::Error::Syntax(
                "two documents have no `---` line between them".into(),
            )),
        },
    }
}

/// Cuts before each `---` line, or between JSON values that follow one another.
fn split(text: &str) -> impl Iterator<Item = &str> {
    let spaced = text.replace(BOM, &" ".repeat(BOM.len()));
    let mut values =
        serde_json::Deserializer::from_str(&spaced).into_iter::<serde::de::IgnoredAny>();
    let mut cuts = Vec::new();
    let is_json = loop {
        match values.next() {
            Some(Ok(_)) => {
                cuts.push(text.len() - spaced[values.byte_offset()..].trim_start().len())
            }
            ended => break ended.is_none(),
        }
    };
    if !is_json {
        let marker_line = |(at, marker): (usize, &str)| {
            let before = text[..at].trim_end_matches(BOM);
            let next = text[at + marker.len()..].chars().next();
            let is_marker = (before.is_empty() || before.ends_with('\n'))
                && next.is_none_or(|next| next.is_whitespace() || next == '#');
            is_marker.then_some(before.len())
        };
        cuts = text.match_indices("---").filter_map(marker_line).collect();
    }
    let mut start = 0;
    cuts.into_iter()
        .chain([text.len()])
        .map(move |end| &text[std::mem::replace(&mut start, end)..end])
        .filter(|piece| !piece.is_empty())
}
