//! Manifests as people keep them. A document that is not changed comes out byte for byte, and one
//! that is keeps its comments and layout.

pub mod apply;
mod parse;
mod patch;
mod render;
pub mod workload_pod;

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use serde_json::Value;

use crate::input;
use crate::util::json::{Fields, weight};
use crate::util::units::show_size;
use crate::yaml;
use parse::{parse, split, unmarked};
pub use patch::strategic_merge_patch;

const BOM: &str = "\u{feff}";

// `inject` holds three copies of every object, and three more of the document that it edits.
const MAX_TEXT: usize = 16 << 20;
const MAX_WEIGHT: usize = 96 << 20;
const MAX_DOCUMENT_WEIGHT: usize = 48 << 20;
const GIVE_LESS: &str = "give only the objects that matter here; CRDs are usually the bulk";

/// The documents of some manifest files, each with the text that it came as.
#[derive(Default)]
pub struct Manifests {
    documents: Vec<Document>,
    bytes: usize,
    weight: usize,
}

/// One YAML document or JSON value.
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
        for path in paths {
            manifests.add_path(path)?;
        }
        Ok(manifests)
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
                        "{name}: the document at line {} is over the limit of about 250,000 values \
                         with its aliases expanded, or of 200 levels; if it is a List, give its \
                         items as documents of their own",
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
}
