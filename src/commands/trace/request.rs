//! The request that is traced, and sending it as a dry run.

use std::time::Instant;

use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Request, header};
use serde_json::{Value, json};

use crate::admission::names_credentials;
use crate::cluster::{ApiError, Cluster, IMPERSONATE, Resource, if_permitted, kinds};
use crate::manifests::apply::{applied, merge_patch};
use crate::manifests::workload_pod::{controller_of, pod_of};
use crate::util::json::Fields;
use crate::util::units::millis;
use crate::webhooks::dry_run::{DryRun, without_bookkeeping};
use crate::webhooks::{Catalog, Write};

#[derive(Clone)]
pub struct Subject {
    pub resource: Resource,
    /// For an update, what the live object is to become.
    pub object: Value,
    pub live: Option<Value>,
    pub user: Option<String>,
    /// The workload whose pod this is.
    pub owner: Option<String>,
}

pub struct Answer {
    pub result: Result<Value, ApiError>,
    pub warnings: Vec<String>,
    pub took_ms: f64,
}

impl Answer {
    pub fn refusal(&self) -> Option<&str> {
        self.result.as_ref().err().map(|error| &*error.message)
    }
}

pub fn pods() -> Resource {
    Resource {
        version: "v1".into(),
        plural: "pods".into(),
        kind: "Pod".into(),
        namespaced: true,
        ..Resource::default()
    }
}

/// The apiserver does this before admission.
fn fold_string_data(secret: &mut Value) {
    let Some(members) = secret["stringData"].as_object().cloned() else {
        return;
    };
    let is_sound = members.values().all(Value::is_string);
    if is_sound && (secret["data"].is_object() || secret["data"].is_null()) {
        for (key, text) in members {
            secret["data"][key] = BASE64_STANDARD.encode(text.text("")).into();
        }
        secret["stringData"] = Value::Null;
    }
}

impl Subject {
    /// As `kubectl apply` would send it. The inner error says why it cannot be traced.
    pub async fn of_manifest(
        cluster: &Cluster,
        catalog: &Catalog,
        manifest: Value,
        namespace: &str,
    ) -> Result<Result<Self, String>> {
        let (resource, mut object) = match DryRun::place(catalog, manifest, namespace) {
            Ok(placed) => placed,
            Err(why) => return Ok(Err(why)),
        };
        if resource.group.is_empty() && resource.plural == "secrets" {
            fold_string_data(&mut object);
        }
        let live = match object.name() {
            // No object has such a name, and the apiserver will say so.
            name if name.is_empty() || name.contains(['/', '%']) => None,
            name => if_permitted(cluster.read(&resource.path(object.namespace(), name)).await)?,
        };
        let (live, object) = (live.map(without_bookkeeping), without_bookkeeping(object));
        Ok(Ok(Self {
            resource,
            object: live
                .as_ref()
                .map_or(object.clone(), |live| applied(live, &object)),
            live,
            user: None,
            owner: None,
        }))
    }

    /// With the reason if it cannot be sent as the controller's user.
    pub async fn pod_of(cluster: &Cluster, workload: &Value) -> Option<(Self, Option<String>)> {
        let (user, doubt) = match controller_of(workload) {
            None => (None, Some("its controller's user is not known".into())),
            Some(user) => match may_create_pods_as(cluster, &user, workload.namespace()).await {
                Ok(()) => (Some(user), None),
                Err(why) => (None, Some(why)),
            },
        };
        let pod = Self {
            resource: pods(),
            object: pod_of(workload)?,
            live: None,
            user,
            owner: Some(workload.title()),
        };
        Some((pod, doubt))
    }

    pub fn operation(&self) -> &'static str {
        if self.live.is_some() {
            "UPDATE"
        } else {
            "CREATE"
        }
    }

    /// Its write, once it has become `object`.
    pub fn write<'a>(&'a self, object: &'a Value) -> Write<'a> {
        Write {
            operation: self.operation(),
            resource: &self.resource,
            object,
            old_object: self.live.as_ref(),
        }
    }

    pub fn holds_credentials(&self) -> bool {
        names_credentials(&self.resource.kind)
    }

    pub fn name(&self) -> &str {
        match self.object.name() {
            "" => self.object.text("/metadata/generateName"),
            name => name,
        }
    }

    pub fn title(&self) -> String {
        let metadata = json!({"name": self.name(), "namespace": self.object.namespace()});
        json!({"kind": self.resource.kind, "metadata": metadata}).title()
    }

    /// Sends `object` in the subject's place. It is an error if the apiserver gives no answer.
    pub async fn send(&self, cluster: &Cluster, object: &Value, manager: &str) -> Result<Answer> {
        let path = |name| {
            let path = self.resource.path(self.object.namespace(), name);
            format!("{path}?dryRun=All&fieldValidation=Strict&fieldManager={manager}")
        };
        let (request, content_type, body) = match &self.live {
            None => (
                Request::post(path("")),
                "application/json",
                object.to_string(),
            ),
            Some(live) => (
                Request::patch(path(live.name())),
                "application/merge-patch+json",
                merge_patch(live, object).to_string(),
            ),
        };
        let request = request.header(header::CONTENT_TYPE, content_type);
        let request =
            (self.user.iter()).fold(request, |request, user| request.header(IMPERSONATE, user));
        let (cluster, start) = (cluster.without_retries(), Instant::now());
        let (answer, warnings) = cluster.exchange_with_warnings(request, body.into()).await;
        let took_ms = millis(start.elapsed());
        let result = match answer {
            Ok(text) => Ok(without_bookkeeping(serde_json::from_str(&text)?)),
            Err(error) if error.code.is_none() => bail!(error),
            Err(error) => Err(error),
        };
        Ok(Answer {
            result,
            warnings,
            took_ms,
        })
    }
}

async fn may_create_pods_as(cluster: &Cluster, user: &str, namespace: &str) -> Result<(), String> {
    let (identity, access) = tokio::join!(
        cluster.username_as(Some(user)),
        cluster.may_as(Some(user), "create", kinds::PODS, namespace, "")
    );
    match (identity, access) {
        (Err(error), _) if error.message.contains("cannot impersonate") => Err(format!(
            "permission denied: grant the verb impersonate on {user}"
        )),
        (Ok(seen), _) if seen.as_deref() != Some(user) => {
            Err(format!("you impersonate another user than {user}"))
        }
        (_, Some(false)) => Err(format!("{user} may not create pods in this cluster")),
        // A dead webhook may block these questions too.
        _ => Ok(()),
    }
}
