//! TRANSITIONAL: old names. Each forwards to the one to use.

use serde_json::Value;

use super::kinds::{self, Kind};
use super::permissions::Permission;
use super::{ApiError, Cluster};
use crate::session::undo_record::Undo;
use crate::session::watch::places;

pub type Need = (&'static str, Kind, String, String);

impl From<Need> for Permission {
    fn from((verb, kind, namespace, name): Need) -> Self {
        Self::new(verb, kind, &namespace, &name)
    }
}

pub fn for_undo(undo: &Undo) -> Vec<Need> {
    let mut needs = vec![("create", kinds::VALIDATING, String::new(), String::new())];
    let on_record = |verb| (verb, kinds::VALIDATING, String::new(), undo.record_name());
    needs.extend(["get", "patch", "delete"].map(on_record));
    for place in places(&undo.changes) {
        needs.extend(
            ["get", "patch"]
                .map(|verb| (verb, place.kind, place.namespace.into(), place.name.into())),
        );
        if !undo.copies.is_empty() {
            needs.extend(
                ["create", "patch", "delete"]
                    .map(|verb| (verb, place.kind, String::new(), String::new())),
            );
        }
    }
    needs
}

impl Kind {
    pub fn labelled(self, object: Value) -> Value {
        self.with_type_meta(object)
    }

    pub fn refused(self, verb: &str, namespace: &str, error: ApiError) -> ApiError {
        self.describe_error(verb, namespace, error)
    }
}

impl Cluster {
    pub fn aim(&self, command: &str) -> String {
        self.with_cluster_flags(command)
    }

    pub fn take_over(&self, line: &str) {
        self.accept_renewal(line)
    }
}
