//! SIGTERM fails no call.

use rustix::process::Signal;

use crate::support::http::{connect, post};
use crate::support::proxy::{Proxy, word};
use crate::support::webhook::{Act, Gate, Webhook, allow};
use crate::support::{sample, wait_until};

#[test]
fn calls_in_flight_finish_and_idle_connections_do_not_hold_up_the_exit() {
    let gate = Gate::default();
    let held = gate.clone();
    let webhook =
        Webhook::start(move |request| [vec![Act::WaitFor(held.clone())], allow(request)].concat());
    let mut proxy = Proxy::to(&webhook.url()).start();
    let (mut busy, mut idle, _silent) =
        (proxy.client(), proxy.client(), connect(proxy.port).unwrap());
    busy.send(&post("/", "", &sample("configmap-create")))
        .unwrap();
    webhook.wait_for_requests(1);

    proxy.process.signal(Signal::TERM);
    wait_until("the port is closed", || connect(proxy.port).is_err());
    assert!(idle.is_closed() && proxy.process.is_running());
    gate.open();
    let answer = busy.answer().unwrap();
    assert_eq!(
        (answer.status(), answer.header("connection")),
        (200, Some("close"))
    );
    assert_eq!(proxy.process.exit_code(), Some(0));
    assert_eq!(
        proxy.records().iter().map(word).collect::<Vec<_>>(),
        ["allowed"]
    );
    assert!(!proxy.process.stderr.text().contains("giving up"));
}

#[test]
fn during_the_shutdown_delay_calls_are_served_and_callers_are_sent_elsewhere() {
    let webhook = Webhook::start(allow);
    let proxy = Proxy::to(&webhook.url())
        .args(&["--shutdown-delay", "10m"])
        .start();
    let mut warm = proxy.client();
    assert_eq!(
        warm.review(&sample("configmap-create"))
            .header("connection"),
        None
    );
    proxy.process.signal(Signal::TERM);
    wait_until("it is no longer ready", || {
        proxy.admin("/readyz").status() == 503
    });
    for mut client in [warm, proxy.client()] {
        let answer = client.review(&sample("configmap-create"));
        assert_eq!(
            (answer.status(), answer.header("connection")),
            (200, Some("close"))
        );
    }
    assert_eq!(proxy.admin("/healthz").status(), 200);
}
