//! The rules as tables: from what was read to the findings.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{ca_bundle, contested, network_policy, run, sidecar, wrong_server};
use crate::commands::check::evidence::{Evidence, ServiceObjects, SidecarReadiness};
use crate::commands::check::finding::{Finding, Findings};
use crate::tls::generate::GeneratedCertificates;
use crate::util::json::typed;
use crate::webhooks::{Registration, WebhookConfiguration};

/// A healthy webhook with two replicas.
pub fn healthy() -> Value {
    let pod = |name: &str| {
        json!({
            "metadata": {"name": name, "namespace": "hooks", "labels": {"app": "policy"}},
            "spec": {
                "containers": [
                    {"name": "main", "ports": [{"name": "https", "containerPort": 8443}]},
                ],
            },
            "status": {"containerStatuses": [{"name": "main", "lastState": {}}]},
        })
    };
    let endpoint = |name: &str| json!({"addresses": ["10.0.0.1"], "targetRef": {"name": name}});
    let ca = GeneratedCertificates::for_names(&["policy.hooks.svc".into()])
        .unwrap()
        .ca;
    json!({
        "webhook": {
            "name": "policy.example.com",
            "clientConfig": {
                "service": {"namespace": "hooks", "name": "policy", "port": 443},
                "caBundle": BASE64_STANDARD.encode(ca),
            },
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"]}],
        },
        "service": {
            "metadata": {"name": "policy", "namespace": "hooks"},
            "spec": {
                "selector": {"app": "policy"},
                "ports": [{"port": 443, "targetPort": "https"}],
            },
        },
        "slices": [{"ports": [{"port": 8443}], "endpoints": [endpoint("a"), endpoint("b")]}],
        "pods": [pod("a"), pod("b")],
        "policies": [],
    })
}

fn configuration(webhook: &Value, metadata: Value) -> WebhookConfiguration {
    let object = json!({
        "kind": "ValidatingWebhookConfiguration",
        "metadata": metadata,
        "webhooks": [webhook],
    });
    WebhookConfiguration::read(&object).unwrap()
}

pub fn evidence_of(objects: &Value) -> Evidence {
    let configurations = vec![configuration(
        &objects["webhook"],
        json!({"name": "policy"}),
    )];
    let service = ServiceObjects {
        is_missing: objects["service"].is_null(),
        service: typed(&objects["service"]),
        slices: typed(&objects["slices"]),
        pods: typed(&objects["pods"]),
    };
    Evidence {
        chosen: Registration::all_in(&configurations),
        registered: Registration::all_in(&configurations),
        services: [("hooks/policy".parse().unwrap(), service)].into(),
        network_policies: [("hooks".into(), typed(&objects["policies"]))].into(),
        configurations,
        ..Evidence::default()
    }
}

fn codes(findings: &Findings) -> Vec<&str> {
    findings
        .found
        .iter()
        .map(|finding| finding.code.as_str())
        .collect()
}

