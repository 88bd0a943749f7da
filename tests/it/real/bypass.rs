//! `bypass` on a real apiserver.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::apiserver::{Apiserver, by_url, config_map, webhook};
use crate::support::pki::CA;
use crate::support::process::{Process, run};
use crate::support::registered_webhook::{CONFIGURATIONS, RegisteredWebhook, at_once};
use crate::support::webhook::{Act, Webhook, refusing_port, respond};
use crate::support::{assert_contains, wait_until};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn only_the_named_webhook_is_bypassed_and_only_while_the_command_runs() {
    let apiserver = Apiserver::start(&[]);
    let broken = |name| {
        RegisteredWebhook::with(&apiserver, name, Webhook::raw(vec![Act::Close]), |port| {
            by_url(port, "/", "")
        })
    };
    let bypass = |arguments: &str, script: &str| {
        let mut command = apiserver.webhook_tap(&format!("bypass {arguments} -- sh -c"));
        Process::start(
            command
                .arg(script)
                .env("HOME", apiserver.kubeconfig().with_file_name("")),
        )
    };
    let create = |name| {
        format!(
            r#"echo '{}' | kubectl create --dry-run=server -f -"#,
            json!({
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": "x", "labels": {"webhook": name}},
            })
        )
    };
    // Ends by itself, should it be orphaned.
    let waiting = "echo started; exec sleep 40 >/dev/null 2>&1";
    at_once(&[
        &|| {
            let (named, other) = (broken("named"), broken("other"));
            let mut process = bypass(
                "named.example.com",
                &format!("{} && ! {} && exit 7", create("named"), create("other")),
            );
            assert_eq!(process.exit_code(), Some(7), "{}", process.stderr.text());
            assert_contains(
                process.stderr.text(),
                &["UNCHECKED", "machine vanishes", "kubectl patch"],
            );
            [named, other]
                .iter()
                .for_each(RegisteredWebhook::wait_until_restored);
        },
        &|| {
            let registered = broken("killed");
            let process = bypass(
                "killed.example.com",
                "echo started; while kill -0 $PPID; do sleep 0.1; done",
            );
            process.stdout.wait_for("started");
            assert_contains(
                run(&mut apiserver.webhook_tap("status")),
                &["killed.example.com", "bypass"],
            );
            let mut second = bypass("killed", "true");
            assert_eq!(second.exit_code(), Some(2));
            assert_contains(second.stderr.text(), &["already has"]);
            drop(process);
            registered.wait_until_restored();
        },
        &|| {
            let registered = broken("slow");
            let mut process = bypass("slow.example.com --ttl 1s", waiting);
            process.stdout.wait_for("started");
            registered.wait_until_restored();
            assert!(process.is_running());
            process.signal(Signal::TERM);
            assert_eq!(process.exit_code(), Some(143));
        },
        &|| {
            let registered = broken("rewritten");
            let applied = json!({
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": "ValidatingWebhookConfiguration",
                "metadata": {"name": "rewritten"},
                "webhooks": [{"name": "rewritten.example.com", "failurePolicy": "Ignore"}],
            });
            let mut process = bypass(
                "rewritten.example.com",
                &format!(
                    "echo '{applied}' | kubectl apply --server-side --force-conflicts --field-manager helm -f -"
                ),
            );
            assert_eq!(process.exit_code(), Some(0));

            assert_eq!(registered.entry()["failurePolicy"], "Ignore");
        },
        &|| {
            let registered = broken("by-hand");
            let mut process = bypass("by-hand.example.com", waiting);
            process.stdout.wait_for("started");
            let patch = format!(
                "kubectl patch{}",
                process.stderr.wait_for("  kubectl patch")
            );
            run(Command::new("sh")
                .args(["-c", &patch])
                .env("KUBECONFIG", apiserver.kubeconfig())
                .env("HOME", apiserver.kubeconfig().with_file_name("")));
            let webhooks = apiserver.get(&format!("{CONFIGURATIONS}/by-hand"))["webhooks"].take();
            assert!(!webhooks.to_string().contains("webhook-tap"), "{webhooks}");
            process.signal(Signal::TERM);
            assert_eq!(process.exit_code(), Some(143));
            registered.wait_until_restored();
        },
        &|| {
            let registered = broken("absent");
            let output = apiserver
                .webhook_tap("bypass absent.example.com -- no-such-program")
                .output()
                .unwrap();
            assert_eq!(output.status.code(), Some(2));
            let said = String::from_utf8_lossy(&output.stderr);
            assert_contains(said, &["cannot run \"no-such-program\""]);
            registered.wait_until_restored();
        },
    ]);
    wait_until("nothing is listed", || {
        run(&mut apiserver.webhook_tap("status")).starts_with("Nothing")
    });
}

fn deny_forbidden() -> Webhook {
    Webhook::start(|request| {
        let allowed = request.json()["request"]["object"]["data"]["forbidden"].is_null();
        vec![respond(request, json!({"allowed": allowed}))]
    })
}

