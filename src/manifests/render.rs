//! Writing edited objects back in the form that they came in.

use serde_json::Value;

use super::{Document, Manifests};
use crate::util::json::Fields;
use crate::yaml;

impl Manifests {
    /// Takes `objects()` after editing: null for one that is gone, and new ones at the end.
    pub fn render(&self, edited: &[Value]) -> String {
        let count = self
            .documents
            .iter()
            .map(|document| document.objects().len())
            .sum();
        let (mut own, added) = edited.split_at(count);
        let mut added: Vec<&Value> = added.iter().filter(|object| !object.is_null()).collect();
        let mut out = DocumentStream::like(&self.documents);
        for document in &self.documents {
            let objects = own
                .split_off(..document.objects().len())
                .unwrap_or_default();
            // New objects join a List that is the only document.
            let adopted = if document.is_list() && self.documents.len() == 1 {
                std::mem::take(&mut added)
            } else {
                Vec::new()
            };
            let wanted = document.with_objects(objects, adopted);
            let needs_marker = document.starts_file && document.prefix.is_empty();
            out.text += document.prefix;
            if wanted == document.value {
                out.append(&document.text, needs_marker);
            } else if wanted.is_null() {
                continue;
            } else if let Some(text) = yaml::rewrite(&document.text, &wanted) {
                out.append(&text, needs_marker);
            } else {
                tracing::warn!(
                    "{} had to be written afresh, so its comments are not in the output",
                    wanted.title()
                );
                out.append_afresh(&wanted);
            }
        }
        for object in added {
            out.append_afresh(object);
        }
        // A file with no final line break stays so, whichever document now comes last.
        let lacks_line_break = self
            .documents
            .last()
            .is_some_and(|last| !last.text.ends_with('\n'));
        if lacks_line_break && out.text.ends_with(out.newline) {
            out.text.truncate(out.text.len() - out.newline.len());
        }
        out.text
    }
}

impl Document {
    /// Its value with these objects in place of its own.
    fn with_objects(&self, objects: &[Value], adopted: Vec<&Value>) -> Value {
        let mut wanted = self.value.clone();
        if self.is_list() {
            let items = if wanted.is_array() {
                &mut wanted
            } else {
                &mut wanted["items"]
            };
            let pairs = objects.iter().zip(self.objects());
            let kept = pairs.filter(|(now, was)| !now.is_null() || was.is_null());
            *items = kept.map(|(now, _)| now).chain(adopted).cloned().collect();
        } else if let [object] = objects {
            wanted = object.clone();
        }
        wanted
    }
}

/// The output, with the line ending and the syntax of the input.
struct DocumentStream {
    text: String,
    newline: &'static str,
    /// kubectl reads a stream that starts as JSON as JSON throughout.
    is_json: bool,
}

impl DocumentStream {
    fn like(documents: &[Document]) -> Self {
        let has_crlf = documents
            .iter()
            .any(|document| document.text.contains("\r\n"));
        Self {
            text: String::new(),
            newline: if has_crlf { "\r\n" } else { "\n" },
            is_json: !documents.is_empty() && documents.iter().all(Document::is_json),
        }
    }

    /// `needs_marker` is for a text that did not follow the one before it in the input.
    fn append(&mut self, text: &str, needs_marker: bool) {
        if !self.text.is_empty() && needs_marker {
            if !self.text.ends_with('\n') {
                self.text += self.newline;
            }
            if !self.is_json && !text.starts_with("---") {
                self.text += "---";
                self.text += self.newline;
            }
        }
        self.text += text;
    }

    fn append_afresh(&mut self, value: &Value) {
        let text = if self.is_json {
            format!("{value:#}\n")
        } else {
            yaml::to_yaml(value)
        };
        self.append(&text.replace('\n', self.newline), true);
    }
}
