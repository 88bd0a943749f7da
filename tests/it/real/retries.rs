//! A busy or absent apiserver.

use serde_json::{Value, json};

use crate::support::apiserver::{Apiserver, by_url};
use crate::support::pki::CA;
use crate::support::process::{Process, run};
use crate::support::registered_webhook::{RegisteredWebhook, at_once};
use crate::support::relay::{Outage, Relay, RelayedRequest};
use crate::support::webhook::{Webhook, respond};
use crate::support::{assert_contains, wait_until};

fn lists_webhooks(request: &RelayedRequest) -> bool {
    request.path.contains("validatingwebhookconfigurations")
}

fn is_dry_run(request: &RelayedRequest) -> bool {
    request.path.contains("dryRun")
}

fn count(relay: &Relay, chooses: impl Fn(&RelayedRequest) -> bool) -> usize {
    relay.requests().into_iter().filter(chooses).count()
}

#[track_caller]
fn check(relay: &Relay, arguments: &str, code: i32) -> Value {
    let mut process = Process::start(&mut relay.webhook_tap(&format!("check -o json {arguments}")));
    let exit = process.exit_code();
    let (stdout, stderr) = (process.stdout.text(), process.stderr.text());
    assert_eq!(exit, Some(code), "{stdout}{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn throttling_and_outages_are_waited_out_and_a_lost_read_is_no_pass() {
    let apiserver = Apiserver::start(&[]);
    let denying = Webhook::start(|request| {
        let status =
            json!({"code": 429, "message": "over quota", "details": {"retryAfterSeconds": 1}});
        vec![respond(
            request,
            json!({"allowed": false, "status": status}),
        )]
    });
    // Its configuration also holds a webhook with no Service, so the cluster is broken.
    let _hooked = RegisteredWebhook::with(&apiserver, "quota", denying, |port| {
        by_url(port, "/", &CA.chain)
    });
    let relay = || Relay::start(&apiserver);
    at_once(&[
        &|| {
            let relay = relay();
            relay.throttle(2, 1, lists_webhooks);
            check(&relay, "", 1);
            assert_eq!(count(&relay, |request| request.status == Some(429)), 2);
        },
        &|| {
            for (seconds, sent) in [(0, 11), (3600, 1)] {
                let relay = relay();
                relay.throttle(usize::MAX, seconds, lists_webhooks);
                let report = check(&relay, "", 3);
                assert_eq!(report["not_checked"][0]["what"], "validating webhooks");
                assert_eq!(report["not_checked"][0]["failed"], true);
                assert_eq!(count(&relay, lists_webhooks), sent);
                let mut status = Process::start(&mut relay.webhook_tap("status"));
                assert_eq!(status.exit_code(), Some(2));
            }
        },
        &|| {
            let relay = relay();
            relay.throttle(usize::MAX, 0, |request| {
                request.path.contains("/namespaces?")
            });
            let mut bench = Process::start(
                &mut relay.webhook_tap("bench quota.example.com --yes --through-apiserver"),
            );
            assert_eq!(bench.exit_code(), Some(2));
            assert_contains(bench.stderr.text(), &["cannot list namespaces"]);
        },
        &|| {
            let relay = relay();
            check(&relay, "quota.example.com --probe --count 3", 0);
            assert_eq!(count(&relay, |request| request.status == Some(429)), 3);
            relay.throttle(1, 0, is_dry_run);
            check(&relay, "quota.example.com --probe", 3);
            assert_eq!(count(&relay, is_dry_run), 4);
        },
        &|| {
            let relay = relay();
            let held = relay.hold(lists_webhooks);
            let mut process = Process::start(&mut relay.webhook_tap("check -v"));
            held.wait_for_arrival();
            relay.go_away(Outage::Refusing);
            let is_failure =
                |line: &&str| line.contains("validatingwebhook") && line.contains("failed");
            // Two attempts a second.
            wait_until("it has tried for 10 s", || {
                process.stderr.text().lines().filter(is_failure).count() > 20
            });
            relay.come_back();
            assert_eq!(process.exit_code(), Some(1), "{}", process.stderr.text());
            assert_contains(process.stdout.text(), &["marker-validating-quota"]);
        },
        &|| {
            let relay = relay();
            run(&mut relay.webhook_tap("status"));
            relay.go_away(Outage::Refusing);
            let mut process = Process::start(&mut relay.webhook_tap("check -v"));
            assert_eq!(process.exit_code(), Some(2));
            assert_eq!(process.stderr.text().matches("GET /version").count(), 1);
        },
    ]);
}
