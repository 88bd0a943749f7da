//! The Helm chart, wired in and out as the manual says.

use serde_json::{Value, json};

use crate::support::node::Namespace;
use crate::support::pki::CA;
use crate::support::process::run;
use crate::support::proxy::word;
use crate::support::{in_repository, wait_until};

#[test]
#[ignore = "needs a node: run scripts/test"]
fn the_chart_is_installed_wired_in_and_out_and_carries_calls() {
    let (webhook, proxy) = (Namespace::create("charted"), Namespace::create("chart"));
    webhook.install(&webhook.manifests());
    proxy.kubectl("label namespace chart pod-security.kubernetes.io/enforce=restricted");
    let values = json!({
        "image": {"repository": "localhost/webhook-tap", "tag": "1"},
        "upstream": {"url": "https://policy.charted.svc", "caBundle": CA.chain},
        "webhooks": [{"name": "charted.example.com", "path": "/", "type": "validating", "failurePolicy": "Fail"}],
    });
    std::fs::write(proxy.folder.path().join("values.json"), values.to_string()).unwrap();
    run(proxy
        .command("helm")
        .args(["install", "webhook-tap", "--values", "values.json"])
        .arg(in_repository("manifests/chart")));
    proxy.rolled_out("webhook-tap");
    let routed = || {
        run(&mut std::process::Command::new("iptables-save"))
            .matches("chart/webhook-tap:https ->")
            .count()
            == 2
    };
    wait_until("kube-proxy routes to both replicas", routed);

    let configuration = "validatingwebhookconfiguration/charted";
    let original = webhook.get(configuration)["webhooks"][0]["clientConfig"].take();
    let wire = |config: Value| {
        let patch = json!([{"op": "replace", "path": "/webhooks/0/clientConfig", "value": config}]);
        webhook.kubectl(&format!("patch {configuration} --type json -p {patch}"));
    };
    webhook.with_no_failed_call(|| {
        let bundle = proxy.get("secret/webhook-tap-tls")["data"]["ca.crt"].take();
        wire(json!({"service": {"namespace": "chart", "name": "webhook-tap", "path": "/"}, "caBundle": bundle}));
        wait_until("the proxy carries the calls", || webhook.tail().iter().any(|record| word(record) == "denied"));
        wire(original);
        run(proxy.command("helm").args(["uninstall", "webhook-tap"]));
        wait_until("the proxy has gone", || proxy.pods().is_empty());
    });
}
