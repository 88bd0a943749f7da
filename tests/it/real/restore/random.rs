//! Sessions under random orders of faults. A seed fixes the order and the pauses, though not how
//! far the command has got when each fault comes. `scripts/test-faults` runs many.
//!
//! Meanwhile three apiservers take writes. The sessions see only the first, the second lags, and the
//! third is dead for a while in each round.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use self::Fault::{
    ComeBack, Detach, EditAnotherField, Freeze, GoAway, Hold, Interrupt, KillBoth, KillCommand,
    KillJanitor, Release, ReplaceToken, Revert, Thaw, Throttle,
};
use super::MUTATING;
use super::fixture::{COMMANDS, RelayedWebhook, RunningSession, SessionCommand};
use super::steady_writes::WrittenTo;
use crate::support::apiserver::Apiserver;
use crate::support::http::Message;
use crate::support::process::run;
use crate::support::registered_webhook::CONFIGURATIONS;
use crate::support::relay::{FIRST_TOKEN, HeldRequest, Outage};
use crate::support::webhook::Webhook;
use crate::support::{poll, wait_until};

/// The pause between two writes of one run to one apiserver.
const WRITE_PAUSE: Duration = Duration::from_millis(400);

/// One thing that goes wrong, or comes right again, during a session.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Throttle(usize),
    /// Holds a write, after letting this many pass.
    Hold(usize),
    Release,
    ReplaceToken,
    GoAway(Outage),
    ComeBack,
    KillCommand,
    KillJanitor,
    KillBoth,
    Freeze,
    Thaw,
    Interrupt,
    Detach,
    EditAnotherField,
    Revert,
}

/// The command and the faults that one seed stands for.
#[derive(Debug)]
struct FaultSchedule {
    kind: SessionCommand,
    /// This many faults come before the command starts.
    early: usize,
    waits_until_begun: bool,
    /// Each with the pause after it.
    faults: Vec<(Fault, Duration)>,
}

impl FaultSchedule {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let early = [None, None, Some(Hold(random.usize(..6))), Some(Throttle(3))];
        let early = random
            .choice(early)
            .unwrap()
            .map(|fault| (fault, Duration::ZERO));
        let mut faults = early.into_iter().collect::<Vec<_>>();
        for _ in 0..random.usize(2..7) {
            let kinds = [
                Throttle(random.usize(1..8)),
                Hold(random.usize(..3)),
                Release,
                ReplaceToken,
                GoAway(Outage::Refusing),
                GoAway(Outage::Hanging),
                ComeBack,
                KillCommand,
                KillJanitor,
                KillBoth,
                Freeze,
                Thaw,
                Interrupt,
                Detach,
                EditAnotherField,
                Revert,
            ];
            let longest = random.choice([50, 500, 2000, 9000]).unwrap();
            let pause = Duration::from_millis(random.u64(..longest));
            faults.push((random.choice(kinds).unwrap(), pause));
        }
        let holds_early = matches!(early, Some((Hold(_), _)));
        Self {
            kind: COMMANDS[seed as usize % COMMANDS.len()],
            early: usize::from(early.is_some()),
            waits_until_begun: !holds_early && random.u8(..3) > 0,
            faults,
        }
    }

    fn has(&self, wanted: impl Fn(Fault) -> bool) -> bool {
        self.faults.iter().any(|(fault, _)| wanted(*fault))
    }

    /// Whether the proxy may stop while calls are led to it, so that writes are refused.
    fn may_refuse_writes(&self) -> bool {
        let cannot_restore = self.has(|fault| matches!(fault, Hold(_) | GoAway(_) | Throttle(_)));
        self.kind != SessionCommand::Bypass
            && (self.has(|fault| matches!(fault, KillCommand | KillBoth | Freeze))
                || cannot_restore && self.has(|fault| fault == Interrupt))
    }

    /// Checks that the webhook was asked about each stored object, and once.
    fn check_writes(&self, writes: &[(Value, Message)], webhook: &Webhook) {
        let reviews = webhook.requests();
        let names: Vec<Value> = reviews
            .iter()
            .map(|one| one.json()["request"]["name"].take())
            .collect();
        // A writer that removes only the condition has the copy called too, until that is removed.
        let has_copy = self.kind != SessionCommand::Attach;
        let most_calls = 1 + usize::from(has_copy && self.has(|fault| fault == Revert));
        for (object, answer) in writes {
            let name = &object["metadata"]["name"];
            let calls = names.iter().filter(|seen| *seen == name).count();
            if answer.status() == 201 {
                assert!((1..=most_calls).contains(&calls), "{name}: {calls} calls");
            } else {
                assert!(self.may_refuse_writes(), "{name}: {}", answer.text());
            }
        }
    }

    /// Whether nobody may be left to restore, or a write may land when all have gone.
    fn may_leave_something(&self) -> bool {
        self.has(|fault| matches!(fault, KillBoth | Hold(_)))
            || self.has(|fault| fault == KillJanitor)
                && self.has(|fault| matches!(fault, KillCommand | Interrupt))
    }
}

