//! Changes to the webhook's Service.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Edit, Place, SESSION_LABEL};
use crate::cluster::{Labels, kinds};
use crate::util::json::{Fields, typed};
use crate::util::text::shell_word;

/// Its selector, changed to select this session's pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Repoint {
    pub namespace: String,
    pub service: String,
    pub original: Labels,
    pub session: String,
}

/// One more port. It targets its own name, which no pod has, so only a slice of ours gives it endpoints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddedPort {
    pub namespace: String,
    pub service: String,
    pub name: String,
    pub port: u16,
}

fn patch_command(place: Place<'_>, patch_type: &str, patch: &Value) -> String {
    format!(
        "kubectl patch service {} -n {} --type {patch_type} -p {}",
        shell_word(place.name),
        shell_word(place.namespace),
        shell_word(&patch.to_string())
    )
}

impl Repoint {
    fn ours(&self) -> Value {
        json!({SESSION_LABEL: self.session})
    }
}

impl Edit for Repoint {
    fn place(&self) -> Place<'_> {
        Place {
            kind: kinds::SERVICES,
            namespace: &self.namespace,
            name: &self.service,
            field: "/spec/selector",
        }
    }

    fn key(&self) -> &str {
        "selector"
    }

    fn make(&self, object: &mut Value) -> bool {
        let selector = object.pointer_mut("/spec/selector");
        let unmoved =
            selector.filter(|selector| [json!(self.original), self.ours()].contains(selector));
        unmoved.map(|selector| *selector = self.ours()).is_some()
    }

    fn damage(&self, object: &Value) -> Option<&'static str> {
        (*object.at("/spec/selector") != self.ours()).then_some("changed the selector")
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
        patch_command(self.place(), "json", &patch)
    }
}

impl AddedPort {
    /// A record cannot have any other port removed.
    pub const PREFIX: &str = "tap-";

    fn is(&self, port: &Value) -> bool {
        self.name.starts_with(Self::PREFIX) && port["name"] == self.name
    }
}

impl Edit for AddedPort {
    fn place(&self) -> Place<'_> {
        Place {
            kind: kinds::SERVICES,
            namespace: &self.namespace,
            name: &self.service,
            field: "/spec/ports",
        }
    }

    fn key(&self) -> &str {
        "ports"
    }

    fn make(&self, object: &mut Value) -> bool {
        let Some(Value::Array(ports)) = object.pointer_mut("/spec/ports") else {
            return false;
        };
        if !ports.iter().any(|port| self.is(port)) {
            ports.push(json!({
                "name": self.name,
                "port": self.port,
                "protocol": "TCP",
                "targetPort": self.name,
            }));
        }
        true
    }

    fn damage(&self, object: &Value) -> Option<&'static str> {
        let is_there = object.list("/spec/ports").iter().any(|port| self.is(port));
        (!is_there).then_some("removed our port")
    }

    fn undo(&self, object: &mut Value) {
        if let Some(Value::Array(ports)) = object.pointer_mut("/spec/ports") {
            ports.retain(|port| !self.is(port));
        }
    }

    fn undo_by_hand(&self) -> String {
        let patch = json!({"spec": {"ports": [{"port": self.port, "$patch": "delete"}]}});
        patch_command(self.place(), "strategic", &patch)
    }
}
