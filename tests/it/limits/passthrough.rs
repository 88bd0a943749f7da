//! A Service's other ports, which `attach` has the proxy pass through.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use super::capped;
use crate::support::http::connect;
use crate::support::proxy::Proxy;
use crate::support::webhook::{Webhook, allow};
use crate::support::{free_ports, loopback, sample};

/// How many connections a proxy with 32 MiB passes through.
const LIMIT: usize = 128;

/// A proxy, and the port that it passes through to a server that echoes.
fn proxy_with_echo_port(webhook: &Webhook) -> (Proxy, u16) {
    super::raise_open_file_limit();
    let (echo, port) = (TcpListener::bind(loopback(0)).unwrap(), free_ports(1));
    let flag = format!("--pass-through={port}={}", echo.local_addr().unwrap());
    std::thread::spawn(move || {
        for socket in echo.incoming().flatten() {
            std::thread::spawn(move || std::io::copy(&mut &socket, &mut &socket));
        }
    });
    (
        capped(Proxy::to(&webhook.url()).args(&[&flag, "--max-memory=32MiB"])),
        port,
    )
}

fn echoes(mut socket: &TcpStream) -> bool {
    socket.write_all(b"a").is_ok() && socket.read(&mut [0]).is_ok_and(|count| count == 1)
}

fn is_closed(mut socket: &TcpStream) -> bool {
    socket.read(&mut [0]).is_ok_and(|count| count == 0)
}

#[test]
fn silent_connections_give_way_and_a_quiet_stream_stays() {
    let webhook = Webhook::start(allow);
    let (proxy, port) = proxy_with_echo_port(&webhook);
    let stream = connect(port).unwrap();
    assert!(echoes(&stream));
    let silent = [(); 2 * LIMIT].map(|()| connect(port).unwrap());
    assert!(echoes(&connect(port).unwrap()));
    proxy
        .process
        .stderr
        .wait_for("128 connections are passed through");
    assert!(silent[..LIMIT].iter().all(is_closed));
    assert!(echoes(&stream));
}

#[test]
fn past_the_limit_a_newcomer_waits_and_calls_and_streams_go_on() {
    let webhook = Webhook::start(allow);
    let (proxy, port) = proxy_with_echo_port(&webhook);
    let streams = [(); LIMIT].map(|()| connect(port).unwrap());
    assert!(streams.iter().all(echoes));
    let newcomer = connect(port).unwrap();
    newcomer
        .set_read_timeout(Some(Duration::from_secs(2)))
        .unwrap();
    assert!(!echoes(&newcomer));
    assert_eq!(
        proxy.client().review(&sample("configmap-create")).status(),
        200
    );
    assert!(streams.iter().all(echoes));

    streams[0].shutdown(Shutdown::Write).unwrap();
    assert!(is_closed(&streams[0]));
    newcomer
        .set_read_timeout(streams[0].read_timeout().unwrap())
        .unwrap();
    assert!(echoes(&newcomer));
}

#[test]
#[ignore = "waits for the proxy's own timeout, which takes 30 s"]
fn a_connection_that_never_carries_a_byte_is_closed_and_a_quiet_stream_is_not() {
    let webhook = Webhook::start(allow);
    let (_proxy, port) = proxy_with_echo_port(&webhook);
    let stream = connect(port).unwrap();
    assert!(echoes(&stream));
    let silent = connect(port).unwrap();
    silent
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    assert!(is_closed(&silent));
    assert!(echoes(&stream));
}