/// The webhook and the relay while a schedule is played.
struct FaultRun<'a> {
    fixture: RelayedWebhook<'a>,
    held: Vec<HeldRequest>,
    token: String,
}

impl FaultRun<'_> {
    fn cause(&mut self, fault: Fault, session: Option<&mut RunningSession>) {
        let RelayedWebhook {
            relay, registered, ..
        } = &mut self.fixture;
        match (fault, session) {
            (Throttle(times), _) => relay.throttle(times, 1, |_| true),
            (Hold(passing), _) => {
                let writes = AtomicUsize::new(0);
                self.held.push(
                    relay.hold(move |seen| {
                        seen.is_write() && writes.fetch_add(1, SeqCst) >= passing
                    }),
                );
            }
            (Release, _) => self.release(),
            (ReplaceToken, _) => {
                let next = format!("{}-next", self.token);
                relay.accept_token(&next);
                relay.set_user(json!({"token": next}));
                relay.revoke_token(&std::mem::replace(&mut self.token, next));
            }
            (GoAway(outage), _) => relay.go_away(outage),
            (ComeBack, _) => relay.come_back(),
            (Detach, _) => self.fixture.detach(),
            (EditAnotherField, _) => {
                let timeout = registered.original["timeoutSeconds"].as_u64().unwrap() + 1;
                registered.original["timeoutSeconds"] = timeout.into();
                registered.edit(|object| object["webhooks"][0]["timeoutSeconds"] = timeout.into());
            }
            (Revert, _) => {
                registered.edit(|object| object["webhooks"][0] = registered.original.clone())
            }
            (KillCommand, Some(session)) => session.signal(Signal::KILL),
            (KillJanitor, Some(session)) => session.signal_janitor(Signal::KILL),
            (KillBoth, Some(session)) => session.kill_both(),
            (Freeze, Some(session)) => session.signal(Signal::STOP),
            (Thaw, Some(session)) => session.signal(Signal::CONT),
            (Interrupt, Some(session)) => session.signal(Signal::INT),
            (_, None) => panic!("{fault:?} needs a command"),
        }
    }

    fn release(&mut self) {
        for held in self.held.drain(..).filter(HeldRequest::has_arrived) {
            held.release();
        }
    }

    /// A janitor may stay on for half a minute, to look for late writes.
    fn has_settled(&self, session: &mut RunningSession) -> bool {
        !session.process.is_running() && (!session.has_janitor() || self.fixture.is_undone())
    }

    /// Also returns whether something is left, which `status` then shows.
    fn play(&mut self, plan: &FaultSchedule) -> (RunningSession, bool) {
        let (early, later) = plan.faults.split_at(plan.early);
        early.iter().for_each(|(fault, _)| self.cause(*fault, None));
        let mut session = self.fixture.launch(plan.kind);
        assert!(session.wait_for_janitor(), "it did not start");
        if plan.waits_until_begun {
            assert!(session.wait_until_begun(), "it did not begin");
        } else if plan.early > 0 {
            poll(Duration::from_secs(5), || {
                self.held.iter().any(HeldRequest::has_arrived).then_some(())
            });
        }
        for (fault, pause) in later {
            self.cause(*fault, Some(&mut session));
            std::thread::sleep(*pause);
        }

        self.fixture.relay.come_back();
        self.fixture.relay.stop_throttling();
        session.signal(Signal::CONT);
        session.ask_to_end();
        // What is held lands last of all, unless they wait for it.
        poll(Duration::from_secs(6), || {
            self.has_settled(&mut session).then_some(())
        });
        self.release();
        wait_until("nobody has anything left to do", || {
            self.has_settled(&mut session)
        });
        assert!(!session.stderr().contains("panicked"));

        let left = self.fixture.leftovers();
        if !left.is_empty() {
            assert!(plan.may_leave_something(), "left: {left:?}");
            assert!(!self.fixture.states().is_empty(), "status hides {left:?}");
            let claims_restored = session.stderr().contains("restored");
            assert!(
                !(claims_restored && self.fixture.is_changed()),
                "not restored: {left:?}"
            );
        }
        (session, !left.is_empty())
    }
}

