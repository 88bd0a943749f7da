//! Running `check`, reading its report, and an install for it to look at.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::apiserver::{Apiserver, webhook};
use super::pki::CA;
use super::process::run;
use super::registered_webhook::CONFIGURATIONS;

/// The exit code and JSON report of one run of `check`.
pub struct CheckRun {
    pub code: i32,
    pub report: Value,
}

impl CheckRun {
    pub fn by(command: &mut std::process::Command) -> Self {
        let output = command.args(["-o", "json"]).output().unwrap();
        let report = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
        Self {
            code: output.status.code().unwrap(),
            report,
        }
    }

    fn findings<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Value> {
        let webhook = if name.is_empty() {
            Value::Null
        } else {
            format!("{name}.example.com").into()
        };
        self.report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .filter(move |finding| finding["webhook"] == webhook)
    }

    /// Each as `severity code`, sorted.
    pub fn about(&self, name: &str) -> Vec<String> {
        let mut found: Vec<_> = self
            .findings(name)
            .map(|finding| format!("{} {}", finding["severity"], finding["code"]).replace('"', ""))
            .collect();
        found.sort();
        found
    }

    /// The command with which the fix of this finding ends.
    #[track_caller]
    pub fn fix_command(&self, name: &str, code: &str) -> String {
        let finding = self.findings(name).find(|finding| finding["code"] == code);
        let fix = finding.unwrap_or_else(|| panic!("no {code} in {:#}", self.report))["fix"]
            .as_str()
            .unwrap();
        let start = fix.rfind(": echo ").or(fix.rfind(": kubectl "));
        fix[start.map_or(0, |start| start + 2)..].into()
    }

    #[track_caller]
    pub fn run_fix(&self, apiserver: &Apiserver, name: &str, code: &str) {
        let folder = apiserver.kubeconfig().with_file_name("");
        run(std::process::Command::new("sh")
            .args(["-c", &self.fix_command(name, code)])
            .current_dir(&folder)
            .env("KUBECONFIG", apiserver.kubeconfig())
            .env("HOME", &folder));
    }

    /// The messages and fixes of a webhook's findings, or of the cluster's if `name` is empty.
    pub fn text(&self, name: &str) -> String {
        self.findings(name)
            .map(|finding| {
                format!(
                    "{}\n{}\n",
                    finding["message"].as_str().unwrap(),
                    finding["fix"].as_str().unwrap()
                )
            })
            .collect()
    }
}

pub fn check(apiserver: &Apiserver, arguments: &str) -> CheckRun {
    CheckRun::by(&mut apiserver.webhook_tap(&format!("check {arguments}")))
}

/// A healthy webhook with two pods, in a namespace of its own.
pub struct WebhookInstall {
    pub webhook: Value,
    pub service: Value,
    pub pods: Vec<Value>,
    pub slice: Value,
    pub policy: Value,
}

impl WebhookInstall {
    pub fn new(name: &str) -> Self {
        let pod = |index| {
            json!({
                "metadata": {"name": format!("hook-{index}"), "labels": {"app": "hook"}},
                "spec": {
                    "containers": [
                        {
                            "name": "hook",
                            "image": "hook",
                            "ports": [{"name": "https", "containerPort": 9443}],
                            "resources": {"limits": {"memory": "64Mi"}},
                        },
                    ],
                },
                "status": {
                    "phase": "Running",
                    "containerStatuses": [
                        {
                            "name": "hook",
                            "ready": true,
                            "restartCount": 0,
                            "image": "hook",
                            "imageID": "",
                        },
                    ],
                },
            })
        };
        let endpoint = |index| {
            json!({
                "addresses": [format!("192.0.2.{}", index + 1)],
                "conditions": {"ready": true},
                "targetRef": {"kind": "Pod", "name": format!("hook-{index}")},
            })
        };
        let mut webhook = webhook(
            name,
            json!({
                "service": {"namespace": name, "name": "hook"},
                "caBundle": BASE64_STANDARD.encode(&CA.chain),
            }),
        );
        webhook["namespaceSelector"] =
            json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
        Self {
            webhook,
            service: json!({
                "metadata": {"name": "hook"},
                "spec": {
                    "selector": {"app": "hook"},
                    "ports": [{"port": 443, "targetPort": "https"}],
                },
            }),
            pods: vec![pod(0), pod(1)],
            slice: json!({
                "metadata": {"name": "hook", "labels": {"kubernetes.io/service-name": "hook"}},
                "addressType": "IPv4",
                "ports": [{"port": 9443}],
                "endpoints": [endpoint(0), endpoint(1)],
            }),
            policy: json!({
                "metadata": {"name": "rules"},
                "spec": {"podSelector": {}, "ingress": [{"ports": [{"port": "https"}]}]},
            }),
        }
    }

    /// Has the webhook match every CREATE and UPDATE of this resource.
    pub fn gate(&mut self, group: &str, resource: &str) {
        self.webhook["rules"] = json!([
            {
                "operations": ["CREATE", "UPDATE"],
                "apiGroups": [group],
                "apiVersions": ["v1"],
                "resources": [resource],
            },
        ]);
        self.webhook["objectSelector"] = json!({});
    }

    /// Creates it, with `name` as the name of its namespace and of its configuration.
    pub fn create(&self, apiserver: &Apiserver, name: &str) {
        apiserver.create("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
        for (group, plural, object) in [
            ("api", "services", &self.service),
            ("apis/discovery.k8s.io", "endpointslices", &self.slice),
            ("apis/networking.k8s.io", "networkpolicies", &self.policy),
        ] {
            apiserver.create(&format!("/{group}/v1/namespaces/{name}/{plural}"), object);
        }
        for pod in &self.pods {
            let path = format!("/api/v1/namespaces/{name}/pods");
            apiserver.create(&path, pod);
            apiserver.request(
                "PATCH",
                &format!(
                    "{path}/{}/status",
                    pod["metadata"]["name"].as_str().unwrap()
                ),
                &json!({"status": pod["status"]}),
            );
        }
        apiserver.create(
            CONFIGURATIONS,
            &json!({"metadata": {"name": name}, "webhooks": [self.webhook]}),
        );
    }
}
