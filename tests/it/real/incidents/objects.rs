//! Incidents that show in the cluster's objects, or in a handshake with each pod.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::cluster::{IncidentCluster, ago, check, issued, without_pods};
use crate::support::apiserver::{by_url, webhook};
use crate::support::check::WebhookInstall;
use crate::support::http::with_length;
use crate::support::kubelet::NODE;
use crate::support::pki::{CA, Pair, days, for_names};
use crate::support::process::run;
use crate::support::webhook::{Act, OK_JSON, Webhook, allow};
use crate::support::{assert_contains, wait_until};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_webhook_with_no_way_to_a_pod_is_given_its_own_reason() {
    let cluster = IncidentCluster::start();
    let down = ["error no_endpoints"];

    // prometheus-community/helm-charts 1041
    cluster.install("no-tls", &[], |it| {
        it.service["spec"]["ports"][0]["port"] = 8080.into()
    });
    cluster.expect(
        "no-tls",
        &["error service_port_missing"],
        &["port 443", "only 8080", "will not help"],
        &["firewall"],
    );

    // rancher/rancher 33988
    let rename = |it: &mut WebhookInstall| {
        without_pods(it);
        it.service["metadata"]["name"] = "other".into();
    };
    cluster.install("uninstalled", &[], rename);
    let orphaned = ["error orphaned_configuration", "error service_not_found"];
    let removal = "-o yaml > webhook-backup.yaml && kubectl delete validatingwebhookconfiguration \
         uninstalled";
    cluster.expect(
        "uninstalled",
        &orphaned,
        &["secrets (and so Helm", removal],
        &[],
    );
    cluster.deploy("uninstalled", 1, json!({}));
    cluster.expect(
        "uninstalled",
        &orphaned[1..],
        &["Deployment uninstalled/hook"],
        &["kubectl delete"],
    );
    cluster.install("moved", &[], |it| {
        it.webhook["clientConfig"]["service"]["namespace"] = "gone".into()
    });
    cluster.expect(
        "moved",
        &orphaned,
        &["namespace gone of its Service does not exist"],
        &[],
    );

    // tektoncd/triggers 1477
    cluster.install("restricted", &[], without_pods);
    let refusal = "pods \"hook-abc-x\" is forbidden: violates PodSecurity \"restricted:latest\": \
         unrestricted capabilities";
    cluster.deploy(
        "restricted",
        1,
        json!({"conditions": [{"type": "ReplicaFailure", "status": "True", "message": refusal}]}),
    );
    cluster.expect(
        "restricted",
        &down,
        &["Pod Security refuses", "unrestricted capabilities"],
        &["selector"],
    );
    for (name, refusal, fact) in [
        (
            "quota",
            r#"pods "hook-abc-x" is forbidden: exceeded quota: pods, requested: pods=1"#,
            "ResourceQuota",
        ),
        (
            "account",
            r#"pods "hook-abc-" is forbidden: error looking up service account account/hook"#,
            "ServiceAccount is missing",
        ),
        (
            "gated",
            r#"admission webhook "gate.example.com" denied the request"#,
            "check gate.example.com",
        ),
    ] {
        cluster.install(name, &[], without_pods);
        cluster.deploy(name, 1, json!({}));
        cluster.warn(name, ("ReplicaSet", "hook-abc"), "FailedCreate", refusal);
        cluster.expect(name, &down, &[fact], &["selector"]);
    }
    cluster.install("zero", &[], without_pods);
    cluster.deploy("zero", 0, json!({}));
    cluster.expect(
        "zero",
        &down,
        &["scaled to zero", "scale deployment/hook"],
        &["selector"],
    );
    cluster.install("relabelled", &[], |it| {
        it.service["spec"]["selector"]["tier"] = "web".into();
        it.slice["endpoints"] = json!([]);
    });
    cluster.expect(
        "relabelled",
        &down,
        &["selector wants tier=web", "has no tier"],
        &["kubectl delete"],
    );
    cluster.install("unmounted", &[], |it| {
        it.pods.truncate(1);
        it.pods[0]["status"] = json!({"phase": "Pending"});
        it.slice["endpoints"] = json!([]);
    });
    cluster.warn(
        "unmounted",
        ("Pod", "hook-0"),
        "FailedMount",
        "secret tls not found",
    );
    cluster.expect(
        "unmounted",
        &down,
        &["is Pending (secret tls not found)"],
        &["selector"],
    );

    // kubernetes-sigs/kubebuilder 3052
    cluster.install("own-pods", &[], |it| {
        without_pods(it);
        it.gate("", "pods");
    });
    cluster.expect(
        "own-pods",
        &["error self_deadlock", down[0]],
        &[
            "its own pods",
            "no longer sees Pods in own-pods labelled app=hook",
        ],
        &["mend the selector"],
    );

    // istio/istio 32746
    let good = issued(&CA, "revision", 90);
    let _pods = cluster.install("revision", &[&good, &good], |it| {
        let absent = json!({"key": "istio-injection", "operator": "DoesNotExist"});
        it.webhook["namespaceSelector"] =
            json!({"matchLabels": {"istio.io/rev": "1-9-4"}, "matchExpressions": [absent]});
    });
    run(&mut cluster
        .apiserver
        .kubectl("label namespace zero istio-injection=enabled"));
    let terms = [
        "istio.io/rev=1-9-4",
        "istio-injection to be absent",
        "istio-injection=enabled",
    ];
    cluster.expect("revision", &["warning never_matches"], &terms, &[]);

    // longhorn/longhorn 12578
    let good = issued(&CA, "nodes", 90);
    let _pods = cluster.install("nodes", &[&good, &good], |it| it.gate("", "nodes"));
    cluster.expect(
        "nodes",
        &["warning self_deadlock"],
        &[
            "needs new Nodes",
            "when nodes are replaced",
            "no longer sees Nodes",
        ],
        &[],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn what_each_pod_serves_is_held_against_its_secret_and_its_status() {
    let cluster = IncidentCluster::start();

    // datashim-io/datashim 210
    let old = issued(&CA, "expired", -20);
    let _pods = cluster.install("expired", &[&old, &old], |_| {});
    cluster.store("expired", &old);
    cluster.expect(
        "expired",
        &["error cert_expired"],
        &["20 days ago", "a restart will not help", "renews it"],
        &[],
    );

    let old = issued(&CA, "stale", -1);
    let _pods = cluster.install("stale", &[&old, &old], |_| {});
    cluster.store("stale", &issued(&CA, "stale", 90));
    cluster.expect(
        "stale",
        &["error stale_certificate", "error cert_expired"],
        &["Secret stale/tls", "restart it"],
        &["Issue a new"],
    );

    let renewed = issued(&Pair::ca("next", None, |_| {}), "rotated", 90);
    let _pods = cluster.install("rotated", &[&renewed, &renewed], |_| {});
    cluster.store("rotated", &renewed);
    cluster.expect(
        "rotated",
        &["error cert_unknown_authority"],
        &["caBundle is the stale side"],
        &[],
    );

    let early = CA.leaf(|leaf| {
        for_names(&["hook.early.svc"])(leaf);
        leaf.not_before = days(0) + time::Duration::hours(2);
    });
    let _pods = cluster.install("early", &[&early, &early], |_| {});
    cluster.expect(
        "early",
        &["error clock_skew", "error cert_not_yet_valid"],
        &["the apiserver's clock"],
        &[],
    );

    // aws-observability/aws-otel-community 394, where the port-forward meets the kubelet too
    let kubelets = Pair::ca("cluster", None, |_| {}).leaf(for_names(&[NODE]));
    let _pods = cluster.install("kubelet", &[&kubelets, &kubelets], |it| {
        it.slice["ports"][0]["port"] = 10250.into();
        for pod in &mut it.pods {
            pod["spec"]["containers"][0]["ports"][0]["containerPort"] = 10250.into();
        }
    });
    cluster.expect(
        "kubelet",
        &["error wrong_server", "error cert_name_mismatch"],
        &["node fargate-1", "10250", "the kubelet answered"],
        &["Issue it"],
    );

    // kubernetes/ingress-nginx 5968
    let good = issued(&CA, "unpatched", 90);
    let _pods = cluster.install("unpatched", &[&good, &good], |it| {
        it.webhook["clientConfig"]["caBundle"] = Value::Null
    });
    let empty = ["error ca_bundle_invalid", "error cert_unknown_authority"];
    cluster.expect(
        "unpatched",
        &empty,
        &["caBundle is empty", "no patch Job"],
        &["kubectl delete"],
    );
    run(&mut cluster.apiserver.kubectl(
        "-n unpatched create job admission-patch --image certgen -- patch --webhook-name=unpatched",
    ));
    cluster.expect(
        "unpatched",
        &empty,
        &["Job unpatched/admission-patch", "has not completed"],
        &[],
    );
    run(&mut cluster.apiserver.kubectl(
        "annotate validatingwebhookconfiguration unpatched \
         cert-manager.io/inject-ca-from=unpatched/serving",
    ));
    cluster.expect(
        "unpatched",
        &empty,
        &["Certificate unpatched/serving, which does not exist"],
        &[],
    );

    // hashicorp/vault-helm 580
    let authorities = [(); 2].map(|()| Pair::ca("Agent Inject CA", None, |_| {}));
    let [first, second] = authorities.each_ref().map(|ca| issued(ca, "replicas", 90));
    let _pods = cluster.install("replicas", &[&first, &second], |_| {});
    for ca in authorities.iter().cycle().take(13) {
        let patch = json!({
            "webhooks": [
                {
                    "name": "replicas.example.com",
                    "clientConfig": {"caBundle": BASE64_STANDARD.encode(&ca.chain)},
                },
            ],
        });
        run(cluster
            .apiserver
            .kubectl("patch validatingwebhookconfiguration replicas --field-manager vault-k8s -p")
            .arg(patch.to_string()));
    }
    let findings = [
        "error replicas_disagree",
        "error cert_unknown_authority",
        "warning contested_configuration",
    ];
    let checked = cluster.expect(
        "replicas",
        &findings,
        &[
            "hook-0 passes, but pod hook-1 fails",
            "same certificate source",
        ],
        &[],
    );
    assert_contains(checked.text("replicas"), &["vault-k8s, sets caBundle"]);

    // prometheus-community/helm-charts 5314
    cluster.install("starting", &[], |it| {
        for pod in &mut it.pods {
            pod["status"]["containerStatuses"][0]["state"] =
                json!({"running": {"startedAt": ago(2)}});
        }
    });
    cluster.expect(
        "starting",
        &["error connect_refused"],
        &["has no readiness probe", "started only", "port: 9443"],
        &["firewall"],
    );
    let server = Webhook::on(0, Some(issued(&CA, "starting", 90).server()), allow);
    for pod in ["starting/hook-0", "starting/hook-1"] {
        cluster.kubelet.route(pod, server.port);
    }
    cluster.expect("starting", &[], &[], &[]);

    // deployKF/deployKF 174, and the same a day later
    for (name, age, finding) in [
        ("killed", 20, "error pod_oom_killed"),
        ("recovered", 86_400, "warning pod_oom_killed"),
    ] {
        let good = issued(&CA, name, 90);
        let _pods = cluster.install(name, &[&good, &good], |it| {
            let status = &mut it.pods[0]["status"]["containerStatuses"][0];
            status["lastState"] = json!({
                "terminated": {"reason": "OOMKilled", "exitCode": 137, "finishedAt": ago(age)},
            });
            status["restartCount"] = 4.into();
        });
        cluster.expect(name, &[finding], &["64Mi", "4 restarts"], &[]);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn faults_between_webhooks_are_found_though_each_is_sound() {
    let (cluster, server) = (IncidentCluster::start(), Webhook::start(allow));
    let apiserver = &cluster.apiserver;
    let mutator = |name: &str, label: &str| {
        let mut mutator = webhook(name, by_url(server.port, "/", &CA.chain));
        mutator["objectSelector"] = json!({"matchLabels": {"chain": label}});
        mutator["failurePolicy"] = "Ignore".into();
        mutator
    };

    // kubernetes/kubernetes 128162
    let good = issued(&CA, "walled", 90);
    let _pods = cluster.install("walled", &[&good, &good], |it| {
        it.policy["spec"] = json!({"podSelector": {}, "policyTypes": ["Ingress"]})
    });
    cluster.expect(
        "walled",
        &["warning network_policy"],
        &["admits nothing to port 9443"],
        &[],
    );
    apiserver.register(
        "mutating",
        "chain",
        ["a", "b", "c", "d"]
            .map(|name| mutator(name, "long"))
            .into(),
    );
    cluster.expect(
        "a",
        &["warning timeout_budget"],
        &["40 s together", "Ignore will not save it"],
        &[],
    );

    // open-policy-agent/gatekeeper 3858
    apiserver.register("mutating", "z-istio", vec![mutator("istio", "mesh")]);
    apiserver.register(
        "mutating",
        "gatekeeper",
        vec![mutator("gatekeeper", "mesh")],
    );
    let file = apiserver.kubeconfig().with_file_name("object.yaml");
    std::fs::write(
        &file,
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a, labels: {chain: mesh}}",
    )
    .unwrap();
    let report = check(apiserver, &format!("-f {}", file.display())).report;
    let called: Vec<_> = report["matches"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["matches"] == true)
        .collect();
    assert_eq!(
        called
            .iter()
            .map(|row| &row["configuration"])
            .collect::<Vec<_>>(),
        ["gatekeeper", "z-istio"]
    );
    assert_contains(
        called[0]["reason"].to_string(),
        &["never sees what later webhooks add", "IfNeeded"],
    );
    // Nothing comes after the last one.
    assert_eq!(called[1]["reason"], Value::Null);

    // kyverno/kyverno 2267
    let list = br#"{"kind":"APIResourceList","apiVersion":"v1","resources":[]}"#;
    let keda = Webhook::start(move |_| vec![Act::Send(with_length(OK_JSON, list))]);
    let service = json!({"namespace": "default", "name": "wh", "port": keda.port});
    let spec = json!({
        "group": "external.metrics.k8s.io",
        "version": "v1beta1",
        "groupPriorityMinimum": 100,
        "versionPriority": 1,
        "insecureSkipTLSVerify": true,
        "service": service,
    });
    apiserver.create(
        "/apis/apiregistration.k8s.io/v1/apiservices",
        &json!({"metadata": {"name": "v1beta1.external.metrics.k8s.io"}, "spec": spec}),
    );
    wait_until("the API is named, and the webhook is not blamed", || {
        let checked = check(apiserver, "istio.example.com");
        let fault =
            "external.metrics.k8s.io, served by default/wh, is available but lists no resources";
        checked.report["findings"][0]["code"] == "api_discovery_broken"
            && checked.text("").contains(fault)
            && checked.about("istio").is_empty()
    });
}
