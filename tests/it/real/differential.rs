//! Every behaviour through a real apiserver: directly and through the proxy, under each policy.

use serde_json::{Value, json};

use crate::behaviours::{self, Behaviour, RunningWebhook, openssl};
use crate::support::apiserver::{Apiserver, CONFIGMAPS, MINOR, by_service, config_map, webhook};
use crate::support::pki::CA;
use crate::support::proxy::Proxy;
use crate::support::{PATIENCE, poll, problems_in};

const POLICIES: [&str; 2] = ["Fail", "Ignore"];

/// A webhook with one behaviour, and a proxy in front of it.
struct ComparedBehaviour {
    behaviour: Behaviour,
    webhook: RunningWebhook,
    proxy: Proxy,
}

/// What the user gets, with the names that differ between the two routes taken out.
#[derive(Debug, PartialEq)]
struct Decision {
    status: u16,
    message: Option<String>,
    warnings: Vec<String>,
    object: Value,
}

impl ComparedBehaviour {
    fn name(&self, route: &str, policy: &str) -> String {
        format!("{}-{route}-{}", self.behaviour.id, policy.to_lowercase())
    }

    fn webhooks(&self) -> Vec<Value> {
        let routes = [
            ("direct", self.webhook.port, &self.webhook.bundle),
            ("proxied", self.proxy.port, &CA.chain),
        ];
        let one = |(route, port, bundle): (&str, u16, &String), policy: &str| {
            let mut webhook = webhook(
                &self.name(route, policy),
                by_service(port, &format!("/{policy}").to_lowercase(), bundle),
            );
            webhook["failurePolicy"] = policy.into();
            webhook["timeoutSeconds"] = self.behaviour.timeout_seconds.into();
            webhook["admissionReviewVersions"] =
                json!([if self.behaviour.beta { "v1beta1" } else { "v1" }]);
            webhook["rules"][0]["operations"] = json!([if self.behaviour.delete {
                "DELETE"
            } else {
                "CREATE"
            }]);
            webhook
        };
        routes
            .into_iter()
            .flat_map(|route| POLICIES.map(|policy| one(route, policy)))
            .collect()
    }

    /// The decision, and the whole error text.
    fn decide(&self, apiserver: &Apiserver, route: &str, policy: &str) -> (Decision, String) {
        let (name, data) = (self.name(route, policy), json!({"key": "value"}));
        let answer = if self.behaviour.delete {
            let mut object = config_map(&name, data);
            object["metadata"]["name"] = name.as_str().into();
            apiserver.create(CONFIGMAPS, &object);
            apiserver.request(
                "DELETE",
                &format!("{CONFIGMAPS}/{name}?dryRun=All"),
                &Value::Null,
            )
        } else {
            apiserver.dry_run(&name, data)
        };
        let body = answer.json();
        let error = body["message"]
            .as_str()
            .unwrap_or_default()
            .replace(&name, "NAME");
        let decision = Decision {
            status: answer.status(),
            // A failed call's text differs on purpose: ours names the cause.
            message: if error.contains("failed calling webhook") {
                None
            } else {
                Some(error.clone())
            },
            warnings: answer.all("warning").into_iter().map(Into::into).collect(),
            object: json!([
                body["data"],
                body["metadata"]["finalizers"],
                body["metadata"]["annotations"]
            ]),
        };
        (decision, error)
    }

    fn check(&self, apiserver: &Apiserver) -> Result<(), String> {
        let id = &self.behaviour.id;
        let mut call_failed = false;
        for policy in POLICIES {
            let (direct, direct_error) = self.decide(apiserver, "direct", policy);
            let earlier = self.proxy.records().len();
            let (proxied, error) = self.decide(apiserver, "proxied", policy);
            let agrees = if self.behaviour.unsupported_by_proxy {
                direct.status == 201
            } else {
                direct == proxied
            };
            if !agrees {
                return Err(format!(
                    "{id} under {policy}: directly {direct:?} {direct_error}\n  \
                     but through the proxy {proxied:?} {error}"
                ));
            }

            call_failed |= proxied.message.is_none();
            let effect = match proxied.status {
                400.. => "rejected",
                _ if call_failed => "failed_open",
                _ => "admitted",
            };
            let calls = match id.as_str() {
                "retry" => 11,
                _ if self.behaviour.many_calls => 2,
                _ => 1,
            };
            let records = poll(PATIENCE, || {
                Some(self.proxy.records()).filter(|all| all.len() >= earlier + calls)
            });
            let record = records
                .filter(|all| all.len() == earlier + calls)
                .and_then(|mut all| all.pop());
            let record = record.ok_or_else(|| {
                format!(
                    "{id}: wanted {calls} more records than {earlier}: {:?}",
                    self.proxy.records()
                )
            })?;
            self.behaviour.check_record(&record)?;
            if record["effect"] != effect {
                return Err(format!(
                    "{id} under {policy}: the effect was {effect}, but the record is {record}"
                ));
            }
            let is_ours = !record["phase"].is_null() && !self.behaviour.word.ends_with("timeout");
            if is_ours
                && policy == "Fail"
                && !(error.contains(self.behaviour.word)
                    && error.contains(record["trace_id"].as_str().unwrap()))
            {
                return Err(format!(
                    "{id}: the user did not get the cause and trace: {error}"
                ));
            }
        }
        Ok(())
    }
}

#[test]
#[ignore = "needs kube-apiserver and OpenSSL: run scripts/test"]
fn the_proxy_changes_no_decision_and_names_each_one() {
    let apiserver = Apiserver::start(&[]);
    let behaviours = [behaviours::all(), openssl::all()].concat();
    let version = format!("1.{}", *MINOR);
    let mut problems = String::new();
    // In batches, to stay below the default limit on open files.
    for (number, batch) in behaviours.chunks(32).enumerate() {
        let start = |behaviour: &Behaviour| {
            let webhook = behaviour.start();
            ComparedBehaviour {
                proxy: behaviour
                    .proxy(&webhook)
                    .args(&["--kube-version", &version])
                    .start(),
                behaviour: behaviour.clone(),
                webhook,
            }
        };
        let cases: Vec<ComparedBehaviour> = batch.iter().map(start).collect();
        for kind in ["mutating", "validating"] {
            let webhooks = cases
                .iter()
                .filter(|case| case.behaviour.kind() == kind)
                .flat_map(ComparedBehaviour::webhooks);
            apiserver.register(kind, &format!("batch-{number}"), webhooks.collect());
        }
        problems += &problems_in(&cases, |case| case.check(&apiserver));
    }
    assert!(problems.is_empty(), "{problems}");
    println!(
        "{} behaviours, of which {} are beyond us",
        behaviours.len(),
        behaviours
            .iter()
            .filter(|one| one.unsupported_by_proxy)
            .count()
    );
}
