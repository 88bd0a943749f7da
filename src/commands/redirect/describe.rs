//! A plan in words, for the user to read before anything changes.

use super::options::Via;
use super::plan::Plan;
use crate::k8s::Registration;

impl Plan {
    pub fn describe(&self) -> Vec<String> {
        let names = |webhooks: &[Registration]| {
            webhooks
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let mut steps = vec![format!(
            "write the undo record {}, which owns all that is created",
            self.undo.record_name()
        )];
        match &self.options.local {
            Some(local) => steps.extend([
                format!("run the proxy in this process, where the apiserver finds it at {}", local.advertised),
                "run a janitor as a separate process. If this whole machine vanishes, nothing can restore: calls fail until someone runs `webhook-tap detach`".into(),
            ]),
            None => {
                let patched: Vec<_> = super::restore::by_object(&self.undo.changes).map(|changes| changes[0].title()).collect();
                steps.extend([
                    format!("start {} in the namespace {}, on port {}, with no service account token", crate::util::text::counted(self.undo.proxies.len(), "proxy pod"), self.namespace, self.pod_port()),
                    format!(
                        "start a janitor pod there that may patch {} and the record, and nothing else. Anyone who can create pods in {} can borrow that right while it lasts",
                        patched.join(", "),
                        self.namespace,
                    ),
                ]);
            }
        }
        steps.push("prove with dry runs that the apiserver reaches and trusts the proxy, and that the proxy does not break the webhook".into());
        steps.push(match self.way.via {
            Via::ClientConfig => format!(
                "append our CA to caBundle, see that it stays, then point the clientConfig of {} at the proxy",
                names(&self.situation.chosen)
            ),
            Via::Service => format!(
                "point the selector of {} at the proxy, which serves the webhook's own certificate and carries {}",
                self.undo.changes[0].title(),
                names(&self.way.routed)
            ),
        });
        steps.push(format!(
            "restore after {}, or sooner on Ctrl-C or any fault",
            humantime::format_duration(self.options.ttl)
        ));
        steps
    }
}
