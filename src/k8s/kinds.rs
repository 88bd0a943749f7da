//! The kinds of object that the commands read, and where the API serves them.

use serde_json::{Value, json};

use super::ApiError;
use super::discovery::api_path;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
    /// How many to list at a time.
    pub(super) page: usize,
}

const fn kind(api_version: &'static str, kind: &'static str, plural: &'static str) -> Kind {
    Kind {
        api_version,
        kind,
        plural,
        page: 500,
    }
}

pub const MUTATING: Kind = kind(
    "admissionregistration.k8s.io/v1",
    "MutatingWebhookConfiguration",
    "mutatingwebhookconfigurations",
);
pub const VALIDATING: Kind = kind(
    "admissionregistration.k8s.io/v1",
    "ValidatingWebhookConfiguration",
    "validatingwebhookconfigurations",
);
pub const CRDS: Kind = Kind {
    page: 50,
    ..kind(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "customresourcedefinitions",
    )
};
pub const API_SERVICES: Kind = kind("apiregistration.k8s.io/v1", "APIService", "apiservices");
pub const SERVICES: Kind = kind("v1", "Service", "services");
pub const SECRETS: Kind = kind("v1", "Secret", "secrets");
pub const PODS: Kind = kind("v1", "Pod", "pods");
pub const DEPLOYMENTS: Kind = kind("apps/v1", "Deployment", "deployments");
pub const STATEFUL_SETS: Kind = kind("apps/v1", "StatefulSet", "statefulsets");
pub const DAEMON_SETS: Kind = kind("apps/v1", "DaemonSet", "daemonsets");
pub const NETWORK_POLICIES: Kind = kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies");
pub const ROLES: Kind = kind("rbac.authorization.k8s.io/v1", "Role", "roles");
pub const ROLE_BINDINGS: Kind = kind(
    "rbac.authorization.k8s.io/v1",
    "RoleBinding",
    "rolebindings",
);
pub const CLUSTER_ROLES: Kind = kind(
    "rbac.authorization.k8s.io/v1",
    "ClusterRole",
    "clusterroles",
);
pub const CLUSTER_ROLE_BINDINGS: Kind = kind(
    "rbac.authorization.k8s.io/v1",
    "ClusterRoleBinding",
    "clusterrolebindings",
);
pub const SERVICE_ACCOUNTS: Kind = kind("v1", "ServiceAccount", "serviceaccounts");
pub const CONFIG_MAPS: Kind = kind("v1", "ConfigMap", "configmaps");
pub const NAMESPACES: Kind = kind("v1", "Namespace", "namespaces");
pub const NODES: Kind = kind("v1", "Node", "nodes");
pub const LEASES: Kind = kind("coordination.k8s.io/v1", "Lease", "leases");
pub const ENDPOINT_SLICES: Kind = kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");
pub const POD_LOGS: Kind = kind("v1", "Pod", "pods/log");
pub const PORT_FORWARDS: Kind = kind("v1", "Pod", "pods/portforward");

impl Kind {
    pub fn version(self) -> &'static str {
        self.api_version.rsplit('/').next().unwrap_or_default()
    }

    pub fn group(self) -> &'static str {
        self.api_version
            .split_once('/')
            .map_or("", |(group, _)| group)
    }

    /// As RBAC and kubectl write it: `deployments.apps`.
    pub fn resource(self) -> String {
        format!("{}.{}", self.plural, self.group())
            .trim_end_matches('.')
            .to_owned()
    }

    /// An empty namespace or name is left out.
    pub fn path(self, namespace: &str, name: &str) -> String {
        api_path(self.api_version, self.plural, namespace, name)
    }

    /// Puts `apiVersion` and `kind` first. The items of a list come without them.
    pub fn labelled(self, object: Value) -> Value {
        let mut labelled = json!({"apiVersion": self.api_version, "kind": self.kind});
        if let (Some(members), Value::Object(rest)) = (labelled.as_object_mut(), object) {
            members.extend(rest);
        }
        labelled
    }

    /// Says which permission to grant, if that is what was missing.
    pub(super) fn refused(self, verb: &str, namespace: &str, mut error: ApiError) -> ApiError {
        let scope = if namespace.is_empty() {
            String::new()
        } else {
            format!(" in the namespace {namespace}")
        };
        match error.code {
            Some(403) => {
                error.message = format!(
                    "permission denied: grant the verb {verb} on {}{scope}",
                    self.resource()
                )
            }
            Some(401) => {
                error.message =
                    "the apiserver does not accept these credentials; log in again".into()
            }
            Some(_) => {
                error.message = format!(
                    "cannot {verb} {}{scope}: {}",
                    self.resource(),
                    error.message
                )
            }
            None => {}
        }
        error
    }
}
