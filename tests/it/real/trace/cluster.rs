//! An apiserver, and webhooks that each do what a closure says.

use std::collections::HashMap;
use std::process::Command;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::apiserver::{Apiserver, MINOR, by_service};
use crate::support::pki::CA;
use crate::support::process::{Process, run};
use crate::support::webhook::{Act, Webhook, respond};

pub const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";

/// A webhook's logic: from a request to the response, or to null for a call that hangs.
type WebhookBehaviour = Arc<dyn Fn(&Value) -> Value + Send + Sync>;

/// A real apiserver, and one server behind all the webhooks of a test.
pub struct TraceCluster {
    pub apiserver: Apiserver,
    pub server: Webhook,
    behaviours: Arc<Mutex<HashMap<String, WebhookBehaviour>>>,
    pub folder: TempDir,
}

/// The exit code and the output of one run of `trace`.
pub struct TraceOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Whether the apiserver serves ValidatingAdmissionPolicy without being told to.
pub fn has_policies() -> bool {
    *MINOR >= 30
}

/// Whether the apiserver's metrics have a policy's time. Before 1.32 they say 0 for each.
pub fn times_policies() -> bool {
    *MINOR >= 32
}

pub fn allowed() -> Value {
    json!({"allowed": true})
}

pub fn denied(message: &str) -> Value {
    json!({"allowed": false, "status": {"message": message}})
}

pub fn add(path: &str, value: Value) -> Value {
    let patch = json!([{"op": "add", "path": path, "value": value}]);
    json!({
        "allowed": true,
        "patchType": "JSONPatch",
        "patch": BASE64_STANDARD.encode(patch.to_string()),
    })
}

/// The object with these fields added or replaced.
pub fn with(mut entry: Value, fields: Value) -> Value {
    entry
        .as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    entry
}

pub fn rules(resource: &str) -> Value {
    let group = match resource {
        "deployments" | "replicasets" => "apps",
        "knobs" => "example.com",
        _ => "",
    };
    json!([{
        "operations": ["CREATE", "UPDATE"],
        "apiGroups": [group],
        "apiVersions": ["v1"],
        "resources": [resource],
    }])
}

pub fn entry(name: &str, resource: &str, port: u16, path: &str) -> Value {
    json!({
        "name": format!("{name}.example.com"),
        "clientConfig": by_service(port, path, &CA.chain),
        "rules": rules(resource),
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    })
}

pub fn workload(kind: &str, fields: Value) -> Value {
    let labels = json!({"app": "web"});
    let spec = json!({
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod()["spec"]},
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": "web"},
        "spec": with(spec, fields),
    })
}

pub fn pod() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "web", "labels": {"app": "web"}},
        "spec": {"containers": [{"name": "app", "image": "app:1"}]},
    })
}

pub fn config_map(data: Value) -> Value {
    let metadata = json!({"name": "settings", "labels": {"app": "web"}});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
}

/// Creates a policy for a resource, and its binding.
pub fn create_policy(apiserver: &Apiserver, name: &str, resource: &str, action: &str, spec: Value) {
    let spec = with(
        json!({"matchConstraints": {"resourceRules": rules(resource)}}),
        spec,
    );
    let binding = json!({"policyName": name, "validationActions": [action]});
    for (plural, spec) in [
        ("validatingadmissionpolicies", spec),
        ("validatingadmissionpolicybindings", binding),
    ] {
        let object = json!({"metadata": {"name": name}, "spec": spec});
        apiserver.create(&format!("{ADMISSION}/{plural}"), &object);
    }
}

impl TraceCluster {
    pub fn start() -> Self {
        Self::on(Apiserver::start(&[]))
    }

    pub fn on(apiserver: Apiserver) -> Self {
        let behaviours = Arc::<Mutex<HashMap<String, WebhookBehaviour>>>::default();
        let shared = behaviours.clone();
        let server = Webhook::start(move |request| {
            let name = request.second_word()[1..].split('?').next().unwrap();
            let behaviour = shared.lock().unwrap()[name].clone();
            match behaviour(&request.json()["request"]) {
                Value::Null => vec![Act::Hang],
                response => vec![respond(request, response)],
            }
        });
        Self {
            apiserver,
            server,
            behaviours,
            folder: TempDir::new().unwrap(),
        }
    }

    /// Serves a behaviour, and returns the entry that would register it.
    pub fn hook(
        &self,
        name: &str,
        resource: &str,
        behaviour: impl Fn(&Value) -> Value + Send + Sync + 'static,
    ) -> Value {
        self.behaviours
            .lock()
            .unwrap()
            .insert(name.into(), Arc::new(behaviour));
        entry(name, resource, self.server.port, &format!("/{name}"))
    }

    pub fn calls_to(&self, name: &str) -> usize {
        let is_to_it = |target: &str| target.starts_with(&format!("/{name}?"));
        let requests = self.server.requests();
        requests
            .iter()
            .filter(|request| is_to_it(request.second_word()))
            .count()
    }

    /// A policy that wants `expression` to hold for a resource.
    pub fn policy(&self, name: &str, resource: &str, action: &str, spec: Value) {
        create_policy(&self.apiserver, name, resource, action, spec);
    }

