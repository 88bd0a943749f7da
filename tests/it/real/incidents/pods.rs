//! Incidents in which the probe's calls and the pods' own state are both needed.

use std::time::Duration;

use serde_json::json;

use super::cluster::{IncidentCluster, ago, check, issued};
use super::network::{RouteBehaviour, StandInNetwork};
use crate::support::assert_contains;
use crate::support::check::WebhookInstall;
use crate::support::http::Message;
use crate::support::kubelet::NODE;
use crate::support::pki::{CA, Pair, for_names};
use crate::support::webhook::{Act, Webhook, allow};

type Handler = fn(&Message) -> Vec<Act>;

fn slowly(request: &Message) -> Vec<Act> {
    std::thread::sleep(Duration::from_millis(2100));
    allow(request)
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn what_the_pods_show_is_joined_to_what_the_calls_do() {
    let (network, apiserver) = StandInNetwork::with_apiserver();
    let cluster = IncidentCluster::on(apiserver);
    // With no way given, the apiserver reaches the first pod.
    let probe = |name: &str,
                 handlers: [Handler; 2],
                 route: Option<RouteBehaviour>,
                 alter: &dyn Fn(&mut WebhookInstall)| {
        cluster.install(name, &[], |install| {
            install.webhook["timeoutSeconds"] = 4.into();
            alter(install)
        });
        let servers =
            handlers.map(|handler| Webhook::on(0, Some(issued(&CA, name, 365).server()), handler));
        for (index, server) in servers.iter().enumerate() {
            cluster
                .kubelet
                .route(&format!("{name}/hook-{index}"), server.port);
        }
        network.set(
            format!("hook.{name}.svc:443"),
            route.unwrap_or(RouteBehaviour::LeadsTo(servers[0].port)),
        );
        check(&cluster.apiserver, &format!("{name}.example.com --probe"))
    };

    // istio/istio 29566
    let meshed = probe(
        "meshed",
        [allow, allow],
        Some(RouteBehaviour::Cuts("")),
        &|install| {
            for pod in &mut install.pods {
                let containers = pod["spec"]["containers"].as_array_mut().unwrap();
                containers.push(json!({"name": "istio-proxy", "image": "proxy"}));
            }
        },
    );
    meshed.assert_blames(
        "meshed",
        &["wrong_server"],
        &["istio-proxy", "excludeInboundPorts=9443"],
    );

    // open-telemetry/opentelemetry-operator 1009
    let walled = probe(
        "walled",
        [allow, allow],
        Some(RouteBehaviour::Drops),
        &|_| {},
    );
    walled.assert_blames(
        "walled",
        &["unreachable_from_apiserver"],
        &["pod port 9443 (the targetPort"],
    );

    let denied = probe(
        "denied",
        [allow, allow],
        Some(RouteBehaviour::Drops),
        &|install| install.policy["spec"]["ingress"] = json!([]),
    );
    denied.assert_blames(
        "denied",
        &["network_policy", "unreachable_from_apiserver"],
        &["admits nothing"],
    );

    // aws-observability/aws-otel-community 394
    let node = Pair::ca("node", None, |_| {}).leaf(for_names(&[NODE]));
    let kubelet = Webhook::on(0, Some(node.server()), allow);
    let fargate = probe(
        "fargate",
        [allow, allow],
        Some(RouteBehaviour::LeadsTo(kubelet.port)),
        &|install| {
            install.slice["ports"][0]["port"] = 10250.into();
            for pod in &mut install.pods {
                pod["spec"]["containers"][0]["ports"][0]["containerPort"] = 10250.into();
            }
        },
    );
    fargate.assert_blames(
        "fargate",
        &["wrong_server"],
        &["the node fargate-1", "the kubelet answered"],
    );

    // deployKF/deployKF 174
    let dies: Handler = |_| vec![Act::Close];
    let killed_at = |seconds| {
        move |install: &mut WebhookInstall| {
            let killed =
                json!({"reason": "OOMKilled", "exitCode": 137, "finishedAt": ago(seconds)});
            let status = &mut install.pods[0]["status"]["containerStatuses"][0];
            status["lastState"] = json!({"terminated": killed});
            status["restartCount"] = 1.into();
        }
    };
    let killed = probe("killed", [dies, dies], None, &killed_at(5));
    killed.assert_blames(
        "killed",
        &["pod_oom_killed", "eof_before_response"],
        &["memory limit 64Mi"],
    );
    let long_ago = probe("long-ago", [dies, dies], None, &killed_at(500_000));
    long_ago.assert_blames("long-ago", &["eof_before_response"], &[]);

    let uneven = probe("uneven", [allow, slowly], None, &|_| {});
    assert_eq!(
        (uneven.code, uneven.about("uneven")),
        (0, vec!["warning slow_webhook".into()])
    );
    assert_contains(uneven.text("uneven"), &["pod hook-1 takes 2."]);

    // open-policy-agent/gatekeeper 1907, where the kubelet's figures cannot be had
    let limited = probe("limited", [slowly, slowly], None, &|install| {
        install.pods[0]["spec"]["containers"][0]["resources"]["limits"]["cpu"] = "100m".into();
    });
    assert_eq!(limited.about("limited"), ["warning slow_webhook"]);
    assert_contains(
        limited.text("limited"),
        &["CPU limit of 100m is possible, but was not seen"],
    );
}