#[test]
fn each_fault_gives_its_finding_and_no_other() {
    let policy = |rule: Value| {
        json!([
            {"spec": {"podSelector": {}, "policyTypes": ["Ingress"], "ingress": [rule]}},
        ])
    };
    let oom_kill = json!({"terminated": {"reason": "OOMKilled"}});
    let cases: [(&str, Value, &[&str]); 14] = [
        ("/policies", json!([]), &[]),
        ("/service", Value::Null, &["service_not_found"]),
        (
            "/service/spec/ports/0/port",
            json!(80),
            &["service_port_missing"],
        ),
        ("/slices", json!([]), &["no_endpoints"]),
        // What could not be read is no finding.
        ("/slices", Value::Null, &[]),
        (
            "/slices/0/endpoints/1/targetRef/name",
            json!("a"),
            &["single_replica"],
        ),
        (
            "/slices/0/ports/0/port",
            json!(9443),
            &["target_port_mismatch"],
        ),
        (
            "/pods/1/spec/containers/0/name",
            json!("other"),
            &["mixed_endpoints"],
        ),
        (
            "/pods/0/status/containerStatuses/0/lastState",
            oom_kill,
            &["pod_oom_killed"],
        ),
        (
            "/policies",
            policy(json!({"ports": [{"port": 80}]})),
            &["network_policy"],
        ),
        (
            "/policies",
            policy(json!({"ports": [{"port": "https"}]})),
            &[],
        ),
        (
            "/policies",
            policy(json!({"from": [{"podSelector": {}}]})),
            &["network_policy"],
        ),
        (
            "/webhook/rules/0/resources/0",
            json!("pods"),
            &["self_deadlock"],
        ),
        ("/webhook/rules", json!([]), &["never_matches"]),
    ];
    for (pointer, value, expected) in cases {
        let mut objects = healthy();
        *objects.pointer_mut(pointer).unwrap() = value;
        assert_eq!(codes(&run(&evidence_of(&objects))), expected, "{pointer}");
    }
}

/// `healthy` after a rollout of the sidecar.
fn injected() -> Value {
    let mut objects = healthy();
    for pod in objects["pods"].as_array_mut().unwrap() {
        pod["spec"]["containers"][0]["ports"][0]["name"] = "tap-upstream".into();
        pod["spec"]["initContainers"] = json!([{
            "name": "webhook-tap",
            "args": ["proxy", "--listen=:18443"],
            "ports": [{"name": "https", "containerPort": 18443}],
            "readinessProbe": {"httpGet": {"path": "/readyz", "port": 18081}},
        }]);
        pod["status"]["initContainerStatuses"] =
            json!([{"name": "webhook-tap", "ready": true, "state": {"running": {}}}]);
    }
    objects["slices"][0]["ports"][0]["port"] = 18443.into();
    objects
}

#[test]
fn the_sidecar_is_in_the_path_with_its_certificate_or_the_gap_is_named() {
    const NO_CERTIFICATE: Option<bool> = Some(false);
    const READY: Option<bool> = Some(true);
    let (ready, probe) = (
        "/pods/1/status/initContainerStatuses/0/ready",
        "/pods/1/spec/initContainers/0/readinessProbe/httpGet/path",
    );
    let not_pulled =
        json!({"name": "webhook-tap", "state": {"waiting": {"reason": "ErrImagePull"}}});
    let (round, none) = ("sidecar_not_in_path", "sidecar_no_certificate");
    // Each case is a change and what pod b's /readyz says. Then come the pods with the sidecar,
    // whether it is in the path and has a certificate, the findings, and how much is not checked.
    #[rustfmt::skip]
    let cases = [
        ("/policies", json!([]), None, json!([2, true, true, [], 0])),
        ("/pods", healthy()["pods"].take(), None, json!([0, false, null, [], 0])),
        ("/pods/1", healthy()["pods"][1].take(), None, json!([1, false, true, [round], 0])),
        ("/service/spec/ports/0/targetPort", json!(8443), None, json!([2, false, true, [round], 0])),
        ("/slices/0/ports/0/port", json!(8443), None, json!([2, false, true, [round], 0])),
        ("/slices", json!([]), None, json!([2, false, true, [], 0])),
        ("/slices", Value::Null, None, json!([2, null, true, [], 1])),
        ("/pods/1/status/initContainerStatuses/0", not_pulled, None, json!([2, false, null, [round], 1])),
        (ready, json!(false), NO_CERTIFICATE, json!([2, true, false, [none], 0])),
        (ready, json!(false), None, json!([2, true, null, [], 1])),
        (probe, json!("/healthz"), NO_CERTIFICATE, json!([2, true, false, [none], 0])),
        (probe, json!("/healthz"), READY, json!([2, true, true, [], 0])),
        (probe, json!("/healthz"), None, json!([2, true, null, [], 1])),
    ];
    for (pointer, value, answer, expected) in cases {
        let mut objects = injected();
        *objects.pointer_mut(pointer).unwrap() = value;
        let mut evidence = evidence_of(&objects);
        let readiness = match answer {
            READY => Some(SidecarReadiness::Ready),
            NO_CERTIFICATE => Some(SidecarReadiness::NoCertificate("no such file".into())),
            None => None,
        };
        evidence
            .sidecar_readiness
            .extend(readiness.map(|said| ("Pod hooks/b".into(), said)));
        evidence
            .sidecar_traffic
            .has_recent_review
            .insert("Pod hooks/a".into(), Ok(true));
        let found = sidecar::summary(&evidence, &evidence.chosen[0]).unwrap();
        let findings = sidecar::check(&evidence, &evidence.chosen[0]);
        let seen = json!([
            found.injected,
            found.in_path,
            found.has_certificate,
            codes(&findings),
            findings.not_checked.len()
        ]);
        assert_eq!(seen, expected, "{pointer} {answer:?}");
        assert_eq!(
            findings.found.iter().any(Finding::is_error),
            answer == NO_CERTIFICATE
        );
    }
}

