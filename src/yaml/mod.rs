//! YAML as Kubernetes reads it: version 1.1 scalars, merge keys, and the last duplicate wins.

mod emit;
mod go_syntax;
mod layout;
mod rewrite;
mod scalar;

use std::collections::HashMap;

use granit_parser::{Event, Parser, ScalarStyle};
use serde_json::{Map, Value};

pub use emit::to_yaml;
pub use rewrite::rewrite;

/// Values nest no deeper, so that walking and dropping them cannot exhaust the stack.
const MAX_DEPTH: usize = 200;
/// What one node costs in memory, roughly, beside its text.
const NODE_WEIGHT: usize = 100;

/// Why text could not be read as YAML.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Syntax(String),
    #[error("line {line}: {problem}")]
    At { line: usize, problem: String },
    #[error("it is nested too deeply, or too large once its aliases are expanded")]
    TooComplex,
}

/// The first document, built in no more than about `budget` bytes.
pub fn first_document(text: &str, budget: usize) -> Result<Value, Error> {
    Ok(DocumentReader::new(text, budget)
        .next_value()?
        .unwrap_or(Value::Null))
}

/// Every document, with room for what aliases in a real manifest expand to.
pub fn documents(text: &str) -> Result<Vec<Value>, Error> {
    documents_within(text, text.len() * NODE_WEIGHT + (16 << 20))
}

/// Every document, built in no more than about `budget` bytes.
pub fn documents_within(text: &str, budget: usize) -> Result<Vec<Value>, Error> {
    let text = go_syntax::RespelledText::of(text).text;
    let mut documents = DocumentReader::new(&text, budget);
    std::iter::from_fn(|| documents.next_value().transpose()).collect()
}

/// Builds the documents of a stream from the parser's events, within a budget of memory.
struct DocumentReader<'a> {
    parser: Parser<'a, granit_parser::StrInput<'a>>,
    anchors: HashMap<usize, SizedValue>,
    budget: usize,
}

/// A value, with what an alias to it would add to a document.
#[derive(Clone)]
struct SizedValue {
    value: Value,
    /// The memory that it takes, roughly.
    weight: usize,
    /// How many levels of collections it has.
    height: usize,
}

impl<'a> DocumentReader<'a> {
    fn new(text: &'a str, budget: usize) -> Self {
        Self {
            parser: Parser::new_from_str(text),
            anchors: HashMap::new(),
            budget,
        }
    }

    fn next_value(&mut self) -> Result<Option<Value>, Error> {
        loop {
            match self.event()? {
                Event::StreamEnd => return Ok(None),
                Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd => {}
                event => return Ok(Some(self.node(event, 0)?.value)),
            }
        }
    }

