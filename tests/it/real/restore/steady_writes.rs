//! Sessions on three apiservers, judged by the real writes that are sent to each meanwhile.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, RwLock};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::for_each;
use crate::support::apiserver::{CONFIGMAPS, by_service, by_url, webhook};
use crate::support::assert_contains;
use crate::support::control_plane::ControlPlane;
use crate::support::http::Message;
use crate::support::pki::CA;
use crate::support::process::Process;
use crate::support::registered_webhook::RegisteredWebhook;
use crate::support::webhook::{Webhook, allow, refusing_port, respond};

/// How late the lagging apiserver learns of changes.
const LAG: Duration = Duration::from_secs(3);
/// The mutators in their order. Each of the middle three gets one kind of session, as does the
/// validator of its name.
const MUTATORS: [&str; 5] = ["first", "bypass", "attach", "copy", "last"];

/// A control plane that takes a stream of writes on each apiserver that is up.
pub struct WrittenTo {
    pub plane: ControlPlane,
    /// Whether each is up. Held during a write, so that none is cut off by a kill.
    is_up: Vec<RwLock<bool>>,
}

impl WrittenTo {
    pub fn start() -> Self {
        let plane = ControlPlane::start(3, &[]);
        let is_up = plane.members.iter().map(|_| RwLock::new(true)).collect();
        Self { plane, is_up }
    }

    pub fn kill(&self, member: usize) {
        *self.is_up[member].write().unwrap() = false;
        self.plane.members[member].kill();
    }

    pub fn start_again(&self, member: usize) {
        self.plane.members[member].start_again();
        *self.is_up[member].write().unwrap() = true;
    }

    /// Runs `work` while ConfigMaps with this `webhook` label are created on each apiserver, with
    /// `pause` between two. Returns what `work` does, and each object with its answer.
    pub fn during<T>(
        &self,
        label: &str,
        pause: Duration,
        data: impl Fn(usize) -> Value + Sync,
        work: impl FnOnce() -> T,
    ) -> (T, Vec<(Value, Message)>) {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        let (is_done, count) = (AtomicBool::new(false), AtomicUsize::new(0));
        let writes = Mutex::new(Vec::new());
        let write_to = |member: usize| {
            while !is_done.load(SeqCst) {
                std::thread::sleep(pause);
                let is_up = self.is_up[member].read().unwrap();
                if *is_up {
                    let number = count.fetch_add(1, SeqCst);
                    let name = format!("{label}-{number}-on-{member}");
                    let metadata = json!({"name": name, "labels": {"webhook": label}});
                    let object = json!({"metadata": metadata, "data": data(number)});
                    let answer = self.plane.members[member].request("POST", CONFIGMAPS, &object);
                    writes.lock().unwrap().push((object, answer));
                }
            }
        };
        let result = std::thread::scope(|scope| {
            let _stop = Stop(&is_done);
            for member in 0..self.is_up.len() {
                scope.spawn(move || write_to(member));
            }
            work()
        });
        (result, writes.into_inner().unwrap())
    }
}

/// At `/mutate/NAME` it appends NAME to a trail, and at `/validate/NAME` it denies what NAME forbids.
fn mutators_and_validators() -> Webhook {
    let script = |request: &Message| {
        let path = request.second_word().split('?').next().unwrap();
        let (verb, name) = path[1..].split_once('/').unwrap();
        let data = request.json()["request"]["object"]["data"].take();
        let response = match data["trail"].as_str() {
            Some(trail) if verb == "mutate" => {
                let value = format!("{trail} {name}");
                let patch = json!([{"op": "replace", "path": "/data/trail", "value": value}]);
                let patch = BASE64_STANDARD.encode(patch.to_string());
                json!({"allowed": true, "patchType": "JSONPatch", "patch": patch})
            }
            _ => json!({"allowed": data["forbidden-by"] != name}),
        };
        vec![respond(request, response)]
    };
    Webhook::start(script).forgetful()
}

fn attach(plane: &ControlPlane, arguments: &str) -> Process {
    Process::start(&mut plane.webhook_tap(&format!("attach {arguments} --local 127.0.0.1:0")))
}

/// Runs one session of this kind to its ordinary end. `meanwhile` runs once it is in force.
fn run_session(plane: &ControlPlane, kind: &str, webhook_type: &str, meanwhile: impl FnOnce()) {
    let webhook = format!("{webhook_type}/steady/{kind}.example.com");
    let mut process = match kind {
        "bypass" => Process::start(&mut plane.webhook_tap(&format!("bypass {webhook} -- sleep 1"))),
        "copy" => attach(plane, &format!("{webhook} --via copy")),
        _ => attach(plane, &webhook),
    };
    if kind == "bypass" {
        process.stderr.wait_for("UNCHECKED");
        meanwhile();
    } else {
        process.stderr.wait_for("attached until");
        process.stdout.wait_for("\"outcome\"");
        meanwhile();
        process.signal(Signal::INT);
    }
    assert_eq!(process.exit_code(), Some(0), "{}", process.stderr.text());
}

