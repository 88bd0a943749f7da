//! Where each node of a document stands in its text.

use std::ops::Range;

use granit_parser::{Event, Parser, ScalarStyle, Span, StructureStyle};

use super::MAX_DEPTH;
use super::go_syntax::RespelledText;

/// A node of a YAML document, with its position in the text.
pub struct SourceNode {
    /// Its bytes, without an anchor or tag before it, and without comments or blank lines after it.
    pub range: Range<usize>,
    pub kind: NodeKind,
}

/// What a node is, and how it is written.
pub enum NodeKind {
    Scalar(String, ScalarStyle),
    Alias,
    /// A mapping's children are its keys and values in turn.
    Collection {
        flow: bool,
        children: Vec<SourceNode>,
    },
}

/// The root of the first document, or `None` if the text does not parse.
pub fn of(text: &str) -> Option<SourceNode> {
    let respelled = RespelledText::of(text);
    let mut events = Parser::new_from_str(&respelled.text)
        .map_while(Result::ok)
        .filter(|(event, _)| {
            !matches!(
                event,
                Event::Comment(..) | Event::StreamStart | Event::DocumentStart(..)
            )
        });
    let first = events.next()?;
    let mut root = node(&respelled.text, first, &mut events, 0)?;
    map_to_original(&mut root, &respelled);
    Some(root)
}

fn map_to_original(node: &mut SourceNode, respelled: &RespelledText<'_>) {
    let Range { start, end } = node.range;
    node.range = respelled.original_offset(start)..respelled.original_offset(end);
    if let NodeKind::Collection { children, .. } = &mut node.kind {
        for child in children {
            map_to_original(child, respelled);
        }
    }
}

fn node<'a>(
    text: &str,
    (event, span): (Event<'a>, Span),
    rest: &mut dyn Iterator<Item = (Event<'a>, Span)>,
    depth: usize,
) -> Option<SourceNode> {
    if depth > MAX_DEPTH {
        return None;
    }
    let mut range = span.byte_range()?;
    let kind = match event {
        Event::Alias(_) => NodeKind::Alias,
        Event::Scalar(value, style, ..) => {
            range.end = range.start + text.get(range.clone())?.trim_end().len();
            NodeKind::Scalar(value.into_owned(), style)
        }
        Event::MappingStart(style, ..) | Event::SequenceStart(style, ..) => {
            let flow = style == StructureStyle::Flow;
            let mut children = Vec::<SourceNode>::new();
            let end = loop {
                match rest.next()? {
                    (Event::MappingEnd | Event::SequenceEnd, end) => break end.byte_range()?.start,
                    child => children.push(node(text, child, rest, depth + 1)?),
                }
                // An omitted value is placed right after its colon or dash.
                if let [.., before, last] = &mut children[..]
                    && last.range.is_empty()
                {
                    let mark = text
                        .get(before.range.end..)?
                        .find([':', '-'])
                        .map_or(before.range.end, |at| before.range.end + at + 1);
                    last.range = mark..mark;
                }
            };
            range.end = if flow {
                end + 1
            } else {
                children.last()?.range.end
            };
            NodeKind::Collection { flow, children }
        }
        _ => return None,
    };
    Some(SourceNode { range, kind })
}