    fn event(&mut self) -> Result<Event<'a>, Error> {
        loop {
            match self.parser.next_event() {
                Some(Ok((Event::Comment(..), _))) => {}
                Some(Ok((event, _))) => return Ok(event),
                Some(Err(error)) => {
                    return Err(Error::At {
                        line: error.marker().line(),
                        problem: error.info().to_string(),
                    });
                }
                None => return Ok(Event::StreamEnd),
            }
        }
    }

    /// Takes this many bytes from the budget.
    fn spend(&mut self, weight: usize) -> Result<(), Error> {
        self.budget = self.budget.checked_sub(weight).ok_or(Error::TooComplex)?;
        Ok(())
    }

    fn node(&mut self, event: Event<'a>, depth: usize) -> Result<SizedValue, Error> {
        if depth > MAX_DEPTH {
            return Err(Error::TooComplex);
        }
        let before = self.budget;
        self.spend(NODE_WEIGHT)?;
        let (value, height, anchor) = match event {
            Event::Alias(anchor) => return self.alias(anchor, depth),
            Event::Scalar(text, style, anchor, tag) => {
                self.spend(text.len())?;
                let tag = tag.as_ref().map(|tag| tag.suffix());
                (
                    scalar::resolve(&text, style == ScalarStyle::Plain, tag)?,
                    0,
                    anchor,
                )
            }
            Event::SequenceStart(_, anchor, _) => {
                let (items, height) = self.children(depth)?;
                (Value::Array(items), height, anchor)
            }
            Event::MappingStart(_, anchor, _) => {
                let (items, height) = self.children(depth)?;
                (Value::Object(mapping(items)?), height, anchor)
            }
            _ => {
                return Err(Error::Syntax(
                    "an alias has no anchor, or the text ends early".into(),
                ));
            }
        };
        let sized = SizedValue {
            value,
            weight: before - self.budget,
            height,
        };
        if anchor != 0 {
            self.spend(sized.weight)?;
            self.anchors.insert(anchor, sized.clone());
        }
        Ok(sized)
    }

    fn alias(&mut self, anchor: usize, depth: usize) -> Result<SizedValue, Error> {
        let unknown = || Error::Syntax("an anchor contains itself".into());
        let &SizedValue { weight, height, .. } = self.anchors.get(&anchor).ok_or_else(unknown)?;
        if depth + height > MAX_DEPTH {
            return Err(Error::TooComplex);
        }
        self.spend(weight)?;
        self.anchors.get(&anchor).cloned().ok_or_else(unknown)
    }

    /// The nodes up to the end of the collection, and the height of the collection.
    fn children(&mut self, depth: usize) -> Result<(Vec<Value>, usize), Error> {
        let (mut items, mut height) = (Vec::new(), 1);
        loop {
            match self.event()? {
                Event::SequenceEnd | Event::MappingEnd => return Ok((items, height)),
                event => {
                    let child = self.node(event, depth + 1)?;
                    height = height.max(child.height + 1);
                    items.push(child.value);
                }
            }
        }
    }
}

/// Builds a mapping from keys and values in turn.
fn mapping(items: Vec<Value>) -> Result<Map<String, Value>, Error> {
    let mut map = Map::new();
    let mut items = items.into_iter();
    while let (Some(key), Some(value)) = (items.next(), items.next()) {
        let key = match key {
            Value::String(key) => key,
            Value::Bool(_) | Value::Number(_) => key.to_string(),
            _ => return Err(Error::Syntax("a key is not a string or a number".into())),
        };
        if key == "<<" {
            merge(&mut map, value)?;
        } else {
            map.insert(key, value);
        }
    }
    Ok(map)
}

/// go-yaml merges in place, so a merge overwrites the keys written above it.
fn merge(into: &mut Map<String, Value>, source: Value) -> Result<(), Error> {
    match source {
        Value::Object(map) => into.extend(map),
        Value::Array(maps) => maps
            .into_iter()
            .rev()
            .try_for_each(|map| merge(into, map))?,
        _ => {
            return Err(Error::Syntax(
                "`<<` needs a mapping or a list of mappings".into(),
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn scalars_follow_yaml_1_1() {
        let text = "[yes, 'yes', Off, ~, 0644, 0x1F, 1_000, 403.0, 1.5, 1.2.3, !!str 7, inf]";
        assert_eq!(
            first_document(text, 1 << 20).unwrap(),
            json!([
                true, "yes", false, null, 420, 31, 1000, 403, 1.5, "1.2.3", "7", "inf"
            ])
        );
    }

    #[test]
    fn anchors_and_merge_keys_expand() {
        let text = "a: &base {x: 1, z: 1}\nb:\n  <<: *base\n  z: 2\n---\nignored: [";
        assert_eq!(
            first_document(text, 1 << 20).unwrap()["b"],
            json!({"x": 1, "z": 2})
        );
    }

    #[test]
    fn an_alias_bomb_stops_at_the_budget() {
        let mut text = "a0: &a0 [x, x]\n".to_owned();
        for level in 1..60 {
            text += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
        }
        assert!(matches!(
            first_document(&text, 1 << 20),
            Err(Error::TooComplex)
        ));
    }
}
