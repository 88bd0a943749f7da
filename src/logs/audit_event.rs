//! An event of the apiserver's audit log, as far as it bears on admission.

use std::borrow::Cow;
use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::admission::built_in_kind;
use crate::record::{MAX_NAME, RequestSummary};
use crate::util::json::Fields;
use crate::util::text::capped;

/// The subresources whose requests are admitted as a CONNECT.
const CONNECTIONS: [&str; 4] = ["exec", "attach", "portforward", "proxy"];

/// An `audit.k8s.io/v1` Event. People often keep only some of its fields, so few are required.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AuditEvent<'a> {
    #[serde(borrow, default)]
    api_version: Cow<'a, str>,
    #[serde(rename = "auditID", borrow, default)]
    pub id: Cow<'a, str>,
    #[serde(borrow)]
    stage: Cow<'a, str>,
    #[serde(rename = "requestURI", borrow, default)]
    uri: Cow<'a, str>,
    #[serde(borrow, default)]
    verb: Cow<'a, str>,
    user: Option<UserInfo>,
    impersonated_user: Option<UserInfo>,
    object_ref: Option<ObjectReference>,
    pub response_status: Option<ResponseStatus>,
    #[serde(borrow)]
    pub request_object: Option<&'a RawValue>,
    #[serde(borrow)]
    response_object: Option<&'a RawValue>,
    #[serde(default)]
    pub request_received_timestamp: Timestamp,
    /// A cloud's form may lack it.
    pub stage_timestamp: Option<Timestamp>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct UserInfo {
    username: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ObjectReference {
    api_group: Option<String>,
    api_version: Option<String>,
    resource: Option<String>,
    subresource: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
}

/// The apiserver's answer. It has a message only if it is a refusal.
#[derive(Clone, Default, Deserialize)]
pub struct ResponseStatus {
    pub code: Option<u16>,
    pub message: Option<String>,
}

impl AuditEvent<'_> {
    /// Whether this is an event at all, and not other JSON with a `stage`.
    pub fn is_event(&self) -> bool {
        !self.id.is_empty() || self.api_version.starts_with("audit.k8s.io/")
    }

    /// Whether this is the last event of its request, which has all the annotations.
    pub fn is_final(&self) -> bool {
        matches!(&*self.stage, "ResponseComplete" | "Panic")
    }

    /// Who asked for what, as a review would have said.
    pub fn summary(&self) -> RequestSummary {
        let no_object = ObjectReference::default();
        let object = self.object_ref.as_ref().unwrap_or(&no_object);
        let user = self.impersonated_user.as_ref().or(self.user.as_ref());
        let text = |text: &Option<String>| text.as_deref().map(|text| capped(text, MAX_NAME));
        let (group, resource) = (
            text(&object.api_group).unwrap_or_default(),
            text(&object.resource),
        );
        let kind = resource
            .as_deref()
            .and_then(|plural| built_in_kind(&group, plural));
        RequestSummary {
            operation: Some(self.operation(object).into()),
            // Of a custom resource the log has only the plural.
            kind: kind.map(str::to_owned).or_else(|| resource.clone()),
            group: Some(group),
            version: text(&object.api_version),
            resource,
            subresource: text(&object.subresource),
            namespace: text(&object.namespace),
            name: text(&object.name).or_else(|| text(&self.generated_name())),
            user: user.and_then(|user| text(&user.username)),
            dry_run: Some(self.is_dry_run()),
            ..RequestSummary::default()
        }
    }

    fn operation(&self, object: &ObjectReference) -> &'static str {
        let has_created = self
            .response_status
            .as_ref()
            .is_some_and(|status| status.code == Some(201));
        match &*self.verb {
            _ if CONNECTIONS.contains(&object.subresource.as_deref().unwrap_or_default()) => {
                "CONNECT"
            }
            "delete" | "deletecollection" => "DELETE",
            "update" | "patch" if !has_created => "UPDATE",
            _ => "CREATE",
        }
    }

    /// A deletion may have its options in its body.
    fn is_dry_run(&self) -> bool {
        let (_, query) = self.uri.split_once('?').unwrap_or_default();
        query.split('&').any(|pair| pair == "dryRun=All")
            || (self.verb.starts_with("delete")
                && !parsed(self.request_object).list("/dryRun").is_empty())
    }

    /// The name that the apiserver chose, or else its prefix. Only a body has either.
    fn generated_name(&self) -> Option<String> {
        let text_at = |body, pointer| parsed(body).at(pointer).as_str().map(str::to_owned);
        text_at(self.response_object, "/metadata/name")
            .or_else(|| text_at(self.request_object, "/metadata/generateName"))
    }
}

/// A body, or null if the log's level leaves it out.
pub fn parsed(body: Option<&RawValue>) -> Value {
    body.and_then(|body| serde_json::from_str(body.get()).ok())
        .unwrap_or_default()
}
