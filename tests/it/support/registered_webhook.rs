//! A webhook that is registered with a real apiserver, for the commands that change it.

use serde_json::Value;

use super::apiserver::{Apiserver, by_service, by_url, webhook};
use super::pki::CA;
use super::process::run;
use super::wait_until;
use super::webhook::{Webhook, allow};

/// The API path of the ValidatingWebhookConfigurations.
pub const CONFIGURATIONS: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

/// A working webhook `NAME.example.com` in the configuration NAME.
pub struct RegisteredWebhook<'a> {
    pub apiserver: &'a Apiserver,
    pub name: String,
    pub webhook: Webhook,
    /// The webhook's entry as it must be when no session has changed it.
    pub original: Value,
}

impl<'a> RegisteredWebhook<'a> {
    pub fn new(apiserver: &'a Apiserver, name: &str) -> Self {
        Self::with(apiserver, name, Webhook::start(allow), |port| {
            by_service(port, "/hook", &CA.chain)
        })
    }

    pub fn with(
        apiserver: &'a Apiserver,
        name: &str,
        server: Webhook,
        config: impl Fn(u16) -> Value,
    ) -> Self {
        apiserver.register("validating", name, vec![webhook(name, config(server.port))]);
        let mut registered = Self {
            apiserver,
            name: name.into(),
            webhook: server,
            original: Value::Null,
        };
        registered.original = registered.entry();
        registered
    }

    /// The webhook's entry in its configuration, as it is now.
    pub fn entry(&self) -> Value {
        self.apiserver
            .get(&format!("{CONFIGURATIONS}/{}", self.name))["webhooks"][0]
            .take()
    }

    /// Writes as a controller would, under its own name.
    pub fn edit(&self, edit: impl Fn(&mut Value)) {
        let path = format!("{CONFIGURATIONS}/{}", self.name);
        wait_until("the write meets no conflict", || {
            let mut object = self.apiserver.get(&path);
            edit(&mut object);
            self.apiserver
                .request(
                    "PUT",
                    &format!("{path}?fieldManager=some-controller"),
                    &object,
                )
                .status()
                == 200
        });
    }

    #[track_caller]
    pub fn wait_until_restored(&self) {
        let is_ours = |object: &Value| {
            object["metadata"]["annotations"]
                .to_string()
                .contains(&format!("\\\"{}.example.com", self.name))
        };
        wait_until("the record has gone", || {
            !self.apiserver.get(CONFIGURATIONS)["items"]
                .as_array()
                .unwrap()
                .iter()
                .any(is_ours)
        });
        assert_eq!(self.entry(), self.original);
        assert!(
            !self
                .apiserver
                .get(&format!("{CONFIGURATIONS}/{}", self.name))
                .to_string()
                .contains("webhook-tap")
        );
    }
}

/// Runs the cases in parallel. Each must have a webhook of its own.
pub fn at_once(cases: &[&(dyn Fn() + Sync)]) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(case);
        }
    });
}

/// What `status` lists as active.
pub fn status(apiserver: &Apiserver) -> Vec<Value> {
    let output = run(&mut apiserver.webhook_tap("status -o json"));
    let listed: Value = serde_json::from_str(&output).unwrap();
    listed["active"].as_array().unwrap().clone()
}

/// Registers a webhook by URL, since two webhooks on one Service cannot be attached at once.
pub fn by_own_url<'a>(apiserver: &'a Apiserver, name: &str) -> RegisteredWebhook<'a> {
    RegisteredWebhook::with(apiserver, name, Webhook::start(allow), |port| {
        by_url(port, "/hook", &CA.chain)
    })
}
