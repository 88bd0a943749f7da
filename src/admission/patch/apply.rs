//! A patch's steps as the apiserver applies them, with evanphx/json-patch v4. That library departs
//! from RFC 6902: `replace` and `copy` accept a missing key, `value` is optional, indices may be
//! negative, and only `replace` and `test` can address the root.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::PatchOperation;
use crate::admission::go_json::{JsonCursor, RawJson};
use crate::record::Detail;

/// The apiserver's cap on what `copy` operations may add.
const MAX_COPIED: usize = 3 << 20;
/// A patch that leads deeper is not checked, which bounds the stack.
const MAX_DEPTH: usize = 200;
/// A patch that costs more is not checked, which bounds time and memory. The unit is about one
/// byte.
const MAX_WORK: usize = 128 << 20;
/// What one value or operation costs.
const WORK_PER_NODE: usize = 512;

/// Why a patch was not applied.
#[derive(Debug, PartialEq)]
pub enum PatchError {
    /// The apiserver could not apply it either.
    Fails(Detail),
    /// We could not try it, for this reason.
    NotChecked(&'static str),
}

/// The error for a request that cannot be read.
pub const NOT_JSON: PatchError = PatchError::NotChecked("the request is not valid JSON");
/// The error for a patch that is over `MAX_DEPTH` or `MAX_WORK`.
const TOO_COMPLEX: PatchError = PatchError::NotChecked("it is too large or too deeply nested");

fn fails<T>(why: impl Into<Detail>) -> Result<T, PatchError> {
    Err(PatchError::Fails(why.into()))
}

fn lacks<T>(pointer: &str) -> Result<T, PatchError> {
    let detail = Detail::from("needs ").pointer(pointer);
    fails(detail.then(", which the object does not have"))
}

/// A JSON value that is parsed only where a path leads through it.
#[derive(Clone, Debug)]
pub enum LazyNode<'a> {
    Unparsed(RawJson<'a>),
    Object(BTreeMap<Cow<'a, str>, LazyNode<'a>>),
    Array(Vec<LazyNode<'a>>),
}

/// Applies one patch's operations, and counts the work and the copied bytes.
#[derive(Default)]
pub struct PatchApplier {
    work: usize,
    copied: usize,
}

impl PatchApplier {
    /// Reads the object, for a patch that names these paths.
    pub fn begin<'a, 'p>(
        &mut self,
        object: &mut JsonCursor<'a>,
        paths: impl Iterator<Item = &'p str>,
    ) -> Result<LazyNode<'a>, PatchError> {
        let paths: Vec<_> = paths.filter(|path| path.len() < MAX_DEPTH).collect();
        self.read(object, &paths)
    }

    /// The patched object.
    pub fn end<'a>(mut self, mut root: LazyNode<'a>) -> Result<LazyNode<'a>, PatchError> {
        self.open(&mut root)?;
        if matches!(root, LazyNode::Object(_)) {
            Ok(root)
        } else {
            fails("the patch leaves something that is not an object")
        }
    }

    fn spend(&mut self, work: usize) -> Result<(), PatchError> {
        self.work += work;
        if self.work > MAX_WORK {
            Err(TOO_COMPLEX)
        } else {
            Ok(())
        }
    }

    /// Applies one operation.
    pub(super) fn step<'a>(
        &mut self,
        root: &mut LazyNode<'a>,
        step: &PatchOperation<'a>,
    ) -> Result<(), PatchError> {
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
        let path = pointer(step.path, "path")?;
        let value = LazyNode::Unparsed(step.value);
        match &*op {
            "add" => self.add(root, &path, value),
            "remove" => {
                self.remove(root, &path)?;
                Ok(())
            }
            "replace" if path.is_empty() => {
                // The library swallows its own error for a scalar here, and changes nothing.
                if step.value.is_object() || step.value.is_array() {
                    *root = value;
                }
                Ok(())
            }
            "replace" => {
                if let Some(slot) = self.slot(root, &path, true)? {
                    *slot = value;
                }
                Ok(())
            }
            "test" => {
                let found = if path.is_empty() {
                    Some(root)
                } else {
                    self.slot(root, &path, false)?
                };
                let same = self.equal(
                    found.unwrap_or(&mut LazyNode::Unparsed(RawJson::NULL)),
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
                let copy =
                    source.map_or(LazyNode::Unparsed(RawJson::NULL), |source| source.clone());
                self.copied += self.size(&copy, 0)?;
                if self.copied > MAX_COPIED {
                    return fails("copies more than the 3 MiB that the apiserver allows");
                }
                self.add(root, &path, copy)
            }
        }
    }

    /// Parses one level of the node, if it is a container that is still text.
    fn open(&mut self, node: &mut LazyNode<'_>) -> Result<(), PatchError> {
        if let LazyNode::Unparsed(json) = *node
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
        cursor: &mut JsonCursor<'a>,
        paths: &[&'p str],
    ) -> Result<LazyNode<'a>, PatchError> {
        let unparsed =
            |cursor: &mut JsonCursor<'a>| cursor.next().map(LazyNode::Unparsed).ok_or(NOT_JSON);
        if cursor.pass('[') {
            let mut items = Vec::new();
            while !cursor.pass(']') {
                self.spend(WORK_PER_NODE)?;
                items.push(unparsed(cursor)?);
            }
            return Ok(LazyNode::Array(items));
        } else if !cursor.pass('{') {
            return unparsed(cursor);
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
                unparsed(cursor)?
            } else {
                self.read(cursor, &inner)?
            };
            members.insert(key, member);
        }
        Ok(LazyNode::Object(members))
    }

    /// The opened container that holds the pointer's last key, and that key.
    fn parent<'n, 'a, 'p>(
        &mut self,
        root: &'n mut LazyNode<'a>,
        pointer: &'p str,
    ) -> Result<(&'n mut LazyNode<'a>, Cow<'p, str>), PatchError> {
        let Some((parents, last)) = pointer.rsplit_once('/') else {
            return fails("needs a path that starts with a slash");
        };
        let mut node = root;
        let mut walked = parents.find('/').unwrap_or(0);
        self.open(node)?;
        for (depth, key) in parents.split('/').skip(1).enumerate() {
            if depth > MAX_DEPTH {
                return Err(TOO_COMPLEX);
            }
            walked += 1 + key.len();
            let so_far = || &parents[..walked];
            let child = match node {
                LazyNode::Object(members) => members.get_mut(&*unescaped(key)),
                LazyNode::Array(items) => index(key, items.len())
                    .ok()
                    .and_then(|at| items.get_mut(at)),
                LazyNode::Unparsed(_) => None,
            };
            let Some(child) = child else {
                return lacks(so_far());
            };
            self.open(child)?;
            if let LazyNode::Unparsed(scalar) = child {
                let detail = Detail::from("leads through ").pointer(so_far());
                return fails(detail.then(format!(", which is {}", scalar.type_name())));
            }
            node = child;
        }
        Ok((node, unescaped(last)))
    }

    /// The value at the pointer. A missing key is no error, and is added if `create` is set, but a
    /// missing index is one.
    fn slot<'n, 'a>(
        &mut self,
        root: &'n mut LazyNode<'a>,
        pointer: &str,
        create: bool,
    ) -> Result<Option<&'n mut LazyNode<'a>>, PatchError> {
        Ok(match self.parent(root, pointer)? {
            (LazyNode::Object(members), key) => {
                if create {
                    Some(
                        members
                            .entry(key.into_owned().into())
                            .or_insert(LazyNode::Unparsed(RawJson::NULL)),
                    )
                } else {
                    members.get_mut(&*key)
                }
            }
            (LazyNode::Array(items), key) => {
                let at = index(&key, items.len())?;
                items.get_mut(at)
            }
            (LazyNode::Unparsed(_), _) => None,
        })
    }

    fn add<'a>(
        &mut self,
        root: &mut LazyNode<'a>,
        pointer: &str,
        value: LazyNode<'a>,
    ) -> Result<(), PatchError> {
        match self.parent(root, pointer)? {
            (LazyNode::Object(members), key) => {
                members.insert(key.into_owned().into(), value);
            }
            (LazyNode::Array(items), key) if key == "-" => items.push(value),
            (LazyNode::Array(items), key) => {
                self.spend(items.len())?;
                items.insert(index(&key, items.len() + 1)?, value);
            }
            (LazyNode::Unparsed(_), _) => return fails("has no object to add to"),
        }
        Ok(())
    }

    fn remove<'a>(
        &mut self,
        root: &mut LazyNode<'a>,
        pointer: &str,
    ) -> Result<LazyNode<'a>, PatchError> {
        let removed = match self.parent(root, pointer)? {
            (LazyNode::Object(members), key) => members.remove(&*key),
            (LazyNode::Array(items), key) => {
                self.spend(items.len())?;
                Some(items.remove(index(&key, items.len())?))
            }
            (LazyNode::Unparsed(_), _) => None,
        };
        removed.map_or_else(|| lacks(pointer), Ok)
    }

    /// Whether two values are the same. Scalars are compared as written, so `1` is not `1.0`.
    fn equal(
        &mut self,
        a: &mut LazyNode<'_>,
        b: &mut LazyNode<'_>,
        depth: usize,
    ) -> Result<bool, PatchError> {
        if depth > MAX_DEPTH {
            return Err(TOO_COMPLEX);
        }
        self.open(a)?;
        self.open(b)?;
        let pairs: Vec<_> = match (a, b) {
            (LazyNode::Unparsed(a), LazyNode::Unparsed(b)) => return Ok(a.text() == b.text()),
            (LazyNode::Array(a), LazyNode::Array(b)) if a.len() == b.len() => {
                a.iter_mut().zip(b).collect()
            }
            (LazyNode::Object(a), LazyNode::Object(b)) if a.keys().eq(b.keys()) => {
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
    fn size(&mut self, node: &LazyNode<'_>, depth: usize) -> Result<usize, PatchError> {
        if depth > MAX_DEPTH {
            return Err(TOO_COMPLEX);
        }
        self.spend(WORK_PER_NODE)?;
        match node {
            LazyNode::Unparsed(json) => Ok(json.text().len()),
            LazyNode::Array(items) => items
                .iter()
                .try_fold(1, |sum, item| Ok(sum + 1 + self.size(item, depth + 1)?)),
            LazyNode::Object(members) => members.iter().try_fold(1, |sum, (key, value)| {
                Ok(sum + key.len() + 4 + self.size(value, depth + 1)?)
            }),
        }
    }
}

/// A key of a pointer. Go leaves a malformed escape as it is, where jsonptr would refuse it.
fn unescaped(key: &str) -> Cow<'_, str> {
    if key.contains('~') {
        key.replace("~1", "/").replace("~0", "~").into()
    } else {
        key.into()
    }
}

/// The position that a key names, among this many. A negative one counts from the end.
fn index(key: &str, positions: usize) -> Result<usize, PatchError> {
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
