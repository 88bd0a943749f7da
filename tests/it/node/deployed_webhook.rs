//! A webhook to attach to.

use serde_json::{Value, json};

use crate::support::node::Namespace;
use crate::support::process::Process;
use crate::support::wait_until;

/// A running webhook, and how its part of the cluster looked before.
pub struct DeployedWebhook {
    pub namespace: Namespace,
    pub before: Value,
}

impl DeployedWebhook {
    pub fn new(name: &'static str) -> Self {
        Self::edited(name, |manifests| manifests)
    }

    pub fn edited(name: &'static str, edit: impl FnOnce(String) -> String) -> Self {
        Self::prepared(name, |_, manifests| edit(manifests))
    }

    /// As `edited`, for an edit that also creates objects in the namespace.
    pub fn prepared(name: &'static str, edit: impl FnOnce(&Namespace, String) -> String) -> Self {
        let namespace = Namespace::create(name);
        let manifests = namespace.manifests().replace("replicas: 2", "replicas: 1");
        namespace.install(&edit(&namespace, manifests));
        Self {
            before: snapshot(&namespace),
            namespace,
        }
    }

    pub fn start(&self, flags: &str) -> Process {
        Process::start(&mut self.namespace.webhook_tap(&format!(
            "attach {}.example.com {flags}",
            self.namespace.name
        )))
    }

    pub fn attach(&self, flags: &str) -> Process {
        let process = self.start(flags);
        process.stderr.wait_for("attached until");
        process
    }

    pub fn wait_until_as_before(&self, attach: &Process) {
        let record = attach
            .stderr
            .wait_for("wrote the undo record ")
            .split('.')
            .next()
            .unwrap()
            .to_owned();
        let cluster_wide = || {
            self.namespace.kubectl(
                "get validatingwebhookconfigurations,mutatingwebhookconfigurations,\
                 clusterroles,clusterrolebindings -o jsonpath={.items[*].metadata}",
            )
        };
        let janitors = || {
            self.namespace
                .kubectl("get pods,serviceaccounts -n kube-system -o jsonpath={.items[*].metadata}")
        };
        wait_until("the record and all that it owns have gone", || {
            !cluster_wide().contains(&record)
                && !janitors().contains(&record)
                && snapshot(&self.namespace) == self.before
        });
        self.namespace.wait_until_served();
    }

    /// The kubectl arguments that name the janitor pod of the session that is running.
    pub fn janitor_pod(&self) -> String {
        let pods = self.namespace.kubectl("get pods -o name");
        let proxy = pods.lines().find(|name| name.contains("webhook-tap"));
        let session = proxy.unwrap().strip_suffix("-0").unwrap();
        format!("{session}-janitor -n kube-system")
    }

    pub fn delete_pod(&self, ending: &str) {
        let pods = self.namespace.kubectl("get pods -o name");
        self.namespace.kubectl(&format!(
            "delete {} --now --wait=false",
            pods.lines()
                .find(|name| name.contains("webhook-tap") && name.ends_with(ending))
                .unwrap()
        ));
    }
}

/// All that an attach may change or leave behind: the namespace's objects, our EndpointSlices, the
/// Service's spec and the configuration's webhooks, in that order.
pub fn snapshot(namespace: &Namespace) -> Value {
    json!([
        namespace.kubectl("get pods,services,secrets,serviceaccounts,roles,rolebindings -o name"),
        namespace.kubectl(
            "get endpointslices -l endpointslice.kubernetes.io/managed-by=webhook-tap -o name"
        ),
        namespace.get("service/policy")["spec"],
        namespace.get(&format!(
            "validatingwebhookconfiguration/{}",
            namespace.name
        ))["webhooks"],
    ])
}
