//! Where each node of a document stands in its text.

use std::ops::Range;

use granit_parser::{Event, Parser, ScalarStyle, Span, StructureStyle};

use super::MAX_DEPTH;
use super::go_syntax::Respelled;

pub struct Node {
    /// Without an anchor or tag before it, and without comments or blank lines after it.
    pub range: Range<usize>,
    pub shape: Shape,
}

pub enum Shape {
    Scalar(String, ScalarStyle),
    Alias,
    /// A mapping's children are its keys and values in turn.
    Collection {
        flow: bool,
        children: Vec<Node>,
    },
}

pub fn of(text: &str) -> Option<Node> {
    let respelled = Respelled::of(text);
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
    place_in_original(&mut root, &respelled);
    Some(root)
}

fn place_in_original(node: &mut Node, respelled: &Respelled<'_>) {
    let Range { start, end } = node.range;
    node.range = respelled.original_offset(start)..respelled.original_offset(end);
    if let Shape::Collection { children, .. } = &mut node.shape {
        for child in children {
            place_in_original(child, respelled);
        }
    }
}

fn node<'a>(
    text: &str,
    (event, span): (Event<'a>, Span),
    rest: &mut dyn Iterator<Item = (Event<'a>, Span)>,
    depth: usize,
) -> Option<Node> {
    let mut range = span.byte_range().filter(|_| depth <= MAX_DEPTH)?;
    let shape = match event {
        Event::Alias(_) => Shape::Alias,
        Event::Scalar(value, style, ..) => {
            range.end = range.start + text.get(range.clone())?.trim_end().len();
            Shape::Scalar(value.into_owned(), style)
        }
        Event::MappingStart(style, ..) | Event::SequenceStart(style, ..) => {
            let (flow, mut children) = (style == StructureStyle::Flow, Vec::<Node>::new());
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
            Shape::Collection { flow, children }
        }
        _ => return None,
    };
    Some(Node { range, shape })
}
