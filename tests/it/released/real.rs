//! The outputs that need an apiserver, and the chart's values.

use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use super::outputs::fields_printed_by;
use super::{assert_kept, released, with_and_without};
use crate::support::apiserver::{Apiserver, by_url, config_map, webhook};
use crate::support::pki::CA;
use crate::support::process::run;
use crate::support::webhook::{Webhook, allow};
use crate::support::{in_repository, problems_in};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_cluster_commands_keep_their_fields() {
    let (apiserver, server) = (Apiserver::start(&[]), Webhook::start(allow));
    let good = webhook("good", by_url(server.port, "/", &CA.chain));
    apiserver.register("validating", "good", vec![good]);
    let mut object = config_map("good", json!({}));
    (object["apiVersion"], object["kind"]) = ("v1".into(), "ConfigMap".into());
    let file = apiserver.kubeconfig().with_file_name("object.json");
    std::fs::write(&file, object.to_string()).unwrap();
    let file = file.display();
    let printed = |arguments: &str| fields_printed_by(&mut apiserver.webhook_tap(arguments));

    // With no right to read Services, something is left unchecked.
    run(&mut apiserver.kubectl("create clusterrole few --verb list,get --resource validatingwebhookconfigurations,mutatingwebhookconfigurations"));
    run(&mut apiserver.kubectl("create clusterrolebinding few --clusterrole few --user few"));
    let probe = format!("check good.example.com --probe -f {file}");
    let checks = ["check", &probe, "check --as few"];
    assert_kept("fields of check", checks.into_iter().flat_map(printed));

    let plan = printed("attach good.example.com --local 127.0.0.1:0 --dry-run");
    assert_kept("fields of attach --dry-run", plan);

    let bench = format!("bench good.example.com --yes --duration 1s --through-apiserver -f {file}");
    assert_kept("fields of bench --through-apiserver", printed(&bench));

    let undo_records = in_repository("tests/samples/formats/undo-v1.json");
    run(apiserver.kubectl("create -f").arg(undo_records));
    assert_kept("fields of status", printed("status"));
}

/// What the chart renders with these settings, on top of those that it requires.
fn render(settings: &[&str]) -> Result<Vec<u8>, String> {
    // With a Secret of one's own, the chart makes no random key.
    const REQUIRED: &str = "image.repository=a,upstream.url=https://a.b.svc,tls.existingSecret=a";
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
    assert!(render(&["neverReleased=1"]).is_err());
}
