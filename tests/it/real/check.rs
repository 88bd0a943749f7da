//! `check` on a real apiserver: each finding is provoked, and a healthy twin does not provoke it.
//! No controller runs, so pods and EndpointSlices are written by hand, and nothing ever dials them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::support::apiserver::{Apiserver, by_service, by_url, webhook};
use crate::support::check::{WebhookInstall, check};
use crate::support::http::with_length;
use crate::support::pki::{CA, Pair, days, for_names};
use crate::support::process::run;
use crate::support::registered_webhook::{CONFIGURATIONS, by_own_url};
use crate::support::webhook::{Act, OK_JSON, Webhook, allow, refusing_port};
use crate::support::{assert_contains, in_repository, wait_until};

/// A name, what is changed in a healthy install, the findings, and facts that they must give.
type Case = (
    &'static str,
    fn(&mut WebhookInstall),
    &'static [&'static str],
    &'static [&'static str],
);

const CASES: &[Case] = &[
    ("healthy", |_| {}, &[], &[]),
    (
        "no-service",
        |it| it.service["metadata"]["name"] = "other".into(),
        &["error service_not_found"],
        &["no-service/hook", "which looks like its workload"],
    ),
    (
        "no-port",
        |it| it.service["spec"]["ports"][0]["port"] = 8080.into(),
        &["error service_port_missing"],
        &["port 443", "only 8080"],
    ),
    (
        "headless",
        |it| it.service["spec"]["clusterIP"] = "None".into(),
        &["error no_endpoints"],
        &["headless"],
    ),
    (
        "no-pods",
        |it| {
            it.pods = Vec::new();
            it.slice["endpoints"] = json!([]);
        },
        &["error no_endpoints"],
        &["app=hook"],
    ),
    (
        "crashing",
        |it| {
            it.pods.truncate(1);
            it.pods[0]["status"]["containerStatuses"][0] = json!({
                "name": "hook",
                "ready": false,
                "restartCount": 4,
                "image": "hook",
                "imageID": "",
                "state": {"waiting": {"reason": "CrashLoopBackOff"}},
            });
            it.slice["endpoints"] =
                json!([{"addresses": ["192.0.2.1"], "conditions": {"ready": false}}]);
        },
        &["error no_endpoints"],
        &["CrashLoopBackOff, 4 restarts"],
    ),
    (
        "wrong-name",
        |it| {
            it.service["spec"]["ports"][0]["targetPort"] = "webhook".into();
            it.slice["ports"] = json!([]);
        },
        &["error target_port_mismatch"],
        &["9443 https", "\"targetPort\":9443"],
    ),
    (
        "wrong-number",
        |it| {
            it.service["spec"]["ports"][0]["targetPort"] = 8443.into();
            it.slice["ports"][0]["port"] = 8443.into();
            it.policy["spec"]["ingress"] = json!([{}]);
        },
        &["warning target_port_mismatch"],
        &["8443", "could not be tried"],
    ),
    (
        "mixed",
        |it| it.pods[1]["spec"]["containers"][0]["name"] = "exporter".into(),
        &["warning mixed_endpoints"],
        &["exporter"],
    ),
    (
        "empty-bundle",
        |it| it.webhook["clientConfig"]["caBundle"] = Value::Null,
        &["error ca_bundle_invalid"],
        &["empty"],
    ),
    (
        "bad-bundle",
        |it| it.webhook["clientConfig"]["caBundle"] = "Cg==".into(),
        &["error ca_bundle_invalid"],
        &["not usable"],
    ),
    (
        "old-bundle",
        |it| {
            it.webhook["clientConfig"]["caBundle"] = BASE64_STANDARD
                .encode(Pair::ca("old", None, |ca| ca.not_after = days(-1)).chain)
                .into()
        },
        &["error cert_expired"],
        &[],
    ),
    (
        "oom",
        |it| {
            it.pods[1]["status"]["containerStatuses"][0]["lastState"] =
                json!({"terminated": {"reason": "OOMKilled", "exitCode": 137}})
        },
        &["warning pod_oom_killed"],
        &["hook-1", "64Mi"],
    ),
    (
        "single",
        |it| it.slice["endpoints"][1]["conditions"]["ready"] = false.into(),
        &["warning single_replica"],
        &[],
    ),
    (
        "single-ignored",
        |it| {
            it.slice["endpoints"][1]["conditions"]["ready"] = false.into();
            it.webhook["failurePolicy"] = "Ignore".into();
        },
        &[],
        &[],
    ),
    (
        "own-pods",
        |it| it.gate("", "pods"),
        &["warning self_deadlock"],
        &["its own pods", "matchConditions"],
    ),
    (
        "stuck",
        |it| {
            it.gate("", "pods");
            it.pods = Vec::new();
            it.slice["endpoints"] = json!([]);
        },
        &["error no_endpoints", "error self_deadlock"],
        &["cannot come back"],
    ),
    (
        "other-pods",
        |it| {
            it.gate("", "pods");
            it.webhook["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"] =
                "default".into();
        },
        &[],
        &[],
    ),
    (
        "nodes",
        |it| it.gate("", "nodes"),
        &["warning self_deadlock"],
        &["Nodes"],
    ),
    (
        "leases",
        |it| {
            it.gate("coordination.k8s.io", "leases");
            it.webhook["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"] =
                "kube-node-lease".into();
        },
        &["warning self_deadlock"],
        &["Leases in kube-node-lease"],
    ),
    (
        "denied-port",
        |it| it.policy["spec"]["ingress"] = json!([{"ports": [{"port": 8080}]}]),
        &["warning network_policy"],
        &["rules", "port 9443"],
    ),
    (
        "pods-only",
        |it| it.policy["spec"]["ingress"] = json!([{"from": [{"podSelector": {}}]}]),
        &["warning network_policy"],
        &["only other pods"],
    ),
    (
        "port-range",
        |it| it.policy["spec"]["ingress"] = json!([{"ports": [{"port": 9000, "endPort": 9999}]}]),
        &[],
        &[],
    ),
    (
        "no-namespace",
        |it| it.webhook["namespaceSelector"] = json!({"matchLabels": {"istio.io/rev": "1-9"}}),
        &["warning never_matches"],
        &["istio.io/rev=1-9"],
    ),
    (
        "no-resource",
        |it| it.gate("", "pod"),
        &["warning never_matches"],
        &["(pod)"],
    ),
    (
        "contradiction",
        |it| {
            it.webhook["objectSelector"]["matchExpressions"] =
                json!([{"key": "webhook", "operator": "DoesNotExist"}])
        },
        &["warning never_matches"],
        &[],
    ),
];

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn each_fault_on_the_path_and_each_risk_is_found_and_no_other() {
    let apiserver = Apiserver::start(&[]);
    for (name, alter, ..) in CASES {
        let mut install = WebhookInstall::new(name);
        alter(&mut install);
        install.create(&apiserver, name);
    }
    let checked = check(&apiserver, "");
    for (name, _, expected, evidence) in CASES {
        assert_eq!(
            checked.about(name),
            *expected,
            "{name}: {}",
            checked.text(name)
        );
        assert_contains(checked.text(name), evidence);
    }
    assert_eq!(
        (
            checked.code,
            check(&apiserver, "healthy").code,
            check(&apiserver, "single").code
        ),
        (1, 0, 0)
    );
    assert_contains(
        run(&mut apiserver.webhook_tap("check healthy")),
        &[
            "1 webhook: 0 errors",
            "healthy.example.com   validating   Fail",
            "not checked: TLS of healthy/hook:443",
        ],
    );

    for (name, code) in [
        ("no-port", "service_port_missing"),
        ("own-pods", "self_deadlock"),
        ("stuck", "self_deadlock"),
        ("nodes", "self_deadlock"),
        ("leases", "self_deadlock"),
        ("denied-port", "network_policy"),
    ] {
        checked.run_fix(&apiserver, name, code);
        let left = check(&apiserver, &format!("{name}.example.com")).about(name);
        assert!(
            left.iter().all(|found| !found.ends_with(code)),
            "{name}: {left:?}"
        );
    }

    let code_with = |flags: &str| check(&apiserver, &format!("single.example.com {flags}")).code;
    assert_eq!(code_with("--fail-on warning"), 1);
    assert_eq!(code_with("--fail-on warning --ignore single_replica"), 0);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn url_webhooks_are_dialled_and_200_of_them_with_dead_ones_are_all_reported() {
    let (apiserver, (_socket, closed)) = (Apiserver::start(&[]), refusing_port());
    let serving = |pair: Pair| Webhook::on(0, Some(pair.server()), allow);
    let cases = [
        (
            "expired",
            serving(CA.leaf(|leaf| leaf.not_after = days(-2))),
            "error cert_expired",
        ),
        (
            "expiring",
            serving(CA.leaf(|leaf| leaf.not_after = days(3))),
            "warning cert_expiring",
        ),
        (
            "misnamed",
            serving(CA.leaf(for_names(&["other"]))),
            "error cert_name_mismatch",
        ),
        (
            "stranger",
            serving(Pair::ca("stranger", None, |_| {}).leaf(|_| {})),
            "error cert_unknown_authority",
        ),
        (
            "plain",
            Webhook::raw(vec![
                Act::Send("HTTP/1.1 400 Bad\r\n\r\n".into()),
                Act::Close,
            ]),
            "error http_instead_of_https",
        ),
        (
            "frozen",
            Webhook::raw(vec![Act::Hang]),
            "error tls_handshake_timeout",
        ),
    ];
    let good = Webhook::start(allow);
    let mut webhooks: Vec<Value> = cases
        .iter()
        .map(|(name, server, _)| webhook(name, by_url(server.port, "/", &CA.chain)))
        .collect();
    webhooks.extend([
        webhook("dead", by_url(closed, "/", "")),
        webhook("inside", json!({"url": "https://hook.default.svc/"})),
    ]);
    webhooks.extend((0..192).map(|index| {
        webhook(
            &format!("good-{index}"),
            by_service(good.port, "/", &CA.chain),
        )
    }));
    for (index, some) in webhooks.chunks(2).enumerate() {
        apiserver.create(
            CONFIGURATIONS,
            &json!({"metadata": {"name": format!("c{index}")}, "webhooks": some}),
        );
    }
    let start = std::time::Instant::now();
    let checked = check(&apiserver, "");
    println!("200 webhooks took {:?}", start.elapsed());
    for (name, expected) in cases
        .iter()
        .map(|(name, _, expected)| (*name, *expected))
        .chain([("dead", "error connect_refused")])
    {
        assert_eq!(checked.about(name), [expected]);
        assert_contains(checked.text(name), &["our view"]);
    }
    assert_eq!(
        ["findings", "webhooks", "not_checked"]
            .map(|list| checked.report[list].as_array().unwrap().len()),
        [7, 200, 1]
    );
    assert_contains(
        checked.report["not_checked"].to_string(),
        &["hook.default.svc is a cluster address"],
    );
    assert!(good.requests().is_empty());
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn faults_of_the_cluster_as_a_whole_are_found_and_a_refusal_is_not_taken_for_health() {
    let apiserver = Apiserver::start(&[]);
    let hooked = by_own_url(&apiserver, "calm");
    let healthy = check(&apiserver, "calm.example.com");
    assert_eq!(
        (
            healthy.code,
            &healthy.report["findings"],
            &healthy.report["not_checked"]
        ),
        (0, &json!([]), &json!([]))
    );

    let blind = check(&apiserver, "--as nobody");
    assert_eq!((blind.code, &blind.report["findings"]), (3, &json!([])));
    assert_contains(
        blind.report["not_checked"].to_string(),
        &[
            "verb list on validatingwebhookconfigurations",
            "/metrics",
            "verb list on apiservices",
        ],
    );

    let server = Webhook::start(allow);
    let slow = |name: &str, label: &str| {
        let mut slow = webhook(name, by_url(server.port, "/", &CA.chain));
        slow["objectSelector"] = json!({"matchLabels": {"chain": label}});
        slow
    };
    let mutators = |name: &str, labels: [&str; 4]| {
        (0..4)
            .map(|index| slow(&format!("{name}-{index}"), labels[index]))
            .collect()
    };
    apiserver.register("mutating", "apart", mutators("apart", ["a", "b", "c", "d"]));
    assert!(
        !check(&apiserver, "")
            .report
            .to_string()
            .contains("timeout_budget")
    );
    apiserver.register("mutating", "chained", mutators("chained", ["x"; 4]));
    let chained = check(&apiserver, "");
    assert_contains(
        chained.text("chained-0"),
        &["40 s together", "chained-3.example.com 10 s"],
    );
    chained.run_fix(&apiserver, "chained-0", "timeout_budget");
    assert_eq!(check(&apiserver, "").about("chained-0"), [""; 0]);

    for round in 0..12 {
        hooked.edit(|object| object["webhooks"][0]["timeoutSeconds"] = (1 + round % 2).into());
    }
    assert_eq!(
        check(&apiserver, "calm.example.com").about("calm"),
        ["warning contested_configuration"]
    );
    run(apiserver
        .kubectl("create -f")
        .arg(in_repository("tests/samples/formats/undo-v1.json")));
    assert_contains(
        check(&apiserver, "sample").text("sample"),
        &["should have ended", "webhook-tap detach sample.example.com"],
    );
    run(&mut apiserver.webhook_tap("detach sample.example.com"));
    let detached = check(&apiserver, "sample").report.to_string();
    assert!(!detached.contains("overdue_change"), "{detached}");

    let empty = Webhook::start(|_| {
        vec![Act::Send(with_length(
            OK_JSON,
            br#"{"kind":"APIResourceList","apiVersion":"v1","resources":[]}"#,
        ))]
    });
    for (group, service, port) in [
        ("gone.example.com", "absent", 443),
        ("empty.example.com", "wh", empty.port),
    ] {
        let spec = json!({
            "group": group,
            "version": "v1",
            "groupPriorityMinimum": 100,
            "versionPriority": 1,
            "insecureSkipTLSVerify": true,
            "service": {"namespace": "default", "name": service, "port": port},
        });
        apiserver.create(
            "/apis/apiregistration.k8s.io/v1/apiservices",
            &json!({"metadata": {"name": format!("v1.{group}")}, "spec": spec}),
        );
    }
    wait_until("both APIs are named", || {
        let text = check(&apiserver, "apart").text("");
        text.contains("is unavailable (ServiceNotFound")
            && text.contains(
                "v1.empty.example.com, served by default/wh, is available but lists no resources",
            )
    });
}