/// What is wrong with the answer to a write, if anything.
fn fault_in(object: &Value, answer: &Message) -> Option<String> {
    let is_right = if object["data"]["forbidden-by"] == "nobody" {
        let trail = format!("start {}", MUTATORS.join(" "));
        answer.status() == 201 && answer.json()["data"]["trail"] == trail
    } else {
        answer.text().contains("denied the request")
    };
    (!is_right).then(|| format!("{}: {}", object["metadata"]["name"], answer.text()))
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn no_write_is_refused_unchecked_or_mutated_other_than_once() {
    let sessions = std::env::var("STEADY_SESSIONS").map_or(3, |count| count.parse().unwrap());
    let (cluster, server) = (WrittenTo::start(), mutators_and_validators());
    let plane = &cluster.plane;
    let kinds = &MUTATORS[1..4];
    for (webhook_type, verb, names) in [
        ("mutating", "mutate", &MUTATORS[..]),
        ("validating", "validate", kinds),
    ] {
        let entry = |name: &&str| {
            let path = format!("/{verb}/{name}");
            let mut entry = webhook(name, by_url(server.port, &path, &CA.chain));
            entry["objectSelector"]["matchLabels"]["webhook"] = "steady".into();
            entry
        };
        plane.register(webhook_type, "steady", names.iter().map(entry).collect());
    }
    plane.members[1].set_lag(LAG);

    let data = |number: usize| {
        let forbidden_by = if number.is_multiple_of(2) {
            "nobody"
        } else {
            kinds[number / 2 % kinds.len()]
        };
        json!({"trail": "start", "forbidden-by": forbidden_by})
    };
    // The third apiserver is up, then dies during a session, and then comes back during the next.
    let rounds = || {
        for round in 0..sessions {
            let webhook_type = ["mutating", "validating"][round % 2];
            for_each(kinds, |&kind| {
                run_session(plane, kind, webhook_type, || match (kind, round % 3) {
                    ("attach", 1) => cluster.kill(2),
                    ("attach", 2) => cluster.start_again(2),
                    _ => {}
                });
            });
        }
        // Whatever the lagging one would still get wrong, it gets wrong in this time.
        std::thread::sleep(LAG);
    };
    let ((), writes) = cluster.during("steady", Duration::from_millis(30), data, rounds);
    let faults = writes
        .iter()
        .filter_map(|(one, answer)| fault_in(one, answer));
    let faults: Vec<String> = faults.collect();
    println!("{sessions} sessions of each kind, {} writes", writes.len());
    assert!(writes.len() > 30 * sessions);
    let some = &faults[..faults.len().min(10)];
    assert!(faults.is_empty(), "{} faults: {some:#?}", faults.len());
}

/// Each apiserver lets the command's request past, and none does once the bypass is called over.
fn a_bypass_begins_and_ends_with_the_last_apiserver(plane: &ControlPlane) {
    let (_socket, dead) = refusing_port();
    let entry = webhook("dead", by_url(dead, "/", &CA.chain));
    plane.register("mutating", "dead", vec![entry]);
    let statuses = || {
        let members = plane.members.iter();
        let statuses = members.map(|member| member.dry_run("dead", json!({})).status());
        statuses.collect::<Vec<_>>()
    };
    plane.members[1].set_lag(LAG);
    let mut bypass = plane.webhook_tap("bypass dead.example.com -- sh -c");
    let mut bypass = Process::start(bypass.arg("echo started; exec sleep 50"));
    bypass.stdout.wait_for("started");
    assert_eq!(statuses(), [201; 3]);
    bypass.signal(Signal::TERM);
    bypass.stderr.wait_for("the bypass is over on all 3");
    assert_eq!(statuses(), [500; 3]);
    assert_eq!(bypass.exit_code(), Some(143));
    plane.members[1].set_lag(Duration::ZERO);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn each_apiserver_is_asked_and_one_that_cannot_reach_the_proxy_stops_an_attach() {
    let plane = ControlPlane::start(3, &[]);
    a_bypass_begins_and_ends_with_the_last_apiserver(&plane);

    // One that is cut off still reaches this webhook, at its Service, but not the proxy's URL.
    let config = |port| by_service(port, "/", &CA.chain);
    let registered = RegisteredWebhook::with(&plane.members[0], "a", Webhook::start(allow), config);
    plane.wait_until_in_force("validating", "a");
    let cut_off = &plane.members[2];
    cut_off.cut_off(true);
    let mut refused = attach(&plane, "a.example.com");
    assert_eq!(refused.exit_code(), Some(2));
    assert_contains(
        refused.stderr.text(),
        &["fails on others", "no traffic was moved"],
    );
    registered.wait_until_restored();

    let ports: Vec<u16> = plane.members.iter().map(|member| member.port).collect();
    plane.balancer.offer(&ports[..2]);
    let mut hidden = attach(&plane, "a.example.com");
    hidden.stderr.wait_for("attached until");
    assert_contains(hidden.stderr.text(), &["proven from 2 of 3 apiservers"]);
    plane.balancer.offer(&ports);
    hidden.stderr.wait_for("restored the webhook");
    assert_eq!(hidden.exit_code(), Some(1));
    assert_contains(
        hidden.stderr.text(),
        &["an apiserver cannot reach the proxy"],
    );

    cut_off.cut_off(false);
    let mut later = attach(&plane, "a.example.com");
    later.stderr.wait_for("attached until");
    assert_contains(later.stderr.text(), &["all 3 apiservers reach and trust"]);
    cut_off.cut_off(true);
    assert_eq!(cut_off.dry_run("a", json!({})).status(), 500);
    assert_eq!(later.exit_code(), Some(1));
    assert_eq!(cut_off.dry_run("a", json!({})).status(), 201);
    registered.wait_until_restored();
}
