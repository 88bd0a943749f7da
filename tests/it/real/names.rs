//! Naming a webhook by its Service, or by a part of its name.

use crate::support::apiserver::Apiserver;
use crate::support::assert_contains;
use crate::support::process::{Process, run};
use crate::support::registered_webhook::{RegisteredWebhook, by_own_url, status};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_service_or_a_part_of_a_name_does_for_a_name_and_an_exact_name_wins() {
    let apiserver = Apiserver::start(&[]);
    let served = RegisteredWebhook::new(&apiserver, "pod-policy");
    // The marker's name holds the webhook's.
    served.edit(|configuration| {
        configuration["webhooks"]
            .as_array_mut()
            .unwrap()
            .truncate(1)
    });
    let _other = by_own_url(&apiserver, "policy");

    for name in ["default/wh", "pod-policy.ex"] {
        let top = run(&mut apiserver.webhook_tap(&format!("top {name} --once --interval 100ms")));
        assert_eq!(top.matches("policy.example.com").count(), 1, "{top}");
        assert_contains(top, &["pod-policy.example.com"]);
    }
    let inject = "inject --image localhost/a:1";
    for command in ["check", "top", "tail", "attach", inject, "bench --yes"] {
        let mut refused = Process::start(&mut apiserver.webhook_tap(&format!("{command} licy.ex")));
        assert_eq!(refused.exit_code(), Some(2), "{command}");
        let candidates = [
            "/pod-policy/pod-policy.example.com",
            "/policy/policy.example.com",
        ];
        assert_contains(refused.stderr.text(), &candidates);
    }

    let mut bypass = apiserver.webhook_tap("bypass wh.default.svc -- sh -c");
    let bypass = Process::start(bypass.arg("echo started; exec sleep 40 >/dev/null 2>&1"));
    bypass.stdout.wait_for("started");
    assert_ne!(served.entry(), served.original);
    run(&mut apiserver.webhook_tap("detach policy.example.com"));
    assert_eq!(status(&apiserver).len(), 1);
    run(&mut apiserver.webhook_tap("detach service/wh"));
    served.wait_until_restored();
}
