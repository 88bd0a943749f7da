//! A webhook that keeps going away fails the same calls with the proxy as without it.

use std::io::ErrorKind;

use super::capped;
use crate::support::http::{Client, post};
use crate::support::pki::{self, CA, SERVING};
use crate::support::proxy::Proxy;
use crate::support::webhook::{Webhook, allow};
use crate::support::{SERVICE, free_ports, sample, wait_until};

const ROUNDS: usize = 40;

/// Keeps its connection as Go does: until it is told to close it, or sees that the other side has.
struct KeepAliveClient {
    port: u16,
    client: Option<Client>,
}

impl KeepAliveClient {
    fn is_connected(&mut self) -> bool {
        self.client.take_if(|client| {
            let socket = &client.0.get_ref().sock;
            socket.set_nonblocking(true).unwrap();
            let is_quiet = socket
                .peek(&mut [0])
                .is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            socket.set_nonblocking(false).unwrap();
            !is_quiet
        });
        self.client.is_some()
    }

    fn succeeds(&mut self) -> bool {
        if !self.is_connected() {
            self.client = Client::open(self.port, SERVICE, pki::client(&CA.chain, None)).ok();
        }
        let Some(mut client) = self.client.take() else {
            return false;
        };
        let request = post("/", "", &sample("configmap-create"));
        let Ok(answer) = client.send(&request).and_then(|()| client.answer()) else {
            return false;
        };
        if answer.header("connection").is_none() {
            self.client = Some(client);
        }
        answer.status() == 200
    }
}

/// For each call in turn, whether it succeeded.
fn play(webhook_port: u16, port: u16) -> Vec<bool> {
    let mut callers: Vec<_> = (0..4)
        .map(|_| KeepAliveClient { port, client: None })
        .collect();
    let mut results = Vec::new();
    for _ in 0..ROUNDS {
        let webhook = Webhook::on(webhook_port, Some(SERVING.server()), allow);
        results.extend(callers.iter_mut().map(KeepAliveClient::succeeds));
        for caller in &mut callers {
            webhook.close_connections();
            results.push(caller.succeeds());
        }
        drop(webhook);
        results.push(callers[0].succeeds());
        wait_until("no caller is tied to the dead webhook", || {
            !callers.iter_mut().any(KeepAliveClient::is_connected)
        });
    }
    results
}

#[test]
fn restarts_and_early_closes_fail_only_the_calls_that_find_nobody_listening() {
    let port = free_ports(1);
    let direct = play(port, port);
    assert_eq!(
        direct.iter().filter(|succeeded| !**succeeded).count(),
        ROUNDS
    );
    let proxy = capped(Proxy::to(&format!("https://127.0.0.1:{port}")));
    assert_eq!(play(port, proxy.port), direct);
}