#[test]
fn the_sidecar_is_in_the_path_only_if_a_call_is_seen_to_pass_it() {
    let judge = |seen: [bool; 2], calls: u64| {
        let mut evidence = evidence_of(&injected());
        let webhook = evidence.chosen[0].clone();
        let snapshot = |calls: u64| {
            let page = format!(
                "apiserver_admission_webhook_request_total\
                 {{code=\"200\",name=\"{}\",type=\"validating\"}} {calls}\n",
                webhook.name
            );
            crate::webhooks::MetricsSnapshot::parse(&page, std::time::Instant::now())
        };
        let earlier = snapshot(1);
        evidence.sidecar_traffic.counted = snapshot(1 + calls).since(&earlier);
        for (pod, seen) in ["Pod hooks/a", "Pod hooks/b"].into_iter().zip(seen) {
            evidence
                .sidecar_traffic
                .has_recent_review
                .insert(pod.into(), Ok(seen));
        }
        let findings = sidecar::check(&evidence, &webhook);
        let in_path = sidecar::summary(&evidence, &webhook).unwrap().in_path;
        json!([in_path, codes(&findings), findings.not_checked.len()])
    };
    assert_eq!(judge([false, true], 3), json!([true, [], 0]));
    assert_eq!(judge([false, false], 0), json!([null, [], 1]));
    assert_eq!(
        judge([false, false], 3),
        json!([false, ["sidecar_not_in_path"], 0])
    );
}

#[test]
fn a_contested_field_is_named_with_its_writers_and_our_own_writes_do_not_count() {
    let objects = healthy();
    let (created, now) = ("2030-01-01T00:00:00Z", "2030-01-02T00:00:00Z");
    // Each read is a generation, and who has last set the timeout.
    let said = |reads: &[(u64, &str)]| {
        let reads: Vec<_> = reads
            .iter()
            .map(|(generation, writer)| {
                let installed = json!({"f:sideEffects": {}, "f:caBundle": {}});
                let entries = json!([
                    {"manager": "helm", "time": created, "fieldsV1": installed},
                    {"manager": writer, "time": now, "fieldsV1": {"f:timeoutSeconds": {}}},
                ]);
                let metadata = json!({
                    "name": "policy",
                    "generation": generation,
                    "creationTimestamp": created,
                    "managedFields": entries,
                });
                let mut webhook = objects["webhook"].clone();
                webhook["timeoutSeconds"] = (*generation).into();
                configuration(&webhook, metadata)
            })
            .collect();
        let evidence = Evidence {
            now: now.parse().unwrap(),
            configuration_histories: vec![reads],
            ..evidence_of(&objects)
        };
        let found = contested::check(&evidence).found.pop()?;
        Some(format!("{} {}", found.message, found.fix))
    };
    let fight = said(&[(2, "flux"), (3, "operator"), (4, "flux")]).unwrap();
    assert!(fight.contains("timeoutSeconds changed while we looked, written by flux and operator"));
    assert!(
        !fight.contains("caBundle") && !fight.contains("helm"),
        "{fight}"
    );
    assert!(
        said(&[(200, "flux"); 2])
            .unwrap()
            .contains("flux, sets timeoutSeconds")
    );
    let ours = crate::cluster::MANAGER;
    for calm in [
        &[(2, "flux"), (3, "flux")][..],
        &[(20, "flux"); 2],
        &[(200, ours); 2],
        &[(2, "flux"), (3, ours), (4, ours)],
    ] {
        assert_eq!(said(calm), None, "{calm:?}");
    }
}

