//! Late writes, other sessions, other writers and Ctrl-C.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rustix::process::{Signal, kill_process_group};
use serde_json::Value;

use super::fixture::{CHILD_EXIT_CODE, COMMANDS, RelayedWebhook, SessionCommand};
use super::for_each;
use crate::support::apiserver::Apiserver;
use crate::support::process::{Process, run};
use crate::support::{assert_contains, wait_until};

/// How a session is cut short.
#[derive(Clone, Copy, Debug)]
enum Abort {
    Kill,
    Detach,
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_change_that_lands_after_a_kill_or_a_detach_is_refused() {
    let apiserver = Apiserver::start(&[]);
    let cases = COMMANDS.map(|kind| [(kind, Abort::Kill), (kind, Abort::Detach)]);
    for_each(cases.as_flattened(), |&(kind, stop)| {
        let fixture = RelayedWebhook::new(&apiserver, &format!("{kind:?}-{stop:?}"));
        let is_ours = fixture.configuration();
        let first_change = fixture
            .relay
            .hold(move |seen| seen.is_write() && is_ours(seen));
        let mut session = fixture.launch(kind);
        assert!(session.wait_for_janitor());
        first_change.wait_for_arrival();
        match stop {
            Abort::Kill => session.signal(Signal::KILL),
            Abort::Detach => fixture.detach(),
        }
        fixture.wait_until_undone();
        session.signal_janitor(Signal::KILL);

        let answer = first_change.release();
        assert!(answer >= 400, "{}: {answer}", fixture.name);
        session.end();
        assert_eq!(fixture.leftovers(), [""; 0]);
        assert!(!session.has_begun());
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_separate_copy_that_is_created_after_a_kill_or_a_detach_goes_or_is_listed() {
    let apiserver = Apiserver::start(&[]);
    let kind = SessionCommand::AttachCopy;
    for_each(&[Abort::Kill, Abort::Detach], |&stop| {
        let fixture = RelayedWebhook::new(&apiserver, &format!("{stop:?}"));
        let owned = |object: &mut Value| object["metadata"]["labels"]["istio.io/rev"] = "a".into();
        fixture.registered.edit(owned);
        let copy = format!("\"name\":\"{}--", fixture.name);
        let creation = fixture
            .relay
            .hold(move |seen| seen.is_write() && seen.body.contains(&copy));
        let mut session = fixture.launch(kind);
        assert!(session.wait_for_janitor());
        creation.wait_for_arrival();
        match stop {
            Abort::Kill => session.signal(Signal::KILL),
            Abort::Detach => fixture.detach(),
        }
        fixture.wait_until_undone();
        session.signal_janitor(Signal::KILL);
        creation.release();
        session.end();

        assert!(!fixture.is_changed());
        if !fixture.leftovers().is_empty() {
            assert_ne!(fixture.states().len(), 0, "{:?}", fixture.leftovers());
            fixture.detach();
        }
        assert_eq!(fixture.leftovers(), [""; 0]);
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_detached_command_that_ends_late_leaves_the_next_session_alone() {
    let apiserver = Apiserver::start(&[]);
    for_each(&COMMANDS, |&kind| {
        let fixture = RelayedWebhook::new(&apiserver, &format!("{kind:?}"));
        let mut first = fixture.begin(kind);
        // Frozen, so that it learns of the detach only when the second has begun.
        first.signal(Signal::STOP);
        first.signal_janitor(Signal::STOP);
        fixture.detach();
        let mut second = fixture.begin(kind);
        let (entry, objects) = (fixture.registered.entry(), fixture.leftovers());

        first.signal_janitor(Signal::CONT);
        first.signal(Signal::CONT);
        first.end();
        wait_until("the janitor has gone", || !first.has_janitor());
        assert_eq!(
            (fixture.registered.entry(), fixture.leftovers()),
            (entry, objects)
        );
        assert_eq!(fixture.states(), ["switched"]);

        second.end();
        assert_eq!(fixture.leftovers(), [""; 0]);
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_bypass_that_is_read_and_written_back_still_ends_and_the_users_own_value_stays() {
    let apiserver = Apiserver::start(&[]);
    let verbs = [
        ("applied", "apply --server-side --force-conflicts"),
        ("replaced", "replace"),
        ("recreated", "replace --force"),
    ];
    let cases = verbs.map(|verb| [(verb, "Fail"), (verb, "Ignore")]);
    for_each(cases.as_flattened(), |&((name, verb), policy)| {
        let mut fixture = RelayedWebhook::new(&apiserver, &format!("{name}-{policy}"));
        let script = format!(
            "kubectl get validatingwebhookconfiguration {} -o yaml \
             | sed 's/failurePolicy: Fail/failurePolicy: {policy}/' \
             | kubectl {verb} --validate=false -f -",
            fixture.name
        );
        let arguments = format!("bypass {} -- sh -c", fixture.webhook());
        run(fixture.relay.webhook_tap(&arguments).arg(script));
        fixture.registered.original["failurePolicy"] = policy.into();
        assert_eq!(fixture.leftovers(), [""; 0]);
        fixture.wait_until_undone();
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_writer_that_drops_the_bypass_is_named_while_the_command_runs() {
    let apiserver = Apiserver::start(&[]);
    // The apiserver records no name for a write that only removes, and the creator is not to blame.
    let cases = [
        (9, "the writer \"some-controller\" wrote"),
        (10, "an unrecorded writer"),
    ];
    for_each(&cases, |&(timeout, blame)| {
        let mut fixture = RelayedWebhook::new(&apiserver, &format!("timeout-{timeout}"));
        // Times of writes are in whole seconds.
        std::thread::sleep(Duration::from_secs(1));
        let mut session = fixture.begin(SessionCommand::Bypass);
        fixture.registered.original["timeoutSeconds"] = timeout.into();
        fixture
            .registered
            .edit(|object| object["webhooks"][0] = fixture.registered.original.clone());
        session.process.stderr.wait_for(blame);
        assert_eq!(session.end(), CHILD_EXIT_CODE);
        assert_eq!(fixture.leftovers(), [""; 0]);
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn ctrl_c_restores_a_bypass_and_its_command_gets_one_sigint_and_may_finish() {
    let apiserver = Apiserver::start(&[]);
    for_each(&["group", "alone"], |&whom| {
        let fixture = RelayedWebhook::new(&apiserver, whom);
        let mut session = fixture.begin(SessionCommand::Bypass);
        match whom {
            "group" => kill_process_group(session.process.pid(), Signal::INT).unwrap(),
            _ => session.signal(Signal::INT),
        }
        fixture.wait_until_undone();
        session.process.stdout.wait_for("got SIGINT");
        // A clean stop that takes its time, in which no other signal may come.
        std::thread::sleep(Duration::from_secs(5));
        assert_eq!(session.end(), CHILD_EXIT_CODE, "{whom}");
        assert_eq!(
            session.process.stdout.text(),
            "started\ngot SIGINT\n",
            "{whom}"
        );
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn status_lists_a_session_that_is_cleaning_up() {
    let apiserver = Apiserver::start(&[]);
    for_each(&COMMANDS, |&kind| {
        let fixture = RelayedWebhook::new(&apiserver, &format!("{kind:?}"));
        let mut session = fixture.begin(kind);
        session.signal_janitor(Signal::STOP);
        let last_step = fixture.relay.hold(|seen| {
            seen.method == "DELETE"
                && seen
                    .path
                    .contains("validatingwebhookconfigurations/webhook-tap-")
        });
        session.ask_to_end();
        last_step.wait_for_arrival();
        assert!(!fixture.is_changed());
        assert_eq!(fixture.states(), ["restored"]);
        last_step.release();
        fixture.wait_until_undone();
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn restored_is_said_only_after_the_object_is_read_back() {
    let apiserver = Apiserver::start(&[]);
    let cases = COMMANDS.map(|kind| [(kind, "command"), (kind, "detach")]);
    for_each(cases.as_flattened(), |&(kind, restorer)| {
        let fixture = RelayedWebhook::new(&apiserver, &format!("{kind:?}-{restorer}"));
        let mut session = fixture.begin(kind);
        session.signal_janitor(Signal::STOP);
        let (is_ours, is_written) = (fixture.configuration(), AtomicBool::new(false));
        let read_back = fixture.relay.hold(move |seen| {
            is_ours(seen) && is_written.fetch_or(seen.is_write(), SeqCst) && !seen.is_write()
        });
        let detach = (restorer == "detach").then(|| {
            session.kill_both();
            Process::start(
                &mut fixture
                    .relay
                    .webhook_tap(&format!("detach {}", fixture.webhook())),
            )
        });
        session.ask_to_end();
        let said = &detach.as_ref().unwrap_or(&session.process).stderr;

        read_back.wait_for_arrival();
        assert!(!said.text().contains("restored"), "{}", said.text());
        read_back.release();
        said.wait_for("restored");
        assert!(!fixture.is_changed());
        fixture.wait_until_undone();
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_shells_telemetry_settings_do_not_close_the_way_out() {
    let apiserver = Apiserver::start(&[]);
    let fixture = RelayedWebhook::new(&apiserver, "sampled");
    fixture.begin(SessionCommand::Bypass).kill_both();
    let in_that_shell = |arguments| {
        run(apiserver
            .webhook_tap(arguments)
            .env("OTEL_TRACES_SAMPLER", "xray")
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", "collector:4318"))
    };
    assert_contains(in_that_shell("status"), &[&fixture.webhook()]);
    in_that_shell("detach --all");
    assert_eq!(fixture.leftovers(), [""; 0]);
}
