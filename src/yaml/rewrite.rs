//! Changing a document's value while its comments, anchors and layout stay. Each kind of edit is
//! the exact inverse of another, so undoing a change gives the text back.

use std::ops::Range;

use granit_parser::ScalarStyle;
use serde_json::{Map, Value};

use super::emit::{self, is_block, line_break};
use super::layout::{self, NodeKind, SourceNode};

/// How often the text is edited before giving up. An edit to an anchored node shows up at its
/// aliases, which the next pass then spells out.
const PASSES: usize = 4;

/// The text edited so that it reads as `wanted`, or `None` if that cannot be done in place. A
/// result is always read back and compared.
pub fn rewrite(text: &str, wanted: &Value) -> Option<String> {
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let mut text = text.to_owned();
    for _ in 0..PASSES {
        let current = super::documents(&text).ok()?.into_iter().next()?;
        if current == *wanted {
            return Some(text);
        }
        let mut edits = TextEdits {
            text: &text,
            list: Vec::new(),
        };
        edits.change(&layout::of(&text)?, &current, wanted, NodeContext::Root)?;
        let mut edited = String::new();
        let mut done = 0;
        edits
            .list
            .sort_by_key(|(range, _)| (range.start, range.end));
        for (range, replacement) in edits.list {
            edited += text.get(done..range.start)?;
            edited += &replacement.replace('\n', newline);
            done = range.end;
        }
        text = edited + text.get(done..)?;
    }
    None
}

/// What surrounds a node, which decides how a new value is written there.
#[derive(Clone, Copy)]
enum NodeContext<'a> {
    Root,
    InFlow,
    BlockItem,
    AfterKey(&'a SourceNode),
}

/// The replacements to make in a text, each with its range. A method that returns `None` cannot
/// make its edit in place.
struct TextEdits<'a> {
    text: &'a str,
    list: Vec<(Range<usize>, String)>,
}

/// One entry of a collection as it stands in the text, and whether it stays.
struct CollectionEntry {
    range: Range<usize>,
    stays: bool,
}

