//! The Go types of the objects that a patch may change.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::go_type::GoType;
use crate::record::RequestSummary;
use crate::util::text::plural_of;

/// The types, as a real apiserver publishes them. A table costs the build nothing, where decoding
/// into k8s-openapi's structs would compile a parser for each, and would not follow Go's rules.
const TABLE: &str = include_str!("object_types.txt");

static BUILT_IN: LazyLock<BuiltInTypes> = LazyLock::new(BuiltInTypes::read);

/// The type that the apiserver decodes an object into, as far as we know it.
pub struct ObjectType {
    pub go_type: GoType,
    /// A custom resource is decoded into a map, so a wrong type in it does not fail the decoding.
    pub is_built_in: bool,
}

/// The table, once it is read.
#[derive(Default)]
struct BuiltInTypes {
    structs: HashMap<&'static str, GoType>,
    /// By group, version and kind.
    kinds: HashMap<[&'static str; 3], GoType>,
    /// The fields that every object has.
    common_fields: &'static [(&'static str, GoType)],
}

impl ObjectType {
    /// The type of a review's object. Of a kind that is not in the table, only the metadata is known.
    pub fn of(request: &RequestSummary) -> Self {
        let names = [&request.group, &request.version, &request.kind];
        let names = names.map(|name| name.as_deref().unwrap_or_default());
        let kinds: &HashMap<[&str; 3], GoType> = &BUILT_IN.kinds;
        match kinds.get(&names) {
            Some(&go_type) => Self {
                go_type,
                is_built_in: true,
            },
            None => Self {
                go_type: GoType::Struct(BUILT_IN.common_fields),
                is_built_in: kinds.keys().any(|[group, ..]| *group == names[0]),
            },
        }
    }
}

impl BuiltInTypes {
    fn read() -> Self {
        let mut types = Self::default();
        let lines = TABLE.lines().filter(|line| !line.starts_with('#'));
        let mut words = lines.flat_map(str::split_whitespace).peekable();
        while let Some(name) = words.next() {
            let kind = words.next_if(|word| word.starts_with('@'));
            let mut fields = Vec::new();
            while let Some((field, inner)) = words.peek().copied().and_then(|w| w.split_once(':')) {
                fields.push((field, types.named(inner)));
                words.next();
            }
            let go_type = GoType::Struct(Box::leak(fields.into_boxed_slice()));
            types.structs.insert(name, go_type);
            if let Some((api_version, kind)) = kind.and_then(|kind| kind[1..].rsplit_once('/')) {
                let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
                types.kinds.insert([group, version, kind], go_type);
            }
        }
        types.common_fields = Box::leak(Box::new([
            ("apiVersion", GoType::Text),
            ("kind", GoType::Text),
            ("metadata", types.named("meta.v1.ObjectMeta")),
        ]));
        types
    }

    /// The type that the table writes in this way. Types live as long as the process.
    fn named(&self, name: &str) -> GoType {
        let inner = || Box::leak(Box::new(self.named(&name[2..])));
        match name {
            "string" => GoType::Text,
            "bool" => GoType::Flag,
            "int32" => GoType::Int32,
            "int64" => GoType::Int64,
            "float" => GoType::Float,
            "bytes" => GoType::Bytes,
            "int-or-string" => GoType::IntOrString,
            "quantity" => GoType::Quantity,
            "time" => GoType::Time,
            "any" => GoType::Any,
            _ if name.starts_with("[]") => GoType::List(inner()),
            _ if name.starts_with("{}") => GoType::Map(inner()),
            _ => self.structs[name],
        }
    }
}

/// Whether a kind is Kubernetes' own, and no custom resource.
pub fn is_built_in(group: &str, kind: &str) -> bool {
    !group.contains('.') || built_in_kind(group, &plural_of(kind)).is_some()
}

/// The kind of a built-in resource, by its group and plural.
pub fn built_in_kind(group: &str, plural: &str) -> Option<&'static str> {
    type KindsByPlural = HashMap<&'static str, HashMap<String, &'static str>>;
    static BY_GROUP: LazyLock<KindsByPlural> = LazyLock::new(|| {
        let mut by_group = KindsByPlural::new();
        for [group, _, kind] in BUILT_IN.kinds.keys() {
            by_group
                .entry(group)
                .or_default()
                .insert(plural_of(kind), kind);
        }
        by_group
    });
    BY_GROUP.get(group)?.get(plural).copied()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::redact::{FieldRule, Visibility};

    /// The keys of each field that takes a quantity or a port's name, and so no placeholder.
    fn fields_with_a_syntax(go_type: &GoType, keys: &[String], found: &mut Vec<Vec<String>>) {
        let mut descend = |key: &str, inner| {
            fields_with_a_syntax(inner, &[keys, &[key.to_owned()]].concat(), found);
        };
        match go_type {
            GoType::List(inner) => descend("0", inner),
            GoType::Map(inner) => descend("example.com/any", inner),
            GoType::Struct(fields) => fields.iter().for_each(|(name, inner)| descend(name, inner)),
            GoType::Quantity | GoType::IntOrString => found.push(keys.to_vec()),
            _ => {}
        }
    }

    #[test]
    fn a_built_in_object_still_decodes_once_its_free_text_is_withheld() {
        let mut withheld = Vec::new();
        for ([.., kind], go_type) in &BUILT_IN.kinds {
            let rule = FieldRule {
                withholds_free_text: true,
                ..FieldRule::for_kind(kind)
            };
            let mut fields = Vec::new();
            fields_with_a_syntax(go_type, &[], &mut fields);
            assert!(*kind != "Pod" || fields.len() > 20);
            fields.retain(|keys| rule.string_visibility(keys, "1234567") != Visibility::Shown);
            withheld.extend(
                fields
                    .iter()
                    .map(|keys| format!("{kind} {}", keys.join("."))),
            );
        }
        assert_eq!(withheld, [""; 0]);
    }
}