/// The paths of all webhook configurations.
fn configurations(apiserver: &Apiserver) -> Vec<String> {
    let mut paths = Vec::new();
    for collection in [CONFIGURATIONS, MUTATING] {
        for object in apiserver.get(collection)["items"].as_array().unwrap() {
            let name = object["metadata"]["name"].as_str().unwrap();
            paths.push(format!("{collection}/{name}"));
        }
    }
    paths
}

/// Plays these seeds at once, and then lets `detach --all` clear up. Returns the failures.
fn play_round(cluster: &WrittenTo, seeds: &[u64]) -> Vec<String> {
    let apiserver: &Apiserver = &cluster.plane.members[0];
    let mut random = fastrand::Rng::with_seed(seeds[0]);
    let [lag, alive_for, dead_for] =
        [3000, 12_000, 4000].map(|most| Duration::from_millis(random.u64(..most)));
    cluster.plane.members[1].set_lag(lag);
    // Every webhook is in force on each apiserver before the third is killed.
    let registered = Barrier::new(seeds.len() + 1);
    let play = |seed| {
        let mut run = FaultRun {
            fixture: RelayedWebhook::new(apiserver, &format!("seed-{seed}")),
            held: Vec::new(),
            token: FIRST_TOKEN.into(),
        };
        let (name, schedule) = (run.fixture.name.clone(), FaultSchedule::new(seed));
        cluster.plane.wait_until_in_force("validating", &name);
        registered.wait();
        let playing = || run.play(&schedule);
        let ((session, needs_detach), writes) =
            cluster.during(&name, WRITE_PAUSE, |_| json!({}), playing);
        schedule.check_writes(&writes, &run.fixture.registered.webhook);
        (run.fixture, session, needs_detach)
    };
    let results: Vec<_> = std::thread::scope(|scope| {
        let start = |&seed: &u64| {
            let thread = std::thread::Builder::new().name(format!("seed {seed}"));
            thread.spawn_scoped(scope, move || play(seed)).unwrap()
        };
        let threads: Vec<_> = seeds.iter().map(start).collect();
        registered.wait();
        std::thread::sleep(alive_for);
        cluster.kill(2);
        std::thread::sleep(dead_for);
        cluster.start_again(2);
        threads.into_iter().map(|thread| thread.join()).collect()
    });
    run(&mut apiserver.webhook_tap("detach --all"));

    let mut failures = Vec::new();
    for (&seed, result) in seeds.iter().zip(&results) {
        let problem = match result {
            Ok((fixture, ..)) if fixture.leftovers().is_empty() => continue,
            Ok((fixture, ..)) => format!("detach --all left {:?}", fixture.leftovers()),
            Err(_) => "see its panic above".into(),
        };
        failures.push(format!(
            "seed {seed}: {problem}\n  {:?}",
            FaultSchedule::new(seed)
        ));
    }
    // Whoever is killed between setting and removing the annotation webhook-tap/fence leaves it.
    let marked = results
        .iter()
        .flatten()
        .filter(|(fixture, ..)| fixture.has_marks())
        .count();
    for path in configurations(apiserver) {
        // A probe that was created late goes with its record, but no garbage collector runs here.
        let owner = apiserver.get(&path)["metadata"]["ownerReferences"][0].clone();
        let is_garbage = owner["name"].as_str().is_some_and(|record| {
            apiserver.get(&format!("{CONFIGURATIONS}/{record}"))["code"] == 404
        });
        if is_garbage {
            println!("left to the garbage collector: {path}");
        } else if path.contains("webhook-tap") {
            failures.push(format!("one of the seeds {seeds:?} left {path}"));
        }
        apiserver.request("DELETE", &path, &Value::Null);
    }
    let detached = results
        .iter()
        .flatten()
        .filter(|(.., needed)| *needed)
        .count();
    let (first, runs, failed) = (seeds[0], seeds.len(), failures.len());
    println!(
        "{runs} runs from seed {first}: {detached} needed detach, {marked} kept a mark, {failed} failures"
    );
    failures
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn every_run_ends_as_it_began_or_with_status_showing_what_is_left() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first: u64 = setting("FAULTS_FIRST_SEED", 0);
    let seeds: Vec<_> = (first..first + setting("FAULTS_RUNS", 9)).collect();
    let cluster = WrittenTo::start();
    let rounds = seeds.chunks(setting("FAULTS_AT_ONCE", 20) as usize);
    let failures: Vec<_> = rounds
        .flat_map(|seeds| play_round(&cluster, seeds))
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
