//! The tests' relay causes the faults that it claims to, as kubectl sees them.

use std::process::Command;

use serde_json::json;

use crate::support::apiserver::{Apiserver, CONFIGMAPS};
use crate::support::process::{Process, run};
use crate::support::relay::{FIRST_TOKEN, Outage, Relay, RelayedRequest};
use crate::support::{assert_contains, wait_until};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_relay_throttles_holds_refuses_and_goes_away() {
    let apiserver = Apiserver::start(&[]);
    let relay = Relay::start(&apiserver);
    let kubectl = |arguments: &str| {
        let mut command = apiserver.kubectl(arguments);
        command.env("KUBECONFIG", relay.kubeconfig());
        command
    };
    let failure =
        |mut command: Command| String::from_utf8(command.output().unwrap().stderr).unwrap();
    let list = format!("get --raw {CONFIGMAPS} --request-timeout 3s");

    relay.throttle(1, 1, |seen| seen.path.starts_with(CONFIGMAPS));
    run(&mut kubectl(&list));
    let statuses: Vec<_> = relay.requests().iter().map(|seen| seen.status).collect();
    assert!(statuses.ends_with(&[Some(429), Some(200)]), "{statuses:?}");

    let watch = Process::start(&mut kubectl(&format!("get --raw {CONFIGMAPS}?watch=1")));
    let held = relay.hold(RelayedRequest::is_write);
    let sender = Process::start(&mut kubectl("create configmap late"));
    held.wait_for_arrival();
    drop(sender);
    assert_eq!(apiserver.get(&format!("{CONFIGMAPS}/late"))["code"], 404);
    assert_eq!(held.release(), 201);
    watch.stdout.wait_for("late");
    assert!(
        relay
            .requests()
            .iter()
            .any(|seen| seen.body.contains("late"))
    );

    relay.revoke_token(FIRST_TOKEN);
    assert_contains(failure(kubectl(&list)), &["Unauthorized"]);
    relay.accept_token("second");
    relay.set_user(json!({"token": "second"}));
    run(&mut kubectl(&list));

    let mut watch = watch;
    for (outage, error) in [
        (Outage::Hanging, "Unable to connect"),
        (Outage::Refusing, "refused"),
    ] {
        relay.go_away(outage);
        assert_contains(failure(kubectl(&list)), &[error]);
        relay.come_back();
        run(&mut relay.webhook_tap("status"));
    }
    wait_until("the watch is cut", || !watch.is_running());
}
