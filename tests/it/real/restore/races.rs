//! Late writes, other sessions, other writers and Ctrl-C.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rustix::process::{Signal, kill_process_group};

use super::fixture::{COMMANDS_EXIT_CODE, Scene, WAYS, Way};
use super::for_each;
use crate::support::apiserver::Apiserver;
use crate::support::process::{Process, run};
use crate::support::{assert_contains, wait_until};

#[derive(Clone, Copy, Debug)]
enum Stop {
    Kill,
    Detach,
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_change_that_lands_after_a_kill_or_a_detach_is_refused() {
    let apiserver = Apiserver::start(&[]);
    let cases = WAYS.map(|way| [(way, Stop::Kill), (way, Stop::Detach)]);
    for_each(cases.as_flattened(), |&(way, stop)| {
        let scene = Scene::new(&apiserver, &format!("{way:?}-{stop:?}"));
        let is_ours = scene.configuration();
        let first_change = scene
            .relay
            .hold(move |seen| seen.is_write() && is_ours(seen));
        let mut session = scene.launch(way);
        assert!(session.wait_for_janitor());
        first_change.wait_for_arrival();
        match stop {
            Stop::Kill => session.signal(Signal::KILL),
            Stop::Detach => scene.detach(),
        }
        scene.wait_until_as_it_began();
        session.signal_janitor(Signal::KILL);

        let answer = first_change.release();
        assert!(answer >= 400, "{}: {answer}", scene.name);
        session.end();
        assert_eq!(scene.leftovers(), [""; 0]);
        assert!(!session.has_begun());
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_copy_that_is_created_after_a_kill_or_a_detach_goes_or_is_listed() {
    let apiserver = Apiserver::start(&[]);
    let cases = [Way::AttachCopy, Way::Bypass].map(|way| [(way, Stop::Kill), (way, Stop::Detach)]);
    for_each(cases.as_flattened(), |&(way, stop)| {
        let scene = Scene::new(&apiserver, &format!("{way:?}-{stop:?}"));
        let copy = format!("\"name\":\"{}--", scene.name);
        let creation = scene
            .relay
            .hold(move |seen| seen.is_write() && seen.body.contains(&copy));
        let mut session = scene.launch(way);
        assert!(session.wait_for_janitor());
        creation.wait_for_arrival();
        match stop {
            Stop::Kill => session.signal(Signal::KILL),
            Stop::Detach => scene.detach(),
        }
        scene.wait_until_as_it_began();
        session.signal_janitor(Signal::KILL);
        creation.release();
        session.end();

        assert!(!scene.is_changed());
        if !scene.leftovers().is_empty() {
            assert_ne!(scene.states().len(), 0, "{:?}", scene.leftovers());
            scene.detach();
        }
        assert_eq!(scene.leftovers(), [""; 0]);
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_detached_command_that_ends_late_leaves_the_next_session_alone() {
    let apiserver = Apiserver::start(&[]);
    for_each(&WAYS, |&way| {
        let scene = Scene::new(&apiserver, &format!("{way:?}"));
        let mut first = scene.begin(way);
        // Frozen, so that it learns of the detach only when the second has begun.
        first.signal(Signal::STOP);
        first.signal_janitor(Signal::STOP);
        scene.detach();
        let mut second = scene.begin(way);
        let (entry, objects) = (scene.hooked.entry(), scene.leftovers());

        first.signal_janitor(Signal::CONT);
        first.signal(Signal::CONT);
        first.end();
        wait_until("the janitor has gone", || !first.has_janitor());
        assert_eq!((scene.hooked.entry(), scene.leftovers()), (entry, objects));
        assert_eq!(scene.states(), ["switched"]);

        second.end();
        assert_eq!(scene.leftovers(), [""; 0]);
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
        let mut scene = Scene::new(&apiserver, &format!("{name}-{policy}"));
        let script = format!(
            "kubectl get validatingwebhookconfiguration {} -o yaml | sed 's/failurePolicy: Fail/failurePolicy: {policy}/' | kubectl {verb} --validate=false -f -",
            scene.name
        );
        let arguments = format!("bypass {} -- sh -c", scene.webhook());
        run(scene.relay.webhook_tap(&arguments).arg(script));
        scene.hooked.original["failurePolicy"] = policy.into();
        assert_eq!(scene.leftovers(), [""; 0]);
        scene.wait_until_as_it_began();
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
        let mut scene = Scene::new(&apiserver, &format!("timeout-{timeout}"));
        // Times of writes are in whole seconds.
        std::thread::sleep(Duration::from_secs(1));
        let mut session = scene.begin(Way::Bypass);
        scene.hooked.original["timeoutSeconds"] = timeout.into();
        scene
            .hooked
            .edit(|object| object["webhooks"][0] = scene.hooked.original.clone());
        session.process.stderr.wait_for(blame);
        assert_eq!(session.end(), COMMANDS_EXIT_CODE);
        assert_eq!(scene.leftovers(), [""; 0]);
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn ctrl_c_restores_a_bypass_and_its_command_gets_one_sigint_and_may_finish() {
    let apiserver = Apiserver::start(&[]);
    for_each(&["group", "alone"], |&whom| {
        let scene = Scene::new(&apiserver, whom);
        let mut session = scene.begin(Way::Bypass);
        match whom {
            "group" => kill_process_group(session.process.pid(), Signal::INT).unwrap(),
            _ => session.signal(Signal::INT),
        }
        scene.wait_until_as_it_began();
        session.process.stdout.wait_for("got SIGINT");
        // A clean stop that takes its time, in which no other signal may come.
        std::thread::sleep(Duration::from_secs(5));
        assert_eq!(session.end(), COMMANDS_EXIT_CODE, "{whom}");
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
    for_each(&WAYS, |&way| {
        let scene = Scene::new(&apiserver, &format!("{way:?}"));
        let mut session = scene.begin(way);
        session.signal_janitor(Signal::STOP);
        let last_step = scene.relay.hold(|seen| {
            seen.method == "DELETE"
                && seen
                    .path
                    .contains("validatingwebhookconfigurations/webhook-tap-")
        });
        session.ask_to_end();
        last_step.wait_for_arrival();
        assert!(!scene.is_changed());
        assert_eq!(scene.states(), ["restored"]);
        last_step.release();
        scene.wait_until_as_it_began();
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn restored_is_said_only_after_the_object_is_read_back() {
    let apiserver = Apiserver::start(&[]);
    let cases = WAYS.map(|way| [(way, "command"), (way, "detach")]);
    for_each(cases.as_flattened(), |&(way, restorer)| {
        let scene = Scene::new(&apiserver, &format!("{way:?}-{restorer}"));
        let mut session = scene.begin(way);
        session.signal_janitor(Signal::STOP);
        let (is_ours, is_written) = (scene.configuration(), AtomicBool::new(false));
        let read_back = scene.relay.hold(move |seen| {
            is_ours(seen) && is_written.fetch_or(seen.is_write(), SeqCst) && !seen.is_write()
        });
        let detach = (restorer == "detach").then(|| {
            session.kill_both();
            Process::start(
                &mut scene
                    .relay
                    .webhook_tap(&format!("detach {}", scene.webhook())),
            )
        });
        session.ask_to_end();
        let said = &detach.as_ref().unwrap_or(&session.process).stderr;

        read_back.wait_for_arrival();
        assert!(!said.text().contains("restored"), "{}", said.text());
        read_back.release();
        said.wait_for("restored");
        assert!(!scene.is_changed());
        scene.wait_until_as_it_began();
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_shells_telemetry_settings_do_not_close_the_way_out() {
    let apiserver = Apiserver::start(&[]);
    let scene = Scene::new(&apiserver, "sampled");
    scene.begin(Way::Bypass).kill_both();
    let in_that_shell = |arguments| {
        run(apiserver
            .webhook_tap(arguments)
            .env("OTEL_TRACES_SAMPLER", "xray")
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", "collector:4318"))
    };
    assert_contains(in_that_shell("status"), &[&scene.webhook()]);
    in_that_shell("detach --all");
    assert_eq!(scene.leftovers(), [""; 0]);
}