#[test]
fn a_certificate_is_called_anothers_only_on_evidence() {
    let mut objects = healthy();
    objects["pods"][0]["spec"]["nodeName"] = "worker-1".into();
    let mut evidence = evidence_of(&objects);
    let service = |name, app| {
        json!({
            "metadata": {"name": name, "namespace": "hooks"},
            "spec": {"selector": {"app": app}},
        })
    };
    evidence.other_services = typed(&json!([
        service("rival", "rival"),
        service("alias", "policy")
    ]));
    for (name, port, expected) in [
        ("worker-1", 8443, Some("the node worker-1")),
        (
            "ip-192-0-2-60.example.internal",
            10250,
            Some("the kubelet answered"),
        ),
        ("system:node:other", 10250, Some("the node other")),
        (
            "spiffe://cluster.local/ns/hooks/sa/policy",
            8443,
            Some("a mesh proxy"),
        ),
        ("ingress.local", 443, Some("ingress controller")),
        ("rival.hooks.svc", 8443, Some("the Service hooks/rival")),
        ("kubernetes.default.svc", 443, Some("default/kubernetes")),
        // These are the webhook's own, issued for the wrong name.
        ("alias.hooks.svc", 8443, None),
        ("policy.system.svc", 10250, None),
        ("policy.hooks.svc.cluster.local", 10250, None),
        ("localhost", 10250, None),
    ] {
        let found =
            wrong_server::identify(&evidence, &evidence.chosen[0], &[name.into()], Some(port));
        assert_eq!(found.is_some(), expected.is_some(), "{name}");
        assert!(
            found
                .map(|why| why.message)
                .unwrap_or_default()
                .contains(expected.unwrap_or_default()),
            "{name}"
        );
    }
}

#[test]
fn a_ca_that_has_expired_only_by_the_apiservers_clock_is_clock_skew() {
    let objects = healthy();
    let roots = evidence_of(&objects).chosen[0].trust_roots().unwrap();
    let end = roots.expires().unwrap();
    let hours = jiff::SignedDuration::from_hours;
    for (lead, expected) in [
        (-2, &["clock_skew", "cert_expired"][..]),
        (0, &["cert_expired"]),
    ] {
        let evidence = Evidence {
            now: end + hours(1),
            clock_lead: hours(lead),
            ..evidence_of(&objects)
        };
        let findings = ca_bundle::check(&evidence, &evidence.chosen[0]);
        assert_eq!(codes(&findings), expected);
    }
}

#[test]
fn a_policy_that_names_a_native_sidecars_port_is_not_trusted() {
    let mut objects = injected();
    for (port, expected) in [
        (json!("https"), &["network_policy"][..]),
        (json!(18443), &[]),
    ] {
        objects["policies"] = json!([
            {
                "spec": {
                    "podSelector": {},
                    "policyTypes": ["Ingress"],
                    "ingress": [{"ports": [{"port": port}]}],
                },
            },
        ]);
        let evidence = evidence_of(&objects);
        let findings = network_policy::check(&evidence, &evidence.chosen[0]);
        assert_eq!(codes(&findings), expected);
    }
}
