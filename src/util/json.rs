//! Reading objects as JSON, where they are edited. Types would drop the fields that they do not
//! know.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// A part of a manifest as its type. One that is absent, or that the apiserver would refuse, is the
/// default.
pub fn typed<T: DeserializeOwned + Default>(part: &Value) -> T {
    T::deserialize(part).unwrap_or_default()
}

/// Reads the fields of a Kubernetes object, with an empty value for each that is absent.
pub trait Fields {
    /// The string at a JSON Pointer, or an empty one.
    fn text(&self, pointer: &str) -> &str;
    /// The items at a JSON Pointer, or none.
    fn list(&self, pointer: &str) -> &[Value];
    /// The value at a JSON Pointer, or null.
    fn at(&self, pointer: &str) -> &Value;

    fn kind(&self) -> &str;
    fn name(&self) -> &str;
    fn namespace(&self) -> &str;

    /// `Deployment shop/web`
    fn title(&self) -> String {
        match self.namespace() {
            "" => format!("{} {}", self.kind(), self.name()),
            namespace => format!("{} {namespace}/{}", self.kind(), self.name()),
        }
    }

    /// The port number at a JSON Pointer.
    fn port(&self, pointer: &str) -> Option<u16> {
        self.at(pointer).as_u64()?.try_into().ok()
    }
}

impl Fields for Value {
    // Searches ask these three of every object, and following a pointer allocates at each step.
    fn kind(&self) -> &str {
        self["kind"].as_str().unwrap_or_default()
    }

    fn name(&self) -> &str {
        self["metadata"]["name"].as_str().unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        self["metadata"]["namespace"].as_str().unwrap_or_default()
    }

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

/// What a parsed value takes in memory beside its text, roughly. A list or a map takes twice that.
const VALUE_WEIGHT: usize = 200;

/// The bytes of memory that a value takes, roughly.
pub fn weight(value: &Value) -> usize {
    let member = |(key, value): (&String, &Value)| key.len() + weight(value);
    let own = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => VALUE_WEIGHT + items.iter().map(weight).sum::<usize>(),
        Value::Object(members) => VALUE_WEIGHT + members.iter().map(member).sum::<usize>(),
        _ => 0,
    };
    VALUE_WEIGHT + own
}

/// The `weight` that JSON would have, found without building it.
pub fn weight_of_text(json: &[u8]) -> usize {
    let mut values = 1;
    let mut is_quoted = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' => {
                bytes.next();
            }
            b',' if !is_quoted => values += 1,
            b'[' | b'{' if !is_quoted => values += 2,
            _ => {}
        }
    }
    values * VALUE_WEIGHT + json.len()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_weighs_what_its_value_does() {
        let json = r#"{"a":[1,[2],"x,\"[{"],"b":{"c":null}}"#;
        let values = weight(&serde_json::from_str(json).unwrap()) / VALUE_WEIGHT;
        assert_eq!(values, 12);
        assert_eq!(weight_of_text(json.as_bytes()) / VALUE_WEIGHT, values);
    }
}
