//! Reading objects as JSON, where they are edited. Types would drop the fields that they do not know.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// A part of a manifest as its type. One that is absent, or that the apiserver would refuse, is the default.
pub fn typed<T: DeserializeOwned + Default>(part: &Value) -> T {
    T::deserialize(part).unwrap_or_default()
}

pub trait Fields {
    /// The string at a JSON Pointer, or an empty one.
    fn text(&self, pointer: &str) -> &str;
    /// The items at a JSON Pointer, or none.
    fn list(&self, pointer: &str) -> &[Value];
    fn at(&self, pointer: &str) -> &Value;

    fn kind(&self) -> &str {
        self.text("/kind")
    }

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn namespace(&self) -> &str {
        self.text("/metadata/namespace")
    }

    /// `Deployment shop/web`
    fn title(&self) -> String {
        match self.namespace() {
            "" => format!("{} {}", self.kind(), self.name()),
            namespace => format!("{} {namespace}/{}", self.kind(), self.name()),
        }
    }

    fn port(&self, pointer: &str) -> Option<u16> {
        self.at(pointer).as_u64()?.try_into().ok()
    }
}

impl Fields for Value {
    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    fn list(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }

    fn at(&self, pointer: &str) -> &Value {
        self.pointer(pointer).unwrap_or(&Value::Null)
    }
}

/// Whether `value` has all that `part` has. For anything but objects, that is equality.
pub fn includes(value: &Value, part: &Value) -> bool {
    match part {
        Value::Object(members) => members
            .iter()
            .all(|(key, member)| includes(&value[key], member)),
        _ => value == part,
    }
}
