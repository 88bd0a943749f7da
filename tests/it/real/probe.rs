//! `check --probe` on a real apiserver.

use serde_json::json;

use crate::support::apiserver::{Apiserver, by_service, config_map, webhook};
use crate::support::assert_contains;
use crate::support::check::check;
use crate::support::http::with_length;
use crate::support::pki::CA;
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, Webhook, allow, refusing_port};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_probe_through_the_proxy_gives_the_cause_that_the_proxy_saw() {
    let (apiserver, (_held, dead)) = (Apiserver::start(&[]), refusing_port());
    let proxy = Proxy::to(&format!("https://127.0.0.1:{dead}")).start();
    let hook = |policy: &str| {
        let mut hook = webhook(
            &policy.to_lowercase(),
            by_service(proxy.port, "/", &CA.chain),
        );
        hook["failurePolicy"] = policy.into();
        hook
    };
    apiserver.register("validating", "tapped", vec![hook("Fail"), hook("Ignore")]);
    for name in ["fail", "ignore"] {
        let probed = check(&apiserver, &format!("{name}.example.com --probe"));
        assert_eq!(probed.about(name), ["error connect_refused"]);
        assert_contains(
            probed.text(name),
            &[&format!(
                "the proxy in front of it says: nothing listens at 127.0.0.1:{dead}"
            )],
        );
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_probe_names_the_hop_that_fails_under_either_policy_and_stores_nothing() {
    let apiserver = Apiserver::start(&[]);
    let calls = std::sync::atomic::AtomicUsize::new(0);
    let server =
        Webhook::start(
            move |request| match request.second_word().split('?').next().unwrap() {
                "/missing" => vec![Act::Send(with_length("HTTP/1.1 404 No", b""))],
                "/flaky" if calls.fetch_add(1, std::sync::atomic::Ordering::SeqCst) % 3 == 2 => {
                    vec![Act::Close]
                }
                // Only the apiserver's calls go unanswered, as behind a firewall.
                "/walled" if request.json()["request"]["userInfo"]["username"] != "webhook-tap" => {
                    vec![Act::Hang]
                }
                _ => allow(request),
            },
        );
    let hook = |name: &str, path: &str, policy: &str| {
        let mut hook = webhook(name, by_service(server.port, path, &CA.chain));
        hook["failurePolicy"] = policy.into();
        hook["timeoutSeconds"] = 2.into();
        hook
    };
    let mut shadowed = hook("shadowed", "/", "Fail");
    shadowed["objectSelector"]["matchLabels"]["webhook"] = "earlier".into();
    apiserver.register(
        "mutating",
        "first",
        vec![hook("earlier", "/missing", "Fail")],
    );
    let hooks = vec![
        hook("good", "/", "Ignore"),
        hook("missing", "/missing", "Ignore"),
        hook("flaky", "/flaky", "Fail"),
        hook("walled", "/walled", "Ignore"),
        hook("walled-fail", "/walled", "Fail"),
        shadowed,
    ];
    apiserver.register("validating", "second", hooks);
    let probe =
        |name: &str, flags: &str| check(&apiserver, &format!("{name}.example.com --probe {flags}"));

    let good = probe("good", "--count 3");
    assert_eq!(
        (
            good.code,
            &good.report["probes"][0]["sent"],
            server.requests().len()
        ),
        (0, &json!(3), 3)
    );
    assert_eq!(
        probe("missing", "").about("missing"),
        ["error path_not_served"]
    );
    assert_contains(
        probe("flaky", "--count 6").text("flaky"),
        &["2 of 6 calls failed", "without answering"],
    );
    for name in ["walled", "walled-fail"] {
        assert_eq!(
            probe(name, "").about(name),
            ["error unreachable_from_apiserver"]
        );
    }
    assert_contains(
        probe("shadowed", "").report["not_checked"].to_string(),
        &["an earlier webhook, earlier.example.com"],
    );
    let afterwards = check(&apiserver, "");
    assert_eq!(
        (afterwards.about("walled"), afterwards.about("good")),
        (vec!["warning failing_open".to_owned()], Vec::new())
    );
    assert_contains(
        afterwards.text("walled"),
        &[
            "calls failed open on one apiserver since its start",
            "is not known",
        ],
    );
    assert!(
        server
            .requests()
            .iter()
            .all(|request| request.json()["request"]["dryRun"] == true)
    );
    assert_eq!(
        apiserver.get(crate::support::apiserver::CONFIGMAPS)["items"],
        json!([])
    );

    let file = apiserver.kubeconfig().with_file_name("object.json");
    let mut object = config_map("earlier", json!({}));
    object["apiVersion"] = "v1".into();
    object["kind"] = "ConfigMap".into();
    std::fs::write(&file, object.to_string()).unwrap();
    let given = probe("good", &format!("-f {}", file.display())).report;
    let called: Vec<_> = given["matches"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|one| one["matches"] == true)
        .map(|one| &one["webhook"])
        .collect();
    assert_eq!(called, ["earlier.example.com", "shadowed.example.com"]);
    assert_contains(
        given["not_checked"].to_string(),
        &["its objectSelector wants webhook=good"],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_probe_with_a_secret_withholds_what_the_webhook_and_the_apiserver_quote() {
    let (apiserver, hex) = (Apiserver::start(&[]), "68756e74657232");
    let server = Webhook::start(move |_| {
        let answer = json!({
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": {"uid": hex},
        });
        let body = answer.to_string();
        vec![Act::Send(with_length("HTTP/1.1 200 OK", body.as_bytes()))]
    });
    let hook = webhook("quoting", by_service(server.port, "/", &CA.chain));
    apiserver.register("validating", "quoting", vec![hook]);
    let file = apiserver.kubeconfig().with_file_name("secret.json");
    let metadata = json!({"name": "db", "labels": {"webhook": "quoting"}});
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "stringData": {"password": "hunter2"},
    });
    std::fs::write(&file, secret.to_string()).unwrap();
    for (flag, quotes) in [("", 0), ("--keep-messages", 2)] {
        let arguments = format!("quoting.example.com --probe -f {} {flag}", file.display());
        let probed = check(&apiserver, &arguments);
        assert_eq!(probed.about("quoting"), ["error uid_mismatch"]);
        let report = probed.report.to_string();
        assert_eq!(report.matches(hex).count(), quotes, "{report}");
    }
}
