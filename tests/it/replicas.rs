//! Callers' connections must not pin the apiserver to a replica whose webhook is gone.

use crate::support::http::{post, with_length};
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, OK_JSON, Webhook, allow, refusing_port, review_with};
use crate::support::{problems_in, sample};

#[test]
fn when_the_webhook_dies_idle_callers_are_closed_without_a_failed_call() {
    let webhook = Webhook::start(allow);
    let mut proxy = Proxy::to(&webhook.url()).start();
    let mut clients = [proxy.client(), proxy.client(), proxy.client()];
    assert!(
        clients
            .iter_mut()
            .all(|client| client.review(&sample("configmap-create")).status() == 200)
    );
    let mut never_used = proxy.client();
    // A call on another connection, so that the proxy has finished that handshake.
    assert_eq!(
        proxy.client().review(&sample("configmap-create")).status(),
        200
    );
    drop(webhook);
    assert!(clients.iter_mut().all(|client| client.is_closed()) && never_used.is_closed());
    assert_eq!(proxy.admin("/readyz").status(), 200);
    assert_eq!(proxy.finish().len(), 4);
}

#[test]
fn one_dropped_call_retires_the_other_connections_but_fails_none_of_their_calls() {
    let webhook = Webhook::start(|request| {
        if request.second_word() == "/panic" {
            vec![Act::Close]
        } else {
            allow(request)
        }
    });
    let proxy = Proxy::to(&webhook.url()).start();
    let mut bystander = proxy.client();
    bystander.review(&sample("configmap-create"));
    let failed = proxy
        .client()
        .exchange(&post("/panic", "", &sample("configmap-create")));
    assert_eq!(
        (failed.status(), failed.header("connection")),
        (502, Some("close"))
    );
    let answer = bystander.review(&sample("configmap-create"));
    assert_eq!(
        (answer.status(), answer.header("connection")),
        (200, Some("close"))
    );
}

#[test]
fn while_the_webhook_is_down_every_new_connection_still_gets_its_answer_and_record() {
    let (_socket, port) = refusing_port();
    let mut proxy = Proxy::to(&format!("https://127.0.0.1:{port}")).start();
    let port = proxy.port;
    let call = |_: &()| {
        let mut client = crate::support::http::Client::to(port);
        client
            .send(&post("/", "", &sample("configmap-create")))
            .and_then(|()| client.answer())
            .map(drop)
            .map_err(|error| error.to_string())
    };
    assert_eq!(problems_in(&[(); 300], call), "");
    assert_eq!(proxy.finish().len(), 300);
}

#[test]
fn a_webhook_that_drains_and_the_pre_stop_hook_both_send_callers_elsewhere() {
    let webhook = Webhook::start(|request| match request.second_word() {
        "/last" => vec![Act::Send(with_length(
            &format!("{OK_JSON}\r\nConnection: close"),
            &review_with(request, serde_json::json!({})),
        ))],
        _ => allow(request),
    });
    let proxy = Proxy::to(&webhook.url()).start();
    let closes = |path| {
        proxy
            .client()
            .exchange(&post(path, "", &sample("configmap-create")))
            .header("connection")
            .is_some()
    };
    assert_eq!(["/", "/last", "/"].map(closes), [false, true, false]);
    assert_eq!(proxy.admin("/drain").status(), 200);
    assert!(closes("/"));
}
