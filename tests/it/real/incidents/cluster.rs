//! A cluster of hand-written pods, each of which can lead to a server on loopback.

use serde_json::{Value, json};

use crate::support::apiserver::Apiserver;
use crate::support::check::{CheckRun, WebhookInstall};
use crate::support::kubelet::{Kubelet, NODE};
use crate::support::pki::{Pair, days, for_names};
use crate::support::process::run;
use crate::support::webhook::{Webhook, allow};
use crate::support::{assert_contains, wait_until};

/// A real apiserver with a stand-in kubelet, and a user who has only what `check` needs.
pub struct IncidentCluster {
    pub apiserver: Apiserver,
    pub kubelet: Kubelet,
}

/// As a user who may not use `services/proxy`, so that the apiserver never dials a pod's address.
pub fn check(apiserver: &Apiserver, arguments: &str) -> CheckRun {
    crate::support::check::check(apiserver, &format!("{arguments} --as on-call"))
}

pub fn ago(seconds: i64) -> String {
    format!(
        "{:.0}",
        jiff::Timestamp::now() - jiff::SignedDuration::from_secs(seconds)
    )
}

/// A certificate for the Service of the install of this name.
pub fn issued(ca: &Pair, name: &str, last_day: i64) -> Pair {
    ca.leaf(|leaf| {
        for_names(&[&format!("hook.{name}.svc")])(leaf);
        leaf.not_after = days(last_day);
    })
}

pub fn without_pods(install: &mut WebhookInstall) {
    install.pods = Vec::new();
    install.slice["endpoints"] = json!([]);
}

impl IncidentCluster {
    pub fn start() -> Self {
        Self::on(Apiserver::start(&[]))
    }

    pub fn on(apiserver: Apiserver) -> Self {
        let resources = json!([
            "mutatingwebhookconfigurations",
            "validatingwebhookconfigurations",
            "customresourcedefinitions",
            "apiservices",
            "namespaces",
            "nodes",
            "services",
            "endpointslices",
            "networkpolicies",
            "pods",
            "pods/portforward",
            "secrets",
            "configmaps",
            "events",
            "deployments",
            "statefulsets",
            "daemonsets",
            "jobs",
            "certificates",
        ]);
        let rules = json!([
            {"apiGroups": ["*"], "resources": resources, "verbs": ["get", "list", "create"]},
            {"nonResourceURLs": ["/metrics"], "verbs": ["get"]},
        ]);
        let role = json!({"metadata": {"name": "on-call"}, "rules": rules});
        apiserver.create("/apis/rbac.authorization.k8s.io/v1/clusterroles", &role);
        run(&mut apiserver
            .kubectl("create clusterrolebinding on-call --clusterrole on-call --user on-call"));
        wait_until("the role is in force", || check(&apiserver, "").code == 0);
        Self {
            kubelet: Kubelet::start(&apiserver),
            apiserver,
        }
    }

    /// Its pods mount the Secret `tls`, and each serves its certificate in `served`, if it has one.
    pub fn install(
        &self,
        name: &str,
        served: &[&Pair],
        alter: impl FnOnce(&mut WebhookInstall),
    ) -> Vec<Webhook> {
        let mut install = WebhookInstall::new(name);
        for pod in &mut install.pods {
            pod["spec"]["nodeName"] = NODE.into();
            pod["spec"]["volumes"] = json!([{"name": "cert", "secret": {"secretName": "tls"}}]);
            pod["spec"]["containers"][0]["volumeMounts"] =
                json!([{"name": "cert", "mountPath": "/tmp/k8s-webhook-server/serving-certs"}]);
        }
        alter(&mut install);
        install.create(&self.apiserver, name);
        let serve = |(index, pair): (usize, &&Pair)| {
            let server = Webhook::on(0, Some(pair.server()), allow);
            self.kubelet
                .route(&format!("{name}/hook-{index}"), server.port);
            server
        };
        served.iter().enumerate().map(serve).collect()
    }

    pub fn store(&self, name: &str, pair: &Pair) {
        let secret = json!({
            "metadata": {"name": "tls"},
            "stringData": {"tls.crt": pair.chain, "tls.key": pair.key},
        });
        self.apiserver
            .create(&format!("/api/v1/namespaces/{name}/secrets"), &secret);
    }

    pub fn deploy(&self, name: &str, replicas: u32, status: Value) {
        let path = format!("/apis/apps/v1/namespaces/{name}/deployments");
        let template = json!({
            "metadata": {"labels": {"app": "hook"}},
            "spec": {"containers": [{"name": "hook", "image": "hook"}]},
        });
        let spec = json!({
            "replicas": replicas,
            "selector": {"matchLabels": {"app": "hook"}},
            "template": template,
        });
        self.apiserver
            .create(&path, &json!({"metadata": {"name": "hook"}, "spec": spec}));
        self.apiserver.request(
            "PATCH",
            &format!("{path}/hook/status"),
            &json!({"status": status}),
        );
    }

    pub fn warn(&self, name: &str, (kind, object): (&str, &str), reason: &str, message: &str) {
        let about = json!({"kind": kind, "namespace": name, "name": object});
        let event = json!({
            "metadata": {"generateName": "e"},
            "type": "Warning",
            "involvedObject": about,
            "reason": reason,
            "message": message,
        });
        self.apiserver
            .create(&format!("/api/v1/namespaces/{name}/events"), &event);
    }

    /// `findings` are all of the webhook's, with the root cause first. `false_leads` are in none.
    #[track_caller]
    pub fn expect(
        &self,
        name: &str,
        findings: &[&str],
        facts: &[&str],
        false_leads: &[&str],
    ) -> CheckRun {
        let checked = check(&self.apiserver, &format!("{name}.example.com"));
        let mut sorted = findings.to_vec();
        sorted.sort();
        assert_eq!(checked.about(name), sorted, "{:#}", checked.report);
        if let Some(root) = findings.first() {
            let first = &checked.report["findings"][0];
            assert!(
                root.ends_with(first["code"].as_str().unwrap()),
                "{:#}",
                checked.report
            );
            assert_contains(format!("{} {}", first["message"], first["fix"]), facts);
        }
        let text = checked.text(name);
        assert!(
            false_leads.iter().all(|lead| !text.contains(lead)),
            "{text}"
        );
        checked
    }
}
