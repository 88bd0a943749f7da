//! A patch's steps as the apiserver applies them, with evanphx/json-patch v4. That library departs
//! from RFC 6902: `replace` and `copy` accept a missing key, `value` is optional, indices may be
//! negative, and only `replace` and `test` can address the root.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::Step;
use crate::admission::go_json::{Cursor, RawJson};
use crate::record::Detail;

/// The apiserver's cap on what `copy` operations may add.
const MAX_COPIED: usize = 3 << 20;
/// Past these the check is skipped. They bound the stack, and the time and memory of one check.
const MAX_DEPTH: usize = 200;
const MAX_WORK: usize = 128 << 20;
const WORK_PER_NODE: usize = 512;

#[derive(Debug, PartialEq)]
pub enum Unapplied {
    Fails(Detail),
    NotChecked(&'static str),
}

pub const NOT_JSON: Unapplied = Unapplied::NotChecked("the request is not valid JSON");
const TOO_COMPLEX: Unapplied = Unapplied::NotChecked("it is too large or too deeply nested");

fn fails<T>(why: impl Into<Detail>) -> Result<T, Unapplied> {
    Err(Unapplied::Fails(why.into()))
}

fn lacks<T>(pointer: &str) -> Result<T, Unapplied> {
    let detail = Detail::from("needs ").pointer(pointer);
    fails(detail.then(", which the object does not have"))
}

/// A value that is opened only where a path leads through it.
#[derive(Clone, Debug)]
pub enum Node<'a> {
    Closed(RawJson<'a>),
    Object(BTreeMap<Cow<'a, str>, Node<'a>>),
    Array(Vec<Node<'a>>),
}

#[derive(Default)]
pub struct Run {
    work: usize,
    copied: usize,
}

impl Run {
    /// Reads the object, for a patch that names these paths.
    pub fn begin<'a, 'p>(
        &mut self,
        object: &mut Cursor<'a>,
        paths: impl Iterator<Item = &'p str>,
    ) -> Result<Node<'a>, Unapplied> {
        let paths: Vec<_> = paths.filter(|path| path.len() < MAX_DEPTH).collect();
        self.read(object, &paths)
    }

    pub fn end<'a>(mut self, mut root: Node<'a>) -> Result<Node<'a>, Unapplied> {
        self.open(&mut root)?;
        if matches!(root, Node::Object(_)) {
            Ok(root)
        } else {
            fails("the patch leaves something that is not an object")
        }
    }

    fn spend(&mut self, work: usize) -> Result<(), Unapplied> {
        self.work += work;
        if self.work > MAX_WORK {
            Err(TOO_COMPLEX)
        } else {
            Ok(())
        }
    }

    pub(super) fn step<'a>(
        &mut self,
        root: &mut Node<'a>,
        step: &Step<'a>,
    ) -> Result<(), Unapplied> {
        self.spend(WORK_PER_NODE)?;
        let pointer = |json: RawJson<'a>, key| {
            json.string()
                .map_or_else(|| fails(format!("has no `{key}`")), Ok)
        };
        let op = step.op.string().unwrap_or_default();
        if !matches!(
            &*op,
            "add" | "remove" | "replace" | "move" | "copy" | "test"
        ) {
            return fails("is not a JSON Patch operation");
        }
        let (path, value) = (pointer(step.path, "path")?, Node::Closed(step.value));
        match &*op {
            "add" => self.add(root, &path, value),
            "remove" => self.remove(root, &path).map(drop),
            "replace" if path.is_empty() => {
                // The library swallows its own error for a scalar here, and changes nothing.
                if step.value.is_object() || step.value.is_array() {
                    *root = value;
                }
                Ok(())
            }
            "replace" => self
                .slot(root, &path, true)
                .map(|slot| slot.into_iter().for_each(|slot| *slot = value.clone())),
            "test" => {
                let found = if path.is_empty() {
                    Some(root)
                } else {
                    self.slot(root, &path, false)?
                };
                let same = self.equal(
                    found.unwrap_or(&mut Node::Closed(RawJson::NULL)),
                    &mut value.clone(),
                    0,
                )?;
                if same {
                    Ok(())
                } else {
                    fails("finds another value there")
                }
            }
            "move" => {
                let moved = self.remove(root, &pointer(step.from, "from")?)?;
                self.size(&moved, 0)?;
                self.add(root, &path, moved)
            }
            _ => {
                let source = self.slot(root, &pointer(step.from, "from")?, false)?;
                let copy = source.map_or(Node::Closed(RawJson::NULL), |source| source.clone());
                self.copied += self.size(&copy, 0)?;
                if self.copied > MAX_COPIED {
                    return fails("copies more than the 3 MiB that the apiserver allows");
                }
                self.add(root, &path, copy)
            }
        }
    }

    fn open(&mut self, node: &mut Node<'_>) -> Result<(), Unapplied> {
        if let Node::Closed(json) = *node
            && (json.is_object() || json.is_array())
        {
            self.spend(json.text().len())?;
            *node = self.read(&mut json.cursor(), &[])?;
        }
        Ok(())
    }

    /// Opens the next value. The members that `paths` lead through are opened in the same pass,
    /// which saves skipping over them now and again at each level.
    fn read<'a, 'p>(
        &mut self,
        cursor: &mut Cursor<'a>,
        paths: &[&'p str],
    ) -> Result<Node<'a>, Unapplied> {
        let closed = |cursor: &mut Cursor<'a>| cursor.next().map(Node::Closed).ok_or(NOT_JSON);
        if cursor.pass('[') {
            let mut items = Vec::new();
            while !cursor.pass(']') {
                self.spend(WORK_PER_NODE)?;
                items.push(closed(cursor)?);
            }
            return Ok(Node::Array(items));
        } else if !cursor.pass('{') {
            return closed(cursor);
        }
        let mut members = BTreeMap::new();
        while !cursor.pass('}') {
            self.spend(WORK_PER_NODE)?;
            let key = cursor.next().and_then(RawJson::string).ok_or(NOT_JSON)?;
            let mut inner = Vec::new();
            if cursor.is_at_container() {
                let after_key = |path: &&'p str| path.strip_prefix('/')?.strip_prefix(&*key);
                inner.extend(
                    paths
                        .iter()
                        .filter_map(after_key)
                        .filter(|rest| rest.starts_with('/')),
                );
            }
            let member = if inner.is_empty() {
                closed(cursor)?
            } else {
                self.read(cursor, &inner)?
            };
            members.insert(key, member);
        }
        Ok(Node::Object(members))
    }

    /// The opened container that holds the pointer's last key, and that key.
    fn parent<'n, 'a, 'p>(
        &mut self,
        root: &'n mut Node<'a>,
        pointer: &'p str,
    ) -> Result<(&'n mut Node<'a>, Cow<'p, str>), Unapplied> {
        let Some((parents, last)) = pointer.rsplit_once('/') else {
            return fails("needs a path that starts with a slash");
        };
        let (mut node, mut walked) = (root, parents.find('/').unwrap_or(0));
        self.open(node)?;
        for (depth, key) in parents.split('/').skip(1).enumerate() {
            if depth > MAX_DEPTH {
                return Err(TOO_COMPLEX);
            }
            walked += 1 + key.len();
            let so_far = || &parents[..walked];
            let child = match node {
                Node::Object(members) => members.get_mut(&*unescaped(key)),
                Node::Array(items) => index(key, items.len())
                    .ok()
                    .and_then(|at| items.get_mut(at)),
                Node::Closed(_) => None,
            };
            let Some(child) = child else {
                return lacks(so_far());
            };
            self.open(child)?;
            if let Node::Closed(scalar) = child {
                let detail = Detail::from("leads through ").pointer(so_far());
                return fails(detail.then(format!(", which is {}", scalar.type_name())));
            }
            node = child;
        }
        Ok((node, unescaped(last)))
    }

    /// A missing key is no error, but a missing index is.
    fn slot<'n, 'a>(
        &mut self,
        root: &'n mut Node<'a>,
        pointer: &str,
        create: bool,
    ) -> Result<Option<&'n mut Node<'a>>, Unapplied> {
        Ok(match self.parent(root, pointer)? {
            (Node::Object(members), key) => {
                if create {
                    Some(
                        members
                            .entry(key.into_owned().into())
                            .or_insert(Node::Closed(RawJson::NULL)),
                    )
                } else {
                    members.get_mut(&*key)
                }
            }
            (Node::Array(items), key) => {
                let at = index(&key, items.len())?;
                items.get_mut(at)
            }
            (Node::Closed(_), _) => None,
        })
    }

    fn add<'a>(
        &mut self,
        root: &mut Node<'a>,
        pointer: &str,
        value: Node<'a>,
    ) -> Result<(), Unapplied> {
        match self.parent(root, pointer)? {
            (Node::Object(members), key) => drop(members.insert(key.into_owned().into(), value)),
            (Node::Array(items), key) if key == "-" => items.push(value),
            (Node::Array(items), key) => {
                self.spend(items.len())?;
                items.insert(index(&key, items.len() + 1)?, value);
            }
            (Node::Closed(_), _) => return fails("has no object to add to"),
        }
        Ok(())
    }

    fn remove<'a>(&mut self, root: &mut Node<'a>, pointer: &str) -> Result<Node<'a>, Unapplied> {
        let removed = match self.parent(root, pointer)? {
            (Node::Object(members), key) => members.remove(&*key),
            (Node::Array(items), key) => {
                self.spend(items.len())?;
                Some(items.remove(index(&key, items.len())?))
            }
            (Node::Closed(_), _) => None,
        };
        removed.map_or_else(|| lacks(pointer), Ok)
    }

    /// Scalars are compared as written, so `1` is not `1.0`.
    fn equal(
        &mut self,
        a: &mut Node<'_>,
        b: &mut Node<'_>,
        depth: usize,
    ) -> Result<bool, Unapplied> {
        if depth > MAX_DEPTH {
            return Err(TOO_COMPLEX);
        }
        self.open(a)?;
        self.open(b)?;
        let pairs: Vec<_> = match (a, b) {
            (Node::Closed(a), Node::Closed(b)) => return Ok(a.text() == b.text()),
            (Node::Array(a), Node::Array(b)) if a.len() == b.len() => a.iter_mut().zip(b).collect(),
            (Node::Object(a), Node::Object(b)) if a.keys().eq(b.keys()) => {
                a.values_mut().zip(b.values_mut()).collect()
            }
            _ => return Ok(false),
        };
        pairs.into_iter().try_fold(
            true,
            |same, (a, b)| Ok(same && self.equal(a, b, depth + 1)?),
        )
    }

    /// The length of the node as JSON. Also refuses one that has grown too deep.
    fn size(&mut self, node: &Node<'_>, depth: usize) -> Result<usize, Unapplied> {
        if depth > MAX_DEPTH {
            return Err(TOO_COMPLEX);
        }
        self.spend(WORK_PER_NODE)?;
        match node {
            Node::Closed(json) => Ok(json.text().len()),
            Node::Array(items) => items
                .iter()
                .try_fold(1, |sum, item| Ok(sum + 1 + self.size(item, depth + 1)?)),
            Node::Object(members) => members.iter().try_fold(1, |sum, (key, value)| {
                Ok(sum + key.len() + 4 + self.size(value, depth + 1)?)
            }),
        }
    }
}

fn unescaped(key: &str) -> Cow<'_, str> {
    if key.contains('~') {
        key.replace("~1", "/").replace("~0", "~").into()
    } else {
        key.into()
    }
}

fn index(key: &str, positions: usize) -> Result<usize, Unapplied> {
    let Ok(written) = key.parse::<isize>() else {
        return fails("needs a number as the index into a list");
    };
    let at = if written < 0 {
        positions.checked_add_signed(written)
    } else {
        Some(written.unsigned_abs())
    };
    at.filter(|at| *at < positions)
        .map_or_else(|| fails("has an index outside the list"), Ok)
}