impl TextEdits<'_> {
    fn line_start(&self, at: usize) -> usize {
        self.text[..at].rfind('\n').map_or(0, |newline| newline + 1)
    }

    fn line_end(&self, at: usize) -> usize {
        self.text[at..]
            .find(['\r', '\n'])
            .map_or(self.text.len(), |length| at + length)
    }

    /// Where the line's own content starts, past any indentation and dashes.
    fn column(&self, at: usize) -> usize {
        let line = &self.text[self.line_start(at)..at];
        line.len() - line.trim_start_matches([' ', '-']).len()
    }

    /// Edits a node from its old value to the new one, keeping as much of it as it can.
    fn change(
        &mut self,
        node: &SourceNode,
        old: &Value,
        new: &Value,
        context: NodeContext<'_>,
    ) -> Option<()> {
        match (&node.kind, old, new) {
            _ if old == new => Some(()),
            (NodeKind::Collection { flow, children }, Value::Object(old), Value::Object(new))
                if old.keys().any(|key| new.contains_key(key)) =>
            {
                self.mapping(*flow, children, old, new)
            }
            (NodeKind::Collection { flow, children }, Value::Array(old), Value::Array(new))
                if !old.is_empty() && !new.is_empty() =>
            {
                self.sequence(*flow, children, old, new)
            }
            (NodeKind::Scalar(_, style), Value::String(old_text), Value::String(new_text)) => self
                .change_list_end(node, *style, (old_text, new_text), context)
                .or_else(|| self.change_number(node, old_text, new_text))
                .or_else(|| self.replace(node, new, context)),
            _ => self.replace(node, new, context),
        }
    }

    /// Adds or removes the last entry of a string such as `80,443`, however the string is written.
    fn change_list_end(
        &mut self,
        node: &SourceNode,
        style: ScalarStyle,
        (old, new): (&str, &str),
        context: NodeContext<'_>,
    ) -> Option<()> {
        // In a flow collection a comma needs quotes, and the tag says that they were not there.
        const QUOTED_BY_US: &str = "!!str ";
        let (old, new) = (old.trim_end(), new.trim_end());
        let (removed, added) = match new.strip_prefix(old) {
            Some(added) => ("", added),
            None => (old.strip_prefix(new)?, ""),
        };
        let entry = [removed, added].concat();
        entry.strip_prefix(',')?.parse::<u16>().ok()?;
        let Range { start, end } = node.range;
        let is_quoted = matches!(style, ScalarStyle::SingleQuoted | ScalarStyle::DoubleQuoted);
        let untagged = self.text[..start].strip_suffix(QUOTED_BY_US);
        let edit = match (context, untagged) {
            (NodeContext::InFlow, _) if !is_quoted => {
                (start..end, format!("{QUOTED_BY_US}'{new}'"))
            }
            (NodeContext::InFlow, Some(before)) if !new.contains(',') && new.contains('-') => {
                (before.len()..end, new.to_owned())
            }
            _ if style == ScalarStyle::Plain
                && new.parse::<u16>().is_ok()
                && untagged.is_none() =>
            {
                return None;
            }
            _ => {
                let end = end - usize::from(is_quoted);
                let kept = self.text[..end].strip_suffix(removed)?;
                (kept.len()..end, added.to_owned())
            }
        };
        self.list.push(edit);
        Some(())
    }

    /// Changes one number inside a string, such as the port of `:8443`, however it is written.
    fn change_number(&mut self, node: &SourceNode, old: &str, new: &str) -> Option<()> {
        let is_not_digit = |letter: char| !letter.is_ascii_digit();
        if !old.matches(is_not_digit).eq(new.matches(is_not_digit)) {
            return None;
        }
        let numbers = old.split(is_not_digit).zip(new.split(is_not_digit));
        let mut changed = numbers.filter(|(old, new)| old != new);
        let (from, to) = changed.next()?;
        if changed.next().is_some() || from.is_empty() || to.is_empty() {
            return None;
        }
        let mut found = self.text[node.range.clone()].match_indices(from);
        let start = node.range.start + found.next()?.0;
        if found.next().is_some() {
            return None;
        }
        self.list.push((start..start + from.len(), to.into()));
        Some(())
    }

    /// Writes a new value in the place of a whole node.
    fn replace(&mut self, node: &SourceNode, new: &Value, context: NodeContext<'_>) -> Option<()> {
        let was_block = matches!(node.kind, NodeKind::Collection { flow: false, .. });
        let inline = match (&node.kind, new, context) {
            (.., NodeContext::Root) => return None,
            (NodeKind::Scalar(_, ScalarStyle::SingleQuoted), Value::String(text), _) => {
                format!("'{}'", text.replace('\'', "''"))
            }
            (NodeKind::Scalar(_, ScalarStyle::DoubleQuoted), ..) => new.to_string(),
            (_, Value::String(text), NodeContext::InFlow)
                if !matches!(node.kind, NodeKind::Scalar(..)) || text.contains(',') =>
            {
                new.to_string()
            }
            (_, Value::String(text), NodeContext::InFlow)
                if self.text.trim_start().starts_with('{') =>
            {
                Value::from(text.as_str()).to_string()
            }
            (_, Value::String(text), _) => emit::string(text),
            _ => new.to_string(),
        };
        let NodeContext::AfterKey(key) = context else {
            self.list.push((node.range.clone(), inline));
            return Some(());
        };
        if !was_block && !is_block(new) && !node.range.is_empty() {
            self.list.push((node.range.clone(), inline));
            return Some(());
        }
        // A comment on the key's line stays there, between the two edits.
        let colon = key.range.end + self.text[key.range.end..].find(':')? + 1;
        let key_line_end = self.line_end(colon);
        let short = if is_block(new) || new.is_null() {
            String::new()
        } else {
            format!(" {inline}")
        };
        let long = if is_block(new) {
            emit::after_colon(new, self.column(key.range.start))
        } else {
            String::new()
        };
        if node.range.end <= key_line_end {
            self.list.extend([
                (colon..node.range.end, short),
                (key_line_end..key_line_end, long),
            ]);
        } else {
            self.list.extend([
                (colon..colon, short),
                (key_line_end..self.line_end(node.range.end), long),
            ]);
        }
        Some(())
    }

    /// Takes out the keys that are gone, changes the values that differ, and appends the new keys.
    fn mapping(
        &mut self,
        flow: bool,
        children: &[SourceNode],
        old: &Map<String, Value>,
        new: &Map<String, Value>,
    ) -> Option<()> {
        let pairs = children.as_chunks::<2>().0;
        let name_of = |key: &SourceNode| {
            if let NodeKind::Scalar(name, _) = &key.kind {
                name.clone()
            } else {
                String::new()
            }
        };
        let mut entries = Vec::new();
        let mut pending: Map<String, Value> = new
            .iter()
            .filter(|(key, value)| old.get(*key) != Some(value))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect();
        // Last first, since the last of two equal keys counts, and a merge overwrites those above.
        let mut merged = false;
        for [key, value] in pairs.iter().rev() {
            let name = name_of(key);
            merged |= name == "<<";
            entries.insert(
                0,
                CollectionEntry {
                    range: key.range.start..value.range.end,
                    stays: !old.contains_key(&name) || new.contains_key(&name),
                },
            );
            if let Some(wanted) = pending.shift_remove(&name) {
                self.change(
                    value,
                    old.get(&name)?,
                    &wanted,
                    if flow {
                        NodeContext::InFlow
                    } else {
                        NodeContext::AfterKey(key)
                    },
                )?;
            }
        }
        // A key that came from a merge cannot be taken out.
        let is_written = |key: &String| pairs.iter().any(|[written, _]| name_of(written) == *key);
        if merged
            && !old
                .keys()
                .all(|key| new.contains_key(key) || is_written(key))
        {
            return None;
        }
        let indent = self.column(entries.first()?.range.start);
        let added = pending.into_iter().map(|(key, value)| {
            if flow {
                format!("{}: {}", Value::from(key), self.flow_text(&value, &entries))
            } else {
                emit::string(&key) + ":" + &emit::after_colon(&value, indent)
            }
        });
        self.splice(flow, &entries, added.collect(), indent)
    }

    /// Takes out the items that are gone, changes the rest in order, and appends the new ones.
    fn sequence(
        &mut self,
        flow: bool,
        children: &[SourceNode],
        old: &[Value],
        new: &[Value],
    ) -> Option<()> {
        let mut entries = Vec::new();
        let mut wanted = new.iter().peekable();
        let mut excess = old.len().saturating_sub(new.len());
        for (index, (node, item)) in children.iter().zip(old).enumerate() {
            let is_same =
                |a: &Value, b: &Value| a == b || (!a["name"].is_null() && a["name"] == b["name"]);
            let goes = excess > 0
                && wanted.peek().is_none_or(|next| {
                    !is_same(item, next)
                        && old[index + 1..].iter().any(|later| is_same(later, next))
                });
            if goes {
                excess -= 1;
            } else {
                self.change(
                    node,
                    item,
                    wanted.next()?,
                    if flow {
                        NodeContext::InFlow
                    } else {
                        NodeContext::BlockItem
                    },
                )?;
            }
            entries.push(CollectionEntry {
                range: node.range.clone(),
                stays: !goes,
            });
        }
        let mut indent = 0;
        if !flow {
            for entry in &mut entries {
                entry.range.start = self.dash_before(entry.range.start)?;
            }
            indent = entries[0].range.start - self.line_start(entries[0].range.start);
        }
        let added = wanted.map(|item| {
            if flow {
                self.flow_text(item, &entries)
            } else {
                format!("- {}", emit::block(item, indent + 2))
            }
        });
        self.splice(flow, &entries, added.collect(), indent)
    }

    /// The position of the dash of the block item that starts at `at`.
    fn dash_before(&self, mut at: usize) -> Option<usize> {
        loop {
            let start = self.line_start(at);
            let column = self.column(at);
            if let Some(dash) = self.text[start..start + column].rfind('-') {
                return Some(start + dash);
            }
            at = start.checked_sub(1)?;
        }
    }

    /// The white space before a flow collection's entries, if each has a line of its own.
    fn flow_indent(&self, entries: &[CollectionEntry]) -> Option<&str> {
        let start = entries.first()?.range.start;
        Some(&self.text[self.line_start(start)..start]).filter(|before| before.trim().is_empty())
    }

    /// A new entry of a flow collection, laid out as the others are.
    fn flow_text(&self, value: &Value, entries: &[CollectionEntry]) -> String {
        match self.flow_indent(entries) {
            Some(indent) => format!("{value:#}").replace('\n', &format!("\n{indent}")),
            None => value.to_string(),
        }
    }

    /// Removes the entries that do not stay, and appends `added`. Each goes together with the
    /// separator before it.
    fn splice(
        &mut self,
        flow: bool,
        entries: &[CollectionEntry],
        added: Vec<String>,
        indent: usize,
    ) -> Option<()> {
        let first_staying = entries.iter().position(|entry| entry.stays)?;
        let end_of = |entry: &CollectionEntry| {
            if flow {
                entry.range.end
            } else {
                self.line_end(entry.range.end)
            }
        };
        let mut edits = vec![(
            entries[0].range.start..entries[first_staying].range.start,
            String::new(),
        )];
        for [before, entry] in entries[first_staying..]
            .array_windows()
            .filter(|[_, entry]| !entry.stays)
        {
            // Comments above a removed entry are someone else's, and stay.
            let own_line = self.text[..self.line_start(entry.range.start)]
                .trim_end_matches('\n')
                .len();
            let own_line = self.text[..own_line]
                .trim_end_matches('\r')
                .len()
                .max(end_of(before));
            edits.push((
                if flow { before.range.end } else { own_line }..end_of(entry),
                String::new(),
            ));
        }
        let separator = match self.flow_indent(entries) {
            _ if !flow => line_break(indent),
            Some(indent) => format!(",\n{indent}"),
            None => ", ".to_owned(),
        };
        let end = end_of(entries.last()?);
        edits.push((
            end..end,
            added
                .iter()
                .flat_map(|text| [separator.as_str(), text])
                .collect(),
        ));
        self.list.extend(edits);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[track_caller]
    fn there_and_back(text: &str, edit: impl Fn(&mut Value), expected: &str) {
        for newline in ["\n", "\r\n"] {
            let text = text.replace('\n', newline);
            let original = crate::yaml::documents(&text).unwrap().remove(0);
            let mut wanted = original.clone();
            edit(&mut wanted);
            let edited = rewrite(&text, &wanted).unwrap();
            assert_eq!(edited, expected.replace('\n', newline));
            assert_eq!(rewrite(&edited, &original).unwrap(), text);
        }
    }

    fn push(list: &mut Value, item: Value) {
        list.as_array_mut().unwrap().push(item);
    }

    #[test]
    fn block_entries_go_after_the_last_one_and_before_comments() {
        there_and_back(
            "a:\n  list:\n    - é: 1 # one\n      b: |\n        text\n\n# end\nz: 'q'\n",
            |value| {
                push(&mut value["a"]["list"], json!({"n": ["x"]}));
                value["a"]["more"] = json!("yes");
                value["z"] = json!("r");
            },
            "a:\n  list:\n    - é: 1 # one\n      b: |\n        text\n    \
             - \"n\":\n      - x\n  more: \"yes\"\n\n# end\nz: 'r'\n",
        );
    }

    #[test]
    fn empty_values_become_blocks() {
        there_and_back(
            "a: # none\nb: [] # none\nc: {}\nd:\n",
            |value| *value = json!({"a": {"k": 1}, "b": [1], "c": {"k": 1}, "d": null, "e": 1}),
            "a: # none\n  k: 1\nb: # none\n- 1\nc:\n  k: 1\nd:\ne: 1\n",
        );
    }

    #[test]
    fn a_list_in_a_string_keeps_its_style() {
        for (text, expected) in [
            ("a: 1,2 # c\n", "a: 1,2,9 # c\n"),
            ("a: '1'\n", "a: '1,9'\n"),
            ("a: >-\n  1,\n  2\nb: 1\n", "a: >-\n  1,\n  2,9\nb: 1\n"),
            ("{a: 1-2}\n", "{a: !!str '1-2,9'}\n"),
        ] {
            let extend = |value: &mut Value| {
                value["a"] = format!("{},9", value["a"].as_str().unwrap()).into();
            };
            there_and_back(text, extend, expected);
        }
    }

    #[test]
    fn what_only_go_reads_is_edited_in_place() {
        there_and_back(
            "---# c\n\u{feff}a: [-, -]# c\nb: \"\\'\"\nc: [\n\t1]\n",
            |value| {
                assert_eq!(*value, json!({"a": ["-", "-"], "b": "'", "c": [1]}));
                push(&mut value["a"], json!(1));
                value["d"] = json!(2);
            },
            "---# c\n\u{feff}a: [-, -, 1]# c\nb: \"\\'\"\nc: [\n\t1]\nd: 2\n",
        );
    }

    #[test]
    fn flow_and_json_stay_as_they_are() {
        there_and_back(
            "a: [{b: c}] # x\n",
            |value| push(&mut value["a"], json!({"d": "e"})),
            "a: [{b: c}, {\"d\":\"e\"}] # x\n",
        );
        there_and_back(
            "{\n  \"a\": 1\n}\n",
            |value| *value = json!({"a": "name", "b": [2]}),
            "{\n  \"a\": \"name\",\n  \"b\": [\n    2\n  ]\n}\n",
        );
    }

    #[test]
    fn an_edit_to_an_anchored_node_does_not_leak_to_its_aliases() {
        let text = "a: &shared\n  k: 1\nb: *shared\nc:\n  <<: *shared\n";
        let wanted = json!({"a": {"k": 2}, "b": {"k": 1}, "c": {"k": 1}});
        assert_eq!(
            rewrite(text, &wanted).unwrap(),
            "a: &shared\n  k: 2\nb:\n  k: 1\nc:\n  <<: *shared\n  k: 1\n"
        );
    }
}