#[test]
#[ignore = "needs kube-apiserver and Helm: run scripts/test"]
fn helm_upgrades_and_rolls_back_past_the_charts_own_dead_webhook() {
    let apiserver = Apiserver::start(&[]);
    let (server, (_socket, dead)) = (deny_forbidden(), refusing_port());
    let mode = |kind: &str, server_side: bool| {
        let name = &format!("{}-{server_side}", kind.to_lowercase());
        let collection = CONFIGURATIONS.replace("validating", &kind.to_lowercase());
        let chart = tempfile::TempDir::new().unwrap();
        let write_chart = |port: u16, timeout: u8| {
            let mut entry = webhook(name, by_url(port, "/", &CA.chain));
            entry["timeoutSeconds"] = timeout.into();
            let configuration = json!({
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": format!("{kind}WebhookConfiguration"),
                "metadata": {"name": name},
                "webhooks": [entry],
            });
            let gated = json!({
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": name, "labels": {"webhook": name}},
                "data": {"version": format!("{port}-{timeout}")},
            });
            std::fs::create_dir_all(chart.path().join("templates")).unwrap();
            let about = json!({"apiVersion": "v2", "name": name, "version": "1.0.0"});
            for (file, content) in [
                ("Chart.yaml", about),
                ("templates/a.yaml", configuration),
                ("templates/b.yaml", gated),
            ] {
                std::fs::write(chart.path().join(file), format!("---\n{content:#}")).unwrap();
            }
        };
        let helm = |verb: &str, bypassed: bool| {
            let mut command = if bypassed {
                apiserver.webhook_tap(&format!("bypass {name} -- helm"))
            } else {
                Command::new("helm")
            };
            command
                .args(verb.split(' '))
                .arg(format!("--server-side={server_side}"));
            run(command
                .env("KUBECONFIG", apiserver.kubeconfig())
                .env("HOME", chart.path())
                .current_dir(chart.path()));
        };
        let configuration = || apiserver.get(&format!("{collection}/{name}"));
        let upgrade = format!("upgrade {name} .");
        write_chart(server.port, 5);
        helm(&format!("install {name} ."), false);
        let as_in_chart = configuration()["webhooks"].take();
        for repair in [&format!("rollback {name} 1"), &upgrade] {
            write_chart(dead, 5);
            helm(&upgrade, false);
            wait_until("writes are blocked", || {
                apiserver.dry_run(name, json!({})).status() == 500
            });
            write_chart(server.port, 5);
            helm(repair, true);
            assert_eq!(configuration()["webhooks"], as_in_chart);
            assert!(!configuration().to_string().contains("webhook-tap"));
            wait_until("writes pass", || {
                apiserver.dry_run(name, json!({})).status() == 201
            });
        }
        write_chart(server.port, 7);
        helm(&upgrade, false);
        assert_eq!(configuration()["webhooks"][0]["timeoutSeconds"], 7);
    };
    at_once(&[
        &|| mode("Validating", true),
        &|| mode("Validating", false),
        &|| mode("Mutating", true),
        &|| mode("Mutating", false),
    ]);
    assert_eq!(
        apiserver.get(CONFIGURATIONS)["items"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_denial_holds_a_repair_takes_effect_and_other_users_can_stay_blocked() {
    let apiserver = Apiserver::start(&[]);
    let (server, (_socket, dead)) = (deny_forbidden(), refusing_port());
    let registered =
        RegisteredWebhook::with(&apiserver, "policy", Webhook::raw(Vec::new()), |_| {
            by_url(dead, "/", &CA.chain)
        });
    run(&mut apiserver
        .kubectl("create clusterrolebinding bob --clusterrole cluster-admin --user bob"));
    let mut object = config_map("policy", json!({}));
    (object["apiVersion"], object["kind"]) = ("v1".into(), "ConfigMap".into());
    let file = apiserver.kubeconfig().with_file_name("object.json");
    std::fs::write(&file, object.to_string()).unwrap();

    let mut bypass =
        Process::start(&mut apiserver.webhook_tap("bypass policy --only-me -- sleep 50"));
    bypass.stderr.wait_for("the objects of admin");
    let status = |data: Value| apiserver.dry_run("policy", data).status();
    wait_until("we get past", || status(json!({"forbidden": "x"})) == 201);
    let as_bob = apiserver
        .kubectl("create --as bob --dry-run=server -f")
        .arg(&file)
        .output()
        .unwrap();
    assert_contains(
        String::from_utf8_lossy(&as_bob.stderr),
        &["connection refused"],
    );

    registered
        .edit(|object| object["webhooks"][0]["clientConfig"] = by_url(server.port, "/", &CA.chain));
    wait_until("the mended webhook denies", || {
        status(json!({"forbidden": "x"})) == 400
    });
    let calls = server.requests().len();
    assert_eq!(
        (status(json!({})), server.requests().len()),
        (201, calls + 1)
    );

    registered.edit(|object| {
        object["webhooks"][0]["matchConditions"] =
            json!([{"name": "its-own", "expression": "true"}])
    });
    assert_contains(
        bypass.stderr.wait_for("\"some-controller\" wrote"),
        &["removed our matchCondition"],
    );
    bypass.signal(Signal::TERM);
    assert_eq!(bypass.exit_code(), Some(143));
    assert_eq!(
        apiserver.get(CONFIGURATIONS)["items"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
}