    /// Defines the custom resource Knob, which takes any fields.
    pub fn define_knobs(&self) {
        self.define_knobs_with(
            json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}),
        );
    }

    pub fn define_knobs_with(&self, schema: Value) {
        let schema = json!({"openAPIV3Schema": schema});
        self.apply(&json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": "knobs.example.com"},
            "spec": {"group": "example.com", "scope": "Namespaced", "names": {"plural": "knobs", "kind": "Knob"},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}]},
        }));
        run(&mut self
            .apiserver
            .kubectl("wait --for=condition=Established crd/knobs.example.com"));
    }

    pub fn file(&self, objects: &[Value]) -> String {
        let path = self.folder.path().join("objects.yaml");
        let documents: Vec<_> = objects.iter().map(Value::to_string).collect();
        std::fs::write(&path, documents.join("\n---\n")).unwrap();
        path.to_str().unwrap().into()
    }

    pub fn apply(&self, object: &Value) {
        run(self
            .apiserver
            .kubectl("apply -f")
            .arg(self.file(std::slice::from_ref(object))));
    }

    pub fn command(&self, objects: &[Value], flags: &str) -> Command {
        self.apiserver
            .webhook_tap(&format!("trace -f {} {flags}", self.file(objects)))
    }

    /// Runs a command to its end, and asserts that it left nothing in the cluster.
    #[track_caller]
    pub fn finish(&self, command: &mut Command) -> TraceOutput {
        let mut process = Process::start(command);
        let code = process.exit_code().unwrap();
        assert_eq!(
            self.leftovers(),
            Vec::<String>::new(),
            "{}",
            process.stderr.text()
        );
        TraceOutput {
            code,
            stdout: process.stdout.text(),
            stderr: process.stderr.text(),
        }
    }

    #[track_caller]
    pub fn trace(&self, object: &Value, flags: &str) -> TraceOutput {
        self.finish(&mut self.command(std::slice::from_ref(object), &format!("--yes {flags}")))
    }

    /// Traces a live object.
    #[track_caller]
    pub fn trace_live(&self, arguments: &str) -> TraceOutput {
        self.finish(
            &mut self
                .apiserver
                .webhook_tap(&format!("trace --yes {arguments}")),
        )
    }

    /// The names of our objects in the cluster.
    pub fn leftovers(&self) -> Vec<String> {
        let plurals = "mutatingwebhookconfigurations validatingwebhookconfigurations \
            validatingadmissionpolicies validatingadmissionpolicybindings";
        let mut names = Vec::new();
        for plural in plurals.split(' ').take(if has_policies() { 4 } else { 2 }) {
            let listed = self.apiserver.get(&format!("{ADMISSION}/{plural}"));
            assert!(listed["kind"].as_str().unwrap().ends_with("List"));
            let items = listed["items"].as_array().into_iter().flatten();
            names.extend(items.map(|item| item["metadata"]["name"].as_str().unwrap().to_owned()));
        }
        names.retain(|name| name.contains("webhook-tap"));
        names
    }
}

impl TraceOutput {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|_| panic!("{}{}", self.stdout, self.stderr))
    }

    /// Each step of an object as `name outcome`, without those for other kinds and the tests' markers.
    #[track_caller]
    pub fn steps(&self, object: usize) -> Vec<String> {
        let found = self.json();
        let steps = found["objects"][object]["steps"].as_array().unwrap().iter();
        let line = |step: &Value| {
            let name = step["webhook"].as_str().or(step["type"].as_str()).unwrap();
            let again = if step["reinvoked"] == true {
                " again"
            } else {
                ""
            };
            format!(
                "{} {}{again}",
                name.trim_end_matches(".example.com"),
                step["outcome"].as_str().unwrap()
            )
        };
        let lines = steps
            .filter(|step| step["for_other_kinds"] == false)
            .map(line);
        lines.filter(|line| !line.starts_with("marker-")).collect()
    }

    /// The last step of this name, in the last object.
    #[track_caller]
    pub fn step(&self, name: &str) -> Value {
        let found = self.json();
        let steps = found["objects"].as_array().unwrap().last().unwrap()["steps"]
            .as_array()
            .unwrap();
        let is_named = |step: &&Value| {
            step["webhook"]
                .as_str()
                .is_some_and(|full| full.trim_end_matches(".example.com") == name)
        };
        steps
            .iter()
            .rfind(is_named)
            .unwrap_or_else(|| panic!("no {name} in {found:#}"))
            .clone()
    }

    #[track_caller]
    pub fn assert_adds_up(&self) {
        let found = self.json();
        let objects = found["objects"].as_array().unwrap();
        assert!(
            objects.iter().all(|object| object["adds_up"] == true),
            "{found:#}"
        );
        // A workload that is not applied cannot be looked up, and there is a note on that.
        let is_on_owner = |note: &Value| {
            note["reason"]
                .as_str()
                .unwrap()
                .contains("does not exist yet")
        };
        let notes = found["not_checked"].as_array().unwrap();
        assert!(notes.iter().all(is_on_owner), "{found:#}");
    }

    /// Each finding as its code and its webhook.
    pub fn findings(&self) -> Vec<String> {
        let found = self.json();
        let objects = found["objects"].as_array().unwrap().iter();
        let all = objects.flat_map(|object| object["findings"].as_array().unwrap());
        let line = |one: &Value| format!("{} {}", one["code"], one["webhook"]).replace('"', "");
        all.map(line).collect()
    }
}
