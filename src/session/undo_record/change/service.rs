//! Changes to the webhook's Service.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ObjectField, Reversible, Reversion};
use crate::cluster::{Labels, kinds};
use crate::session::undo_record::SESSION_LABEL;
use crate::util::json::{Fields, typed};
use crate::util::text::shell_word;

/// A Service's selector, changed to select this session's proxy pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SelectorChange {
    pub namespace: String,
    pub service: String,
    pub original: Labels,
    pub session: String,
}

/// A port that is added to a Service. Its `targetPort` is its own name, which no pod has, so only
/// an EndpointSlice of ours gives it endpoints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddedServicePort {
    pub namespace: String,
    pub service: String,
    pub name: String,
    pub port: u16,
}

fn patch_command(target: ObjectField<'_>, patch_type: &str, patch: &Value) -> String {
    format!(
        "kubectl patch service {} -n {} --type {patch_type} -p {}",
        shell_word(target.name),
        shell_word(target.namespace),
        shell_word(&patch.to_string())
    )
}

impl SelectorChange {
    fn ours(&self) -> Value {
        json!({SESSION_LABEL: self.session})
    }
}

impl Reversible for SelectorChange {
    fn target(&self) -> ObjectField<'_> {
        ObjectField {
            kind: kinds::SERVICES,
            namespace: &self.namespace,
            name: &self.service,
            field: "/spec/selector",
        }
    }

    fn managed_field(&self) -> &str {
        "selector"
    }

    fn make(&self, object: &mut Value) -> bool {
        let Some(selector) = object.pointer_mut("/spec/selector") else {
            return false;
        };
        if *selector != json!(self.original) && *selector != self.ours() {
            return false;
        }
        *selector = self.ours();
        true
    }

    fn reverted_by_others(&self, object: &Value) -> Option<Reversion> {
        (*object.at("/spec/selector") != self.ours()).then_some(Reversion::SelectorChanged)
    }

    fn undo(&self, object: &mut Value) {
        let mut theirs: Labels = typed(object.at("/spec/selector"));
        if theirs
            .remove(SESSION_LABEL)
            .is_some_and(|session| session == self.session)
        {
            // A merge may have put its owner's keys back beside ours.
            let mut selector = self.original.clone();
            selector.extend(theirs);
            object["spec"]["selector"] = json!(selector);
        }
    }

    fn undo_by_hand(&self) -> String {
        let patch = json!([{"op": "replace", "path": "/spec/selector", "value": self.original}]);
        patch_command(self.target(), "json", &patch)
    }
}

impl AddedServicePort {
    /// The start of the port's name. No other port is ever removed, whatever a record says.
    pub const PREFIX: &str = "tap-";

    fn is_this_port(&self, port: &Value) -> bool {
        self.name.starts_with(Self::PREFIX) && port["name"] == self.name
    }
}

impl Reversible for AddedServicePort {
    fn target(&self) -> ObjectField<'_> {
        ObjectField {
            kind: kinds::SERVICES,
            namespace: &self.namespace,
            name: &self.service,
            field: "/spec/ports",
        }
    }

    fn managed_field(&self) -> &str {
        "ports"
    }

    fn make(&self, object: &mut Value) -> bool {
        let Some(Value::Array(ports)) = object.pointer_mut("/spec/ports") else {
            return false;
        };
        if !ports.iter().any(|port| self.is_this_port(port)) {
            ports.push(json!({
                "name": self.name,
                "port": self.port,
                "protocol": "TCP",
                "targetPort": self.name,
            }));
        }
        true
    }

    fn reverted_by_others(&self, object: &Value) -> Option<Reversion> {
        let is_there = object
            .list("/spec/ports")
            .iter()
            .any(|port| self.is_this_port(port));
        (!is_there).then_some(Reversion::ServicePortRemoved)
    }

    fn undo(&self, object: &mut Value) {
        if let Some(Value::Array(ports)) = object.pointer_mut("/spec/ports") {
            ports.retain(|port| !self.is_this_port(port));
        }
    }

    fn undo_by_hand(&self) -> String {
        let patch = json!({"spec": {"ports": [{"port": self.port, "$patch": "delete"}]}});
        patch_command(self.target(), "strategic", &patch)
    }
}
