//! Faults between the control plane and a sound webhook. The apiserver's HTTPS_PROXY stands for that
//! way, so our own direct calls go round it.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use serde_json::json;

use crate::real::check::check;
use crate::support::apiserver::{Apiserver, by_service, webhook};
use crate::support::http::Message;
use crate::support::loopback;
use crate::support::pki::{CA, Pair, for_names};
use crate::support::webhook::{Webhook, allow};

#[derive(Clone, Copy)]
enum Way {
    /// With this status line.
    Refuses(&'static str),
    Drops,
    /// Takes the TLS hello, answers with these bytes, and closes.
    Cuts(&'static str),
    /// Takes the TLS hello, and says nothing.
    Stalls,
    LeadsTo(u16),
}

fn serve(mut socket: TcpStream, ways: &HashMap<u16, Way>) -> io::Result<()> {
    let request = Message::read_head(&mut BufReader::new(&socket))?;
    let port = request
        .second_word()
        .rsplit(':')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let way = ways
        .get(&port)
        .copied()
        .unwrap_or(Way::Refuses("503 Service Unavailable"));
    match way {
        Way::Refuses(status) => return write!(socket, "HTTP/1.1 {status}\r\n\r\n"),
        Way::Drops => {}
        _ => socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?,
    }
    match way {
        Way::Cuts(bytes) => socket
            .read(&mut [0; 8192])
            .and_then(|_| socket.write_all(bytes.as_bytes())),
        Way::LeadsTo(port) => {
            let mut other = TcpStream::connect(loopback(port))?;
            let mut back = (other.try_clone()?, socket.try_clone()?);
            std::thread::spawn(move || io::copy(&mut back.0, &mut back.1));
            io::copy(&mut socket, &mut other).map(drop)
        }
        _ => io::copy(&mut socket, &mut io::sink()).map(drop),
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn each_fault_on_the_way_gets_its_own_cause_and_advice() {
    let node = Pair::ca("node", None, |_| {}).leaf(for_names(&["ip-192-0-2-60.example.internal"]));
    let kubelet = Webhook::on(0, Some(node.server()), allow);
    let unreachable = "unreachable_from_apiserver";
    let cases: [(&str, Way, &str, &[&str]); 9] = [
        (
            "firewall",
            Way::Drops,
            unreachable,
            &["answers directly", "firewall"],
        ),
        (
            "hidden",
            Way::Drops,
            unreachable,
            &["failed open", "objects go unchecked"],
        ),
        (
            "overlay",
            Way::Refuses("403 Address is not allowed"),
            unreachable,
            &["overlay", "hostNetwork"],
        ),
        (
            "mtu",
            Way::Stalls,
            "tls_handshake_timeout",
            &["MTU", "not proven"],
        ),
        (
            "tunnel",
            Way::Refuses("503 No agent available"),
            "tunnel_failed",
            &["konnectivity"],
        ),
        (
            "proxy",
            Way::Refuses("504 Gateway Timeout"),
            "apiserver_proxy",
            &["NO_PROXY", ".svc"],
        ),
        (
            "plain",
            Way::Cuts("HTTP/1.1 503 No\r\n\r\n"),
            "http_instead_of_https",
            &["a hop in between"],
        ),
        (
            "kubelet",
            Way::LeadsTo(kubelet.port),
            "wrong_server",
            &["ip-192-0-2-60", "will not help"],
        ),
        (
            "cut",
            Way::Cuts(""),
            "eof_before_response",
            &["on the way or by the webhook"],
        ),
    ];
    let servers = cases.map(|_| Webhook::start(allow));
    let ways = Arc::new(HashMap::from_iter(
        servers
            .iter()
            .zip(cases)
            .map(|(server, case)| (server.port, case.1)),
    ));
    let listener = TcpListener::bind(loopback(0)).unwrap();
    let proxy = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let ways = ways.clone();
            std::thread::spawn(move || serve(socket, &ways));
        }
    });
    let apiserver =
        Apiserver::start_with(&[], &[("HTTPS_PROXY", &proxy), ("NO_PROXY", "10.0.0.0/8")]);
    let hooks = servers.iter().zip(cases).map(|(server, (name, ..))| {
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
