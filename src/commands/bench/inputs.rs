//! The reviews to send: from review files, captures, or plain manifests.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use serde_json::{Value, json};

use crate::admission::{new_uid, wrap};
use crate::k8s::manifest::Manifests;
use crate::util::json::Fields;

#[derive(Default)]
pub struct Inputs {
    /// Reviews, and objects that still need one around them.
    pub items: Vec<Value>,
}

fn is_review(item: &Value) -> bool {
    item.kind().ends_with("Review") && item["request"].is_object()
}

fn can_be_sent(item: &Value) -> bool {
    let has_type = !item.kind().is_empty() && !item.text("/apiVersion").is_empty();
    has_type && (item.kind() != "AdmissionReview" || is_review(item))
}

/// Right for every built-in kind that a webhook is likely to see.
fn plural(kind: &str) -> String {
    match kind.to_ascii_lowercase() {
        name if name == "endpoints" => name,
        name if name.ends_with(['s', 'x']) || name.ends_with("ch") || name.ends_with("sh") => {
            name + "es"
        }
        name if name.ends_with('y') && !name.ends_with("ay") && !name.ends_with("ey") => {
            format!("{}ies", &name[..name.len() - 1])
        }
        name => name + "s",
    }
}

impl Inputs {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut items = Vec::new();
        for path in paths {
            let bytes = if path.is_file() {
                std::fs::read(path).unwrap_or_default()
            } else {
                Vec::new()
            };
            let found = match crate::capture::parse(path, &bytes)? {
                Some(calls) => calls.into_iter().map(|call| call.request).collect(),
                None => Manifests::read(std::slice::from_ref(path))?.objects(),
            };
            if found.is_empty() || !found.iter().all(can_be_sent) {
                bail!(
                    "{} is not a review with a `request`, a capture with calls, or a manifest with apiVersion and kind; give one of those",
                    path.display()
                );
            }
            items.extend(found);
        }
        Ok(Self { items })
    }

    /// `version` is that of the reviews that are made here.
    pub fn reviews(&self, version: &str) -> Vec<Value> {
        let built_in = [built_in_pod()];
        let items = if self.items.is_empty() {
            &built_in[..]
        } else {
            &self.items
        };
        let as_review = |item: &Value| match is_review(item) {
            true => item.clone(),
            false => wrap(item, "CREATE", &plural(item.kind()), version),
        };
        items.iter().map(as_review).collect()
    }

    /// The objects themselves, for the apiserver to build its own reviews.
    pub fn objects(&self) -> Vec<Value> {
        let objects = self.items.iter().map(|item| match is_review(item) {
            true => item.at("/request/object"),
            false => item,
        });
        objects
            .filter(|object| object.is_object())
            .cloned()
            .collect()
    }
}

fn built_in_pod() -> Value {
    let container = json!({
        "name": "app", "image": "registry.example.com/shop/app:1.0", "ports": [{"containerPort": 8080, "protocol": "TCP"}],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "128Mi"}},
        "securityContext": crate::k8s::pod_spec::security_context(None),
    });
    json!({"kind": "Pod", "apiVersion": "v1", "metadata": {"name": "webhook-tap-bench", "namespace": "default", "labels": {"app": "bench"}}, "spec": {"containers": [container]}})
}

/// A review that is serialised once, and gets a new uid for each call.
pub struct Template {
    text: Vec<u8>,
    uid_at: usize,
}

impl Template {
    pub fn new(mut review: Value, dry_run: bool) -> Result<Self> {
        let (uid, is_admission) = (new_uid(), review.kind() == "AdmissionReview");
        let request = review
            .get_mut("request")
            .filter(|request| request.is_object())
            .context("a review has no `request`")?;
        request["uid"] = uid.as_str().into();
        if is_admission {
            request["dryRun"] = dry_run.into();
            match request["options"].as_object_mut() {
                Some(options) if dry_run => drop(options.insert("dryRun".into(), json!(["All"]))),
                Some(options) => drop(options.shift_remove("dryRun")),
                None => {}
            }
        }
        let text = review.to_string();
        Ok(Self {
            uid_at: text.find(&uid).context("the uid is not in the review")?,
            text: text.into(),
        })
    }

    /// The body, and its uid.
    pub fn fresh(&self) -> (Bytes, String) {
        let (mut text, uid) = (self.text.clone(), new_uid());
        text[self.uid_at..][..uid.len()].copy_from_slice(uid.as_bytes());
        (text.into(), uid)
    }
}
