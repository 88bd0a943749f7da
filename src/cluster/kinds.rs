//! The kinds of object that the commands read, and where the API serves them.

use k8s_openapi::api::{admissionregistration, apps, batch, core, discovery, networking, rbac};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::api::{ApiResource, GroupVersionKind};
use serde_json::{Value, json};

use super::ApiError;
use super::discovery::{ServedResource, api_path};

/// A kind of object whose group, version and resource name are known without discovery. The
/// constants in this module are the ones that commands use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub api_version: &'static str,
    pub group: &'static str,
    pub version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

pub const MUTATING: Kind = Kind::of::<admissionregistration::v1::MutatingWebhookConfiguration>();
pub const VALIDATING: Kind =
    Kind::of::<admissionregistration::v1::ValidatingWebhookConfiguration>();
pub const POLICIES: Kind = Kind::of::<admissionregistration::v1::ValidatingAdmissionPolicy>();
pub const POLICY_BINDINGS: Kind =
    Kind::of::<admissionregistration::v1::ValidatingAdmissionPolicyBinding>();
pub const CRDS: Kind = Kind::of::<CustomResourceDefinition>();
pub const API_SERVICES: Kind = Kind::of::<APIService>();
pub const SERVICES: Kind = Kind::of::<core::v1::Service>();
pub const SECRETS: Kind = Kind::of::<core::v1::Secret>();
pub const PODS: Kind = Kind::of::<core::v1::Pod>();
pub const SERVICE_ACCOUNTS: Kind = Kind::of::<core::v1::ServiceAccount>();
pub const CONFIG_MAPS: Kind = Kind::of::<core::v1::ConfigMap>();
pub const NODES: Kind = Kind::of::<core::v1::Node>();
pub const DEPLOYMENTS: Kind = Kind::of::<apps::v1::Deployment>();
pub const REPLICA_SETS: Kind = Kind::of::<apps::v1::ReplicaSet>();
pub const JOBS: Kind = Kind::of::<batch::v1::Job>();
pub const STATEFUL_SETS: Kind = Kind::of::<apps::v1::StatefulSet>();
pub const DAEMON_SETS: Kind = Kind::of::<apps::v1::DaemonSet>();
pub const NETWORK_POLICIES: Kind = Kind::of::<networking::v1::NetworkPolicy>();
pub const ROLES: Kind = Kind::of::<rbac::v1::Role>();
pub const ROLE_BINDINGS: Kind = Kind::of::<rbac::v1::RoleBinding>();
pub const CLUSTER_ROLES: Kind = Kind::of::<rbac::v1::ClusterRole>();
pub const CLUSTER_ROLE_BINDINGS: Kind = Kind::of::<rbac::v1::ClusterRoleBinding>();
pub const ENDPOINT_SLICES: Kind = Kind::of::<discovery::v1::EndpointSlice>();
pub const CERTIFICATES: Kind = Kind {
    api_version: "cert-manager.io/v1",
    group: "cert-manager.io",
    version: "v1",
    kind: "Certificate",
    plural: "certificates",
};
pub const POD_LOGS: Kind = Kind {
    plural: "pods/log",
    ..PODS
};
pub const EXECS: Kind = Kind {
    plural: "pods/exec",
    ..PODS
};
pub const PORT_FORWARDS: Kind = Kind {
    plural: "pods/portforward",
    ..PODS
};

impl Kind {
    pub const fn of<K: k8s_openapi::Resource>() -> Self {
        Self {
            api_version: K::API_VERSION,
            group: K::GROUP,
            version: K::VERSION,
            kind: K::KIND,
            plural: K::URL_PATH_SEGMENT,
        }
    }

    pub fn api_resource(self) -> ApiResource {
        ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(self.group, self.version, self.kind),
            self.plural,
        )
    }

    /// The resource as discovery would list it.
    pub fn served(self, namespaced: bool) -> ServedResource {
        ServedResource {
            group: self.group.into(),
            version: self.version.into(),
            plural: self.plural.into(),
            kind: self.kind.into(),
            namespaced,
            ..ServedResource::default()
        }
    }

    /// How many objects to list at a time. A CRD's schemas run to megabytes.
    pub fn page_size(self) -> u32 {
        if self == CRDS { 50 } else { 500 }
    }

    /// The resource as RBAC and kubectl write it, such as `deployments.apps`.
    pub fn resource(self) -> String {
        format!("{}.{}", self.plural, self.group)
            .trim_end_matches('.')
            .to_owned()
    }

    /// The path of an object, or of its collection. An empty namespace or name is left out.
    pub fn path(self, namespace: &str, name: &str) -> String {
        api_path(&self.api_resource(), namespace, name)
    }

    /// The object with `apiVersion` and `kind` in front. The items of a list come without them.
    pub fn with_type_meta(self, object: Value) -> Value {
        let mut typed = json!({"apiVersion": self.api_version, "kind": self.kind});
        if let (Some(members), Value::Object(rest)) = (typed.as_object_mut(), object) {
            members.extend(rest);
        }
        typed
    }

    /// Words the error of a request for this kind. For a 403 it says which permission to grant.
    pub fn describe_error(self, verb: &str, namespace: &str, mut error: ApiError) -> ApiError {
        let scope = if namespace.is_empty() {
            String::new()
        } else {
            format!(" in the namespace {namespace}")
        };
        let resource = self.resource();
        error.message = match error.code {
            Some(403) => format!("permission denied: grant the verb {verb} on {resource}{scope}"),
            Some(401) => "the apiserver does not accept these credentials; log in again".into(),
            Some(_) => format!("cannot {verb} {resource}{scope}: {}", error.message),
            None => error.message,
        };
        error
    }
}
