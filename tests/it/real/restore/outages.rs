//! An apiserver that is away for a while, and a kubeconfig that turns to another.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::fixture::{COMMANDS, RelayedWebhook};
use super::for_each;
use crate::support::apiserver::Apiserver;
use crate::support::relay::{CONTEXT, Outage, RelayedRequest};
use crate::support::webhook::refusing_port;
use crate::support::{assert_contains, wait_until};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn an_outage_of_8_s_ends_no_session_and_a_frozen_command_is_still_undone() {
    let apiserver = Apiserver::start(&[]);
    let cases = COMMANDS.map(|kind| [(kind, Outage::Refusing), (kind, Outage::Hanging)]);
    for_each(cases.as_flattened(), |&(kind, outage)| {
        let fixture = RelayedWebhook::new(&apiserver, &format!("{kind:?}-{outage:?}"));
        let mut session = fixture.begin(kind);
        fixture.relay.go_away(outage);
        std::thread::sleep(Duration::from_secs(8));
        let earlier = fixture.relay.requests().len();
        fixture.relay.come_back();

        let is_heartbeat =
            |seen: &RelayedRequest| seen.body.contains("heartbeat") && seen.status == Some(200);
        wait_until("the session has gone on for a while", || {
            assert!(fixture.is_changed(), "{} ended", fixture.name);
            let later = fixture.relay.requests().into_iter().skip(earlier);
            later.filter(is_heartbeat).count() >= 4
        });
        assert_eq!(fixture.states(), ["switched"]);

        session.signal(Signal::STOP);
        fixture.wait_until_undone();
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_command_that_is_killed_during_an_outage_is_undone_after_it() {
    let apiserver = Apiserver::start(&[]);
    for_each(&COMMANDS, |&kind| {
        let fixture = RelayedWebhook::new(&apiserver, &format!("{kind:?}"));
        let mut session = fixture.begin(kind);
        fixture.relay.go_away(Outage::Refusing);
        session.signal(Signal::KILL);
        std::thread::sleep(Duration::from_secs(8));
        assert!(fixture.is_changed());
        fixture.relay.come_back();
        fixture.wait_until_undone();
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_session_and_its_printed_commands_stay_with_the_context_that_it_began_in() {
    let apiserver = Apiserver::start(&[]);
    let (_socket, closed) = refusing_port();
    for_each(&COMMANDS, |&kind| {
        let fixture = RelayedWebhook::new(&apiserver, &format!("{kind:?}"));
        let file = fixture.relay.kubeconfig();
        let mut config: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        let cluster =
            json!({"name": "other", "cluster": {"server": format!("https://127.0.0.1:{closed}")}});
        let context = json!({"name": "other", "context": {"cluster": "other", "user": CONTEXT}});
        config["clusters"].as_array_mut().unwrap().push(cluster);
        config["contexts"].as_array_mut().unwrap().push(context);
        std::fs::write(&file, config.to_string()).unwrap();

        // So the context changes after the command has read it, and before the janitor starts.
        let first_read = fixture
            .relay
            .hold(|seen| seen.path.contains("webhookconfigurations"));
        let mut session = fixture.launch(kind);
        first_read.wait_for_arrival();
        config["current-context"] = "other".into();
        std::fs::write(&file, config.to_string()).unwrap();
        first_read.release();
        assert!(session.wait_until_begun() && fixture.is_changed());

        let said = session.stderr().replace("--context=", "--context ");
        let commands: Vec<_> = said
            .lines()
            .filter(|line| line.starts_with("  kubectl"))
            .collect();
        assert!(commands.len() >= 2);
        for command in commands {
            assert_contains(command, &[&format!("--context {CONTEXT}")]);
        }
        session.signal(Signal::KILL);
        fixture.wait_until_undone();
    });
}
