//! TRANSITIONAL: old names. Each forwards to the one to use.

use serde_json::Value;

use super::ApiError;
use super::kinds::Kind;
use super::permissions::Permission;

pub type Need = (&'static str, Kind, String, String);

impl From<Need> for Permission {
    fn from((verb, kind, namespace, name): Need) -> Self {
        Self::new(verb, kind, &namespace, &name)
    }
}

impl Kind {
    pub fn labelled(self, object: Value) -> Value {
        self.with_type_meta(object)
    }

    pub fn refused(self, verb: &str, namespace: &str, error: ApiError) -> ApiError {
        self.describe_error(verb, namespace, error)
    }
}
