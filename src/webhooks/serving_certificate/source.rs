//! Where a sidecar reads the webhook's certificate, and what it needs for that.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::settings::Settings;
use super::volume;
use crate::cluster::{ObjectName, kinds};
use crate::util::json::Fields;
use crate::webhooks::workload::{Objects, Workload};

/// Parts of the flags with which webhooks ask their callers for a certificate.
const CLIENT_CHECKS: [&str; 4] = ["client-ca", "client_ca", "clientca", "kube-ca-pem"];

pub enum Source {
    /// The files' paths are relative to the volume's root.
    Volume {
        name: String,
        certificate: String,
        key: String,
    },
    Secret(ObjectName),
}

impl Source {
    pub(super) fn secret(target: &Workload, secret: &ObjectName) -> Result<Self> {
        let namespace = if secret.namespace.is_empty() {
            &target.namespace
        } else {
            &secret.namespace
        };
        if namespace.is_empty() || target.namespace.is_empty() {
            bail!(
                "the namespace of {} is not known, and its Role needs it; give --service NS/NAME",
                target.object.title()
            );
        }
        Ok(Self::Secret(ObjectName {
            namespace: namespace.clone(),
            name: secret.name.clone(),
        }))
    }

    /// What may keep a sidecar with this certificate from passing calls on.
    pub fn warnings(&self, objects: Objects<'_>, target: &Workload) -> Vec<String> {
        let settings = Settings::of(objects, target);
        let asking = CLIENT_CHECKS.iter().find_map(|part| settings.find(part));
        let mutual = asking.map(|setting| {
            format!(
                "{} has {}: if it requires the apiserver's client certificate, EVERY CALL WILL FAIL \
                 until the sidecar has one of its own; pass the proxy's mTLS flags with --proxy-arg",
                target.object.title(),
                setting.name
            )
        });
        mutual
            .into_iter()
            .chain(self.doubt(objects, target))
            .collect()
    }

    fn doubt(&self, objects: Objects<'_>, target: &Workload) -> Option<String> {
        let Self::Volume { name, key, .. } = self else {
            return None;
        };
        let volume = volume::named(target, name)?;
        if volume::Contents::of(objects, target, volume).may_be_absent {
            return Some(format!(
                "the Secret of the volume {name} is optional and was not found; the sidecar serves no call until it exists"
            ));
        }
        // Files that a program writes have an owner and a mode that no manifest shows.
        let is_from_kubelet = ["secret", "projected", "configMap"]
            .iter()
            .any(|kind| volume[kind].is_object());
        (!is_from_kubelet).then(|| {
            format!(
                "the volume {name} is not a Secret, so it was not checked that the sidecar may read {key} there; \
                 if only its owner may, give that user with --run-as-user"
            )
        })
    }

    /// The right to read that one Secret, for the pod's service account.
    pub fn permissions(&self, target: &Workload) -> Vec<Value> {
        let Self::Secret(secret) = self else {
            return Vec::new();
        };
        let metadata = json!({"name": target.role_name(), "namespace": secret.namespace});
        let account = ["serviceAccountName", "serviceAccount"]
            .iter()
            .find_map(|field| target.pod()[field].as_str())
            .unwrap_or("default");
        let rule = json!({
            "apiGroups": [""],
            "resources": ["secrets"],
            "resourceNames": [secret.name],
            "verbs": ["get", "list", "watch"],
        });
        vec![
            kinds::ROLES.labelled(json!({"metadata": metadata, "rules": [rule]})),
            kinds::ROLE_BINDINGS.labelled(json!({
                "metadata": metadata,
                "roleRef": {"apiGroup": kinds::ROLES.group, "kind": "Role", "name": target.role_name()},
                "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": target.namespace}],
            })),
        ]
    }
}
