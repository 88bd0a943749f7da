//! Credentials that expire or are revoked, and the plugins that give them.

use std::io::Write;
use std::path::PathBuf;

use serde_json::{Value, json};
use time::{Duration, OffsetDateTime};

use crate::support::apiserver::Apiserver;
use crate::support::pki::{CA, Pair};
use crate::support::process::Process;
use crate::support::registered_webhook::{at_once, by_own_url};
use crate::support::relay::{CONTEXT, FIRST_TOKEN, Relay};
use crate::support::terminal::terminal;
use crate::support::{assert_contains, wait_until};

const VERSION: &str = "client.authentication.k8s.io/v1";
const SECOND_TOKEN: &str = "second-token";

fn file(relay: &Relay, name: &str) -> PathBuf {
    relay.kubeconfig().with_file_name(name)
}

fn save(relay: &Relay, name: &str, text: &str) {
    std::fs::write(file(relay, "unsaved"), text).unwrap();
    std::fs::rename(file(relay, "unsaved"), file(relay, name)).unwrap();
}

/// A plugin that notes its run, does `script`, and prints what `answer` last saved.
fn use_plugin(relay: &Relay, mode: &str, script: &str) {
    let script = format!(
        r#"cd "$FOLDER" || exit; echo "$KUBERNETES_EXEC_INFO" >> runs; {script}; cat answer"#
    );
    relay.set_user(json!({"exec": {
        "apiVersion": VERSION,
        "command": "sh",
        "args": ["-c", script],
        "env": [{"name": "FOLDER", "value": file(relay, "")}],
        "interactiveMode": mode,
        "provideClusterInfo": true,
    }}));
}

fn answer(relay: &Relay, status: Value) {
    let credential = json!({"apiVersion": VERSION, "kind": "ExecCredential", "status": status});
    save(relay, "answer", &credential.to_string());
}

