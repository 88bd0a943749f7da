//! Faults between the control plane and a sound webhook.

use serde_json::json;

use super::network::{RouteBehaviour, StandInNetwork};
use crate::support::apiserver::{by_service, webhook};
use crate::support::check::check;
use crate::support::pki::{CA, Pair, for_names};
use crate::support::webhook::{Webhook, allow};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn each_fault_on_the_way_gets_its_own_cause_and_advice() {
    let node = Pair::ca("node", None, |_| {}).leaf(for_names(&["ip-192-0-2-60.example.internal"]));
    let kubelet = Webhook::on(0, Some(node.server()), allow);
    let unreachable = "unreachable_from_apiserver";
    let cases: [(&str, RouteBehaviour, &str, &[&str]); 9] = [
        (
            "firewall",
            RouteBehaviour::Drops,
            unreachable,
            &["answers directly", "firewall"],
        ),
        (
            "hidden",
            RouteBehaviour::Drops,
            unreachable,
            &["failed open", "objects go unchecked"],
        ),
        (
            "overlay",
            RouteBehaviour::Refuses("403 Address is not allowed"),
            unreachable,
            &["overlay", "hostNetwork"],
        ),
        (
            "mtu",
            RouteBehaviour::Stalls,
            "tls_handshake_timeout",
            &["MTU", "not proven"],
        ),
        (
            "tunnel",
            RouteBehaviour::Refuses("503 No agent available"),
            "tunnel_failed",
            &["konnectivity"],
        ),
        (
            "proxy",
            RouteBehaviour::Refuses("504 Gateway Timeout"),
            "apiserver_proxy",
            &["NO_PROXY", ".svc"],
        ),
        (
            "plain",
            RouteBehaviour::Cuts("HTTP/1.1 503 No\r\n\r\n"),
            "http_instead_of_https",
            &["a hop in between"],
        ),
        (
            "kubelet",
            RouteBehaviour::LeadsTo(kubelet.port),
            "wrong_server",
            &["ip-192-0-2-60", "will not help"],
        ),
        (
            "cut",
            RouteBehaviour::Cuts(""),
            "eof_before_response",
            &["on the way or by the webhook"],
        ),
    ];
    let servers = cases.map(|_| Webhook::start(allow));
    let (network, apiserver) = StandInNetwork::with_apiserver();
    let hooks = servers
        .iter()
        .zip(cases)
        .map(|(server, (name, route, ..))| {
            network.set(format!("wh.default.svc:{}", server.port), route);
            let mut hook = webhook(name, by_service(server.port, "/", &CA.chain));
            hook["timeoutSeconds"] = json!(if name == "mtu" { 15 } else { 4 });
            hook["failurePolicy"] = json!(if name == "hidden" { "Ignore" } else { "Fail" });
            hook
        });
    apiserver.register("validating", "hooks", hooks.collect());

    std::thread::scope(|scope| {
        for (name, _, code, facts) in cases {
            let apiserver = &apiserver;
            scope.spawn(move || {
                let probed = check(apiserver, &format!("{name}.example.com --probe"));
                probed.assert_blames(name, &[code], facts);
                assert!(
                    !probed.text(name).contains("--probe"),
                    "{}",
                    probed.text(name)
                );
                let expected = match name {
                    "cut" => ("", "route handler"),
                    "kubelet" => ("port", ""),
                    _ => ("route", ""),
                };
                assert_eq!(
                    (&*probed.hops("broken"), &*probed.hops("suspect")),
                    expected,
                    "{name}"
                );
            });
        }
    });
}
