//! The outputs that need an apiserver, and the chart's values.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tempfile::TempDir;

use super::outputs::fields_printed_by;
use super::{assert_kept, released, with_and_without};
use crate::support::apiserver::{Apiserver, by_url, config_map, webhook};
use crate::support::pki::CA;
use crate::support::process::run;
use crate::support::webhook::{Webhook, allow, respond};
use crate::support::{in_repository, problems_in};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_cluster_commands_keep_their_fields() {
    let (apiserver, server) = (Apiserver::start(&[]), Webhook::start(allow));
    let good = webhook("good", by_url(server.port, "/", &CA.chain));
    apiserver.register("validating", "good", vec![good]);
    let mutator = Webhook::start(|request| {
        let patch = json!([{"op": "add", "path": "/data", "value": {"added": "yes"}}]);
        let patch = BASE64_STANDARD.encode(patch.to_string());
        let response = json!({"allowed": true, "patchType": "JSONPatch", "patch": patch});
        vec![respond(request, response)]
    });
    let mut adding = webhook("adding", by_url(mutator.port, "/", &CA.chain));
    adding["objectSelector"] = json!({"matchLabels": {"webhook": "good"}});
    apiserver.register("mutating", "adding", vec![adding]);
    let mut object = config_map("good", json!({}));
    object["apiVersion"] = "v1".into();
    object["kind"] = "ConfigMap".into();
    let file = apiserver.kubeconfig().with_file_name("object.json");
    std::fs::write(&file, object.to_string()).unwrap();
    let file = file.display();
    let printed = |arguments: &str| fields_printed_by(&mut apiserver.webhook_tap(arguments));

    // With no right to read Services, something is left unchecked.
    run(&mut apiserver.kubectl(
        "create clusterrole few --verb list,get \
         --resource validatingwebhookconfigurations,mutatingwebhookconfigurations",
    ));
    run(&mut apiserver.kubectl("create clusterrolebinding few --clusterrole few --user few"));
    let probe = format!("check good.example.com --probe -f {file}");
    let checks = ["check", &probe, "check --as few"];
    assert_kept("fields of check", checks.into_iter().flat_map(printed));

    // Without the right to list the webhooks, their timeouts are left unchecked.
    run(&mut apiserver.kubectl("create clusterrole pages --verb get --non-resource-url /metrics"));
    run(&mut apiserver.kubectl("create clusterrolebinding pages --clusterrole pages --user pages"));
    let tops = ["", "--as pages"].map(|user| format!("top --once --interval 100ms {user}"));
    assert_kept("fields of top", tops.iter().flat_map(|top| printed(top)));

    let trace = format!("trace --yes --field /data/added -f {file}");
    assert_kept("fields of trace", printed(&trace));

    let bench = format!("bench good.example.com --yes --duration 1s --through-apiserver -f {file}");
    let mut bench_fields = printed(&bench);
    // A webhook that is never called gives no verdict.
    let mut idle = webhook("idle", by_url(server.port, "/", &CA.chain));
    idle["matchConditions"] = json!([{"name": "a", "expression": "object.metadata.name == 'a'"}]);
    apiserver.register("validating", "idle", vec![idle]);
    bench_fields.extend(printed(
        "bench idle.example.com --yes --duration 100ms --through-apiserver",
    ));
    assert_kept("fields of bench --through-apiserver", bench_fields);

    let undo_records = in_repository("tests/samples/formats/undo-v1.json");
    run(apiserver.kubectl("create -f").arg(undo_records));
    assert_kept("fields of status", printed("status"));
}

/// What the chart renders with these settings, on top of those that it requires.
fn render(settings: &[&str]) -> Result<Vec<u8>, String> {
    // With no cluster to ask, it must also be told its certificate and who may call.
    const REQUIRED: &str = "image.repository=a,upstream.url=https://a.b.svc,tls.existingSecret=a,\
                            networkPolicy.enabled=false";
    let home = TempDir::new().unwrap();
    let mut helm = Command::new("helm");
    helm.env("HOME", home.path())
        .env("KUBECONFIG", "/nonexistent");
    helm.arg("template").arg(in_repository("manifests/chart"));
    for setting in [&REQUIRED].into_iter().chain(settings.iter().rev()) {
        helm.args([
            "--set",
            &setting.replace("PEM", "-----BEGIN CERTIFICATE-----"),
        ]);
    }
    let output = helm.output().unwrap();
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(format!(
            "{settings:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        ))
    }
}

#[test]
#[ignore = "needs Helm: run scripts/test"]
fn every_chart_value_is_accepted_and_used() {
    let unused = problems_in(&released("chart values"), |line| {
        let [with, without] = with_and_without(line).map(|settings| render(&settings));
        if with? == without? {
            Err(format!("the first makes no difference: {line}"))
        } else {
            Ok(())
        }
    });
    let accepted = render(&released("chart values that are only accepted"));
    assert_eq!((unused.as_str(), accepted.err()), ("", None));
    // A parent chart passes these on.
    assert_eq!(render(&["global.a=b", "enabled=true"]).err(), None);
    assert!(render(&["neverReleased=1"]).is_err());
}