fn runs(relay: &Relay) -> Vec<Value> {
    let text = std::fs::read_to_string(file(relay, "runs")).unwrap_or_default();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn in_seconds(seconds: i64) -> String {
    (jiff::Timestamp::now() + jiff::SignedDuration::from_secs(seconds)).to_string()
}

fn certificate_for(seconds: i64) -> Pair {
    CA.leaf(|params| params.not_after = OffsetDateTime::now_utc() + Duration::seconds(seconds))
}

fn answer_with(relay: &Relay, pair: &Pair) {
    answer(
        relay,
        json!({"clientCertificateData": pair.chain, "clientKeyData": pair.key}),
    );
}

fn wait_for_expiry(pair: &Pair) {
    wait_until("the certificate has expired", || {
        OffsetDateTime::now_utc().unix_timestamp() > pair.expires()
    });
}

fn rotate(relay: &Relay) {
    relay.accept_token(SECOND_TOKEN);
    relay.revoke_token(FIRST_TOKEN);
}

/// Runs `check`, and does `meanwhile` between its first request and the rest.
#[track_caller]
fn check_across(relay: &Relay, code: i32, meanwhile: impl FnOnce()) {
    let held = relay.hold(|_| true);
    let mut process = Process::start(&mut relay.webhook_tap("check"));
    held.wait_for_arrival();
    meanwhile();
    held.release();
    let exit = process.exit_code();
    assert_eq!(
        exit,
        Some(code),
        "{}{}",
        process.stdout.text(),
        process.stderr.text()
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_command_renews_its_credentials_from_wherever_they_came() {
    let apiserver = Apiserver::start(&[]);
    let relay = || Relay::start(&apiserver);
    at_once(&[
        &|| {
            let relay = relay();
            check_across(&relay, 0, || {
                rotate(&relay);
                relay.set_user(json!({"token": SECOND_TOKEN}));
            });
        },
        &|| {
            let relay = relay();
            save(&relay, "token", &format!("{FIRST_TOKEN}\n"));
            relay.set_user(json!({"tokenFile": "token"}));
            check_across(&relay, 0, || {
                rotate(&relay);
                save(&relay, "token", SECOND_TOKEN);
            });
        },
        &|| {
            let relay = relay();
            use_plugin(&relay, "IfAvailable", "true");
            answer(&relay, json!({"token": FIRST_TOKEN}));
            check_across(&relay, 0, || {
                rotate(&relay);
                answer(&relay, json!({"token": SECOND_TOKEN}));
            });
            let runs = runs(&relay);
            assert_eq!(runs.len(), 2);
            assert_eq!(runs[0]["spec"]["interactive"], false);
            assert_eq!(
                runs[0]["spec"]["cluster"]["server"],
                format!("https://127.0.0.1:{}", relay.port)
            );
        },
        &|| {
            let (relay, first) = (relay(), certificate_for(8));
            use_plugin(&relay, "Never", "true");
            answer_with(&relay, &first);
            check_across(&relay, 0, || {
                answer_with(&relay, &certificate_for(600));
                wait_for_expiry(&first);
            });
        },
        &|| {
            let (relay, first) = (relay(), certificate_for(8));
            let (chain, key) = first.write(&file(&relay, ""), "client");
            relay.set_user(json!({"client-certificate": chain, "client-key": key}));
            check_across(&relay, 0, || {
                certificate_for(600).write(&file(&relay, ""), "client");
                wait_for_expiry(&first);
            });
        },
        &|| {
            // The context now leads to another cluster, whose token must not come here.
            let relay = relay();
            check_across(&relay, 3, || {
                rotate(&relay);
                let text = std::fs::read_to_string(relay.kubeconfig()).unwrap();
                let text = text
                    .replace("127.0.0.1", "localhost")
                    .replace(FIRST_TOKEN, SECOND_TOKEN);
                save(&relay, "kubeconfig", &text);
            });
            assert!(
                relay
                    .requests()
                    .iter()
                    .all(|request| request.token.as_deref() == Some(FIRST_TOKEN))
            );
        },
        &|| {
            let (relay, (mut keyboard, stdin)) = (relay(), terminal());
            use_plugin(&relay, "Always", "echo Password: >&2; read -r typed");
            answer(
                &relay,
                json!({"token": FIRST_TOKEN, "expirationTimestamp": in_seconds(55)}),
            );
            let mut process = Process::start_with(relay.webhook_tap("status").stdin(stdin));
            process.stderr.wait_for("Password:");
            keyboard.write_all(b"typed\n").unwrap();
            assert_eq!(process.exit_code(), Some(0));
            assert_eq!(runs(&relay).len(), 1);
        },
        &|| {
            let relay = relay();
            let refuses = |cause: &str| {
                let mut process = Process::start(&mut relay.webhook_tap("status -vv"));
                assert_eq!(process.exit_code(), Some(2));
                assert_contains(process.stderr.text(), &[cause]);
                assert!(
                    !process.stderr.text().contains("hunter2"),
                    "{}",
                    process.stderr.text()
                );
            };
            use_plugin(&relay, "Never", "echo hunter2; exit 4");
            refuses("exit status: 4");
            use_plugin(&relay, "Never", "echo hunter2; exit");
            refuses("not an ExecCredential");
            use_plugin(&relay, "Always", "true");
            refuses("not a terminal");
            relay.set_user(json!({"exec": {"command": "no-such-plugin", "installHint": "ask the platform team"}}));
            refuses("ask the platform team");
            relay.set_user(json!({"token": "hunter2"}));
            refuses("log in again");
            save(&relay, "kubeconfig", "users:\n- user: {token: hunter2\n");
            refuses("not a valid kubeconfig");
        },
    ]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_janitor_restores_with_credentials_that_the_command_never_had() {
    let apiserver = Apiserver::start(&[]);
    let bypass = |relay: &Relay, name: &str| {
        let mut command =
            relay.webhook_tap(&format!("bypass {name}.example.com --ttl 5m -- sh -c"));
        command.arg("echo started; while kill -0 $PPID; do sleep 0.1; done");
        command
    };
    let kill_after = |relay: &Relay, name: &str, meanwhile: &dyn Fn(&Process)| {
        let hooked = by_own_url(&apiserver, name);
        let process = Process::start(&mut bypass(relay, name));
        process.stdout.wait_for("started");
        // Stopped, so that only the janitor can renew.
        process.signal(rustix::process::Signal::STOP);
        meanwhile(&process);
        drop(process);
        hooked.wait_until_restored();
    };
    let relay = || Relay::start(&apiserver);
    at_once(&[
        &|| {
            let relay = relay();
            kill_after(&relay, "revoked", &|_| {
                rotate(&relay);
                relay.set_user(json!({"token": SECOND_TOKEN}));
            });
        },
        &|| {
            let relay = relay();
            kill_after(&relay, "removed", &|process| {
                process.stderr.wait_for(&format!("--context={CONTEXT}"));
                std::fs::remove_file(relay.kubeconfig()).unwrap();
            });
        },
        &|| {
            let (relay, first) = (relay(), certificate_for(20));
            use_plugin(&relay, "Never", "true");
            answer_with(&relay, &first);
            kill_after(&relay, "expired", &|_| {
                answer_with(&relay, &certificate_for(600));
                wait_for_expiry(&first);
            });
        },
        &|| {
            let relay = relay();
            use_plugin(&relay, "Never", "sleep 6");
            answer(
                &relay,
                json!({"token": FIRST_TOKEN, "expirationTimestamp": in_seconds(50)}),
            );
            kill_after(&relay, "slow", &|_| {
                assert_eq!(runs(&relay).len(), 1);
                rotate(&relay);
                answer(
                    &relay,
                    json!({"token": SECOND_TOKEN, "expirationTimestamp": in_seconds(50)}),
                );
            });
            assert_eq!(runs(&relay).len(), 2);
        },
        &|| {
            let (relay, (mut keyboard, stdin)) = (relay(), terminal());
            let hooked = by_own_url(&apiserver, "prompted");
            use_plugin(&relay, "Always", "read -r typed");
            answer(
                &relay,
                json!({"token": FIRST_TOKEN, "expirationTimestamp": in_seconds(120)}),
            );
            keyboard.write_all(b"typed\n").unwrap();
            let mut command = bypass(&relay, "prompted");
            let process =
                Process::start_with(command.stdin(stdin).stdout(std::process::Stdio::piped()));
            process.stdout.wait_for("started");
            process.stderr.wait_for("needs a terminal");
            drop(process);
            hooked.wait_until_restored();
            assert_eq!(runs(&relay).len(), 1);
        },
        &|| {
            // It takes 6 s, and each token is good for less than that again.
            let (relay, hooked) = (relay(), by_own_url(&apiserver, "short"));
            use_plugin(&relay, "Never", "sleep 6");
            let issue = || {
                answer(
                    &relay,
                    json!({"token": FIRST_TOKEN, "expirationTimestamp": in_seconds(5)}),
                )
            };
            std::thread::scope(|scope| {
                let session = scope.spawn(|| {
                    let process = Process::start(&mut bypass(&relay, "short"));
                    process.stdout.wait_for("started");
                    wait_until("it has renewed twice", || runs(&relay).len() > 3);
                    assert_ne!(hooked.entry(), hooked.original);
                    drop(process);
                    hooked.wait_until_restored();
                });
                while !session.is_finished() {
                    issue();
                    std::thread::sleep(std::time::Duration::from_millis(200));
                }
            });
        },
        &|| {
            // Only the command can ask for the second token, so it must pass it on.
            let (relay, (mut keyboard, stdin)) = (relay(), terminal());
            let hooked = by_own_url(&apiserver, "passed");
            use_plugin(&relay, "Always", "read -r typed");
            answer(&relay, json!({"token": FIRST_TOKEN}));
            keyboard.write_all(b"once\ntwice\n").unwrap();
            let mut command = bypass(&relay, "passed");
            let process =
                Process::start_with(command.stdin(stdin).stdout(std::process::Stdio::piped()));
            process.stdout.wait_for("started");
            answer(&relay, json!({"token": SECOND_TOKEN}));
            rotate(&relay);
            wait_until("the command has used the second token for a while", || {
                let requests = relay.requests().into_iter();
                requests
                    .filter(|request| request.token.as_deref() == Some(SECOND_TOKEN))
                    .filter(|request| request.body.contains("heartbeat"))
                    .count()
                    > 1
            });
            drop(process);
            hooked.wait_until_restored();
            assert_eq!(runs(&relay).len(), 2);
        },
    ]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_plugin_runs_only_if_the_kuberc_permits_it() {
    let apiserver = Apiserver::start(&[]);
    let relay = Relay::start(&apiserver);
    use_plugin(&relay, "Never", "true");
    answer(&relay, json!({"token": FIRST_TOKEN}));
    std::fs::create_dir(file(&relay, ".kube")).unwrap();
    let allowing =
        |command| format!("Allowlist\ncredentialPluginAllowlist: [{{command: {command}}}]");
    let absent = file(&relay, "absent");
    for (policy, variable, may_run) in [
        ("DenyAll", "", false),
        ("DenyAll", "off", true),
        ("AllowAll", absent.to_str().unwrap(), false),
        (&allowing("sh"), "", true),
        (&allowing("cat"), "", false),
    ] {
        let head = "apiVersion: kubectl.config.k8s.io/v1beta1\nkind: Preference";
        save(
            &relay,
            ".kube/kuberc",
            &format!("{head}\ncredentialPluginPolicy: {policy}\n"),
        );
        let earlier_runs = runs(&relay).len();
        let mut status = Process::start(relay.webhook_tap("status").env("KUBERC", variable));
        let (code, stderr) = (status.exit_code(), status.stderr.text());
        assert_eq!(
            code,
            Some(if may_run { 0 } else { 2 }),
            "{policy}: {stderr}"
        );
        assert_eq!(runs(&relay).len() > earlier_runs, may_run, "{policy}");
        assert_eq!(stderr.contains("kuberc"), !may_run, "{stderr}");
    }
}
