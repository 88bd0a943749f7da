//! `attach --local` on a real apiserver, and every way back from it.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::apiserver::{Apiserver, by_url, webhook};
use crate::support::pki::{CA, Pair, SERVING};
use crate::support::process::{Process, run};
use crate::support::proxy::word;
use crate::support::registered_webhook::{
    CONFIGURATIONS, RegisteredWebhook, at_once, by_own_url, status,
};
use crate::support::webhook::{Webhook, allow, refusing_port};
use crate::support::{assert_contains, in_repository, poll, wait_until};

/// What `attach` says after each step of its set-up.
const STEPS: [&str; 5] = [
    "wrote the undo record",
    "appended our CA",
    "janitor are running",
    "\nthe apiserver reaches and trusts",
    "attached until",
];

impl RegisteredWebhook<'_> {
    fn command(&self, flags: &str) -> Command {
        self.apiserver.webhook_tap(&format!(
            "attach {}.example.com --local 127.0.0.1:0 {flags}",
            self.name
        ))
    }

    fn attach(&self, flags: &str) -> Process {
        let process = Process::start(&mut self.command(flags));
        process.stderr.wait_for("attached until");
        process
    }

    #[track_caller]
    fn refusal(&self, flags: &str) -> String {
        let mut process = Process::start(&mut self.command(flags));
        assert_eq!(process.exit_code(), Some(2), "{}", process.stderr.text());
        process.stderr.text()
    }

    fn call(&self) -> u16 {
        self.apiserver.dry_run(&self.name, json!({})).status()
    }
}

#[track_caller]
fn assert_no_mutating_configuration_of_ours(apiserver: &Apiserver) {
    let all = apiserver
        .get("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations")
        .to_string();
    assert!(!all.contains("webhook-tap"), "{all}");
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn calls_stream_with_the_original_host_and_ctrl_c_leaves_no_trace() {
    let apiserver = Apiserver::start(&[]);
    let (registered, neighbour) = (
        RegisteredWebhook::new(&apiserver, "a"),
        RegisteredWebhook::new(&apiserver, "b"),
    );
    let plan = run(&mut registered.command("--dry-run"));
    assert_contains(
        plan,
        &[
            "undo record",
            "machine vanishes",
            "kubectl patch validatingwebhookconfiguration a",
        ],
    );
    assert!(registered.entry() == registered.original && status(&apiserver).is_empty());

    let log = apiserver.kubeconfig().with_file_name("calls.jsonl");
    let mut attach = registered.attach(&format!("--log {} --failed", log.display()));
    wait_until("a call is logged", || {
        registered.call() == 201 && std::fs::read_to_string(&log).unwrap().contains("allowed")
    });
    assert_eq!(
        registered.webhook.requests().pop().unwrap().all("host"),
        [format!("wh.default.svc:{}", registered.webhook.port)]
    );
    let active = status(&apiserver).remove(0);
    assert_eq!(
        json!([active["webhook"], active["kind"], active["overdue"]]),
        json!(["a.example.com", "attach", false])
    );
    assert_contains(active["by"].as_str().unwrap(), &["admin"]);
    assert_contains(
        registered.refusal(""),
        &["already has", "webhook-tap detach a.example.com"],
    );
    assert_contains(neighbour.refusal(""), &["on the same Service"]);

    attach.signal(Signal::INT);
    assert!((0..200).all(|_| registered.call() == 201));
    assert_eq!(attach.exit_code(), Some(0));
    assert_contains(attach.stderr.text(), &["summary: ", " allowed; p50"]);
    assert_eq!(attach.stdout.text(), "");
    registered.wait_until_restored();
    assert_no_mutating_configuration_of_ours(&apiserver);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn sigkill_after_each_step_ends_restored() {
    let apiserver = Apiserver::start(&[]);
    std::thread::scope(|scope| {
        for (index, step) in STEPS.iter().enumerate() {
            let registered = by_own_url(&apiserver, &format!("step-{index}"));
            scope.spawn(move || {
                let attach = Process::start(&mut registered.command(""));
                attach.stderr.wait_for(step);
                attach.signal(Signal::KILL);
                registered.wait_until_restored();
            });
        }
    });
    assert_no_mutating_configuration_of_ours(&apiserver);
}

fn janitor_of(attach: &Process) -> Pid {
    let parent = attach.pid().as_raw_nonzero().to_string();
    let child = run(Command::new("pgrep").args(["-P", &parent]));
    Pid::from_raw(child.trim().parse().unwrap()).unwrap()
}

/// The exit code depends on whether the janitor is still there, so the command thaws only after it.
fn freeze_until_the_janitor_has_exited(_: &RegisteredWebhook<'_>, attach: &Process) {
    let stat = format!("/proc/{}/stat", janitor_of(attach).as_raw_nonzero());
    attach.signal(Signal::STOP);
    wait_until("the janitor has exited", || {
        std::fs::read_to_string(&stat).unwrap().contains(") Z ")
    });
}

/// The janitor is frozen too, so that only the printed commands can have restored the webhook.
fn undo_by_hand(registered: &RegisteredWebhook<'_>, attach: &Process) {
    let (janitor, kubeconfig) = (janitor_of(attach), registered.apiserver.kubeconfig());
    attach.signal(Signal::STOP);
    kill_process(janitor, Signal::STOP).unwrap();
    let text = attach.stderr.text();
    let is_command = |line: &&str| line.starts_with("  kubectl");
    let commands: Vec<_> = text.lines().filter(is_command).collect();
    let shell = |command| {
        run(Command::new("sh")
            .args(["-c", command])
            .env("KUBECONFIG", &kubeconfig)
            .env("HOME", kubeconfig.with_file_name("")))
    };
    shell(commands[0]);
    assert_eq!(registered.entry(), registered.original);
    shell(commands[1]);
    attach.signal(Signal::CONT);
    attach.stderr.wait_for("restored the webhook");
    kill_process(janitor, Signal::CONT).unwrap();
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn signals_the_ttl_a_frozen_command_detach_and_the_printed_commands_all_restore() {
    type End<'a> = &'a dyn Fn(&RegisteredWebhook<'_>, &Process);
    let apiserver = Apiserver::start(&[]);
    let ends = |name: &str, flags: &str, end: End<'_>, code: i32, reason: &str| {
        let registered = by_own_url(&apiserver, name);
        let mut attach = registered.attach(flags);
        assert_ne!(registered.entry(), registered.original);
        end(&registered, &attach);
        registered.wait_until_restored();
        attach.signal(Signal::CONT);
        let exit_code = attach.exit_code();
        assert_eq!(exit_code, Some(code), "{name}: {}", attach.stderr.text());
        assert_contains(attach.stderr.wait_for("detached: "), &[reason]);
    };
    let terminate = |_: &RegisteredWebhook<'_>, attach: &Process| attach.signal(Signal::TERM);
    let hang_up = |_: &RegisteredWebhook<'_>, attach: &Process| attach.signal(Signal::HUP);
    let idle = |_: &RegisteredWebhook<'_>, attach: &Process| {
        attach.stderr.wait_for("no call has arrived");
    };
    let detach_twice = |_: &RegisteredWebhook<'_>, _: &Process| {
        for _ in 0..2 {
            run(&mut apiserver.webhook_tap("detach detached.example.com"));
        }
    };
    let freeze = freeze_until_the_janitor_has_exited;
    at_once(&[
        &|| ends("term", "", &terminate, 0, "interrupted"),
        &|| ends("hup", "", &hang_up, 0, "interrupted"),
        &|| ends("ttl", "--ttl 7s", &idle, 0, "the TTL ran out"),
        &|| ends("frozen", "", &freeze, 1, "janitor"),
        &|| ends("detached", "", &detach_twice, 0, "ended by `detach`"),
        &|| ends("by-hand", "", &undo_by_hand, 0, "ended by `detach`"),
    ]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn other_writers_are_named_never_fought_and_their_changes_survive() {
    let apiserver = Apiserver::start(&[]);
    let reverted = |name: &str, field: &str, deed: &str| {
        let registered = by_own_url(&apiserver, name);
        let mut attach = registered.attach("");
        registered.edit(|object| {
            *object["webhooks"][0].pointer_mut(field).unwrap() =
                registered.original.pointer(field).unwrap().clone()
        });
        assert_eq!(attach.exit_code(), Some(1));
        assert_contains(
            attach.stderr.text(),
            &[
                "\"some-controller\" wrote ValidatingWebhookConfiguration",
                deed,
            ],
        );
        registered.wait_until_restored();
    };
    at_once(&[
        &|| reverted("half", "/clientConfig/caBundle", "took our CA out"),
        &|| reverted("whole", "/clientConfig", "away from the proxy"),
        &|| {
            let (registered, done) = (by_own_url(&apiserver, "eager"), AtomicBool::new(false));
            let put_back = || {
                assert_eq!(
                    registered.entry()["clientConfig"]["url"],
                    registered.original["clientConfig"]["url"],
                    "traffic was moved"
                );
                registered.edit(|object| {
                    object["webhooks"][0]["clientConfig"]["caBundle"] =
                        registered.original["clientConfig"]["caBundle"].clone()
                });
                done.load(SeqCst).then_some(())
            };
            std::thread::scope(|scope| {
                scope.spawn(|| poll(crate::support::PATIENCE, put_back));
                assert_contains(
                    registered.refusal(""),
                    &["\"some-controller\"", "appended CA", "webhook-tap inject"],
                );
                done.store(true, SeqCst);
            });
            registered.wait_until_restored();
        },
        &|| {
            let mut registered = by_own_url(&apiserver, "rotated");
            let (mut attach, next) = (registered.attach(""), Pair::ca("next", None, |_| {}).chain);
            let selector =
                json!({"matchExpressions": [{"key": "control-plane", "operator": "DoesNotExist"}]});
            registered.edit(|object| {
                let entry = &mut object["webhooks"][0];
                let bundle = BASE64_STANDARD
                    .decode(entry["clientConfig"]["caBundle"].as_str().unwrap())
                    .unwrap();
                entry["clientConfig"]["caBundle"] = BASE64_STANDARD
                    .encode([&bundle, next.as_bytes()].concat())
                    .into();
                entry["namespaceSelector"] = selector.clone();
            });
            attach.stderr.wait_for("reloaded the webhook's caBundle");
            attach.signal(Signal::INT);
            assert_eq!(attach.exit_code(), Some(0));
            registered.original["clientConfig"]["caBundle"] =
                BASE64_STANDARD.encode(CA.chain.clone() + &next).into();
            registered.original["namespaceSelector"] = selector;
            registered.wait_until_restored();
        },
    ]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_log_keeps_every_record_while_stdout_is_not_read() {
    let apiserver = Apiserver::start(&[]);
    let registered = RegisteredWebhook::new(&apiserver, "unread");
    let log = apiserver.kubeconfig().with_file_name("calls.jsonl");
    let (_unread, stdout) = std::io::pipe().unwrap();
    let mut command = registered.command(&format!("--log {}", log.display()));
    let mut attach = Process::start_with(command.stdin(Stdio::null()).stdout(stdout));
    attach.stderr.wait_for("attached until");
    assert!((0..400).all(|_| registered.call() == 201));
    attach.signal(Signal::INT);
    assert_eq!(attach.exit_code(), Some(0));
    assert_eq!(std::fs::read_to_string(&log).unwrap().lines().count(), 400);
    assert_contains(
        attach.stderr.text(),
        &["stdout was not read", "summary: 400 calls"],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_copy_whose_ca_bundle_is_rewritten_moves_out_of_the_configuration_before_it_takes_a_call() {
    let apiserver = Apiserver::start(&[]);
    let registered = by_own_url(&apiserver, "injected");
    let mut attach = Process::start(&mut registered.command("--via copy"));
    wait_until("it is attached", || {
        registered.edit(|object| {
            for entry in object["webhooks"].as_array_mut().unwrap() {
                if entry["clientConfig"]["url"].is_string() {
                    entry["clientConfig"]["caBundle"] = BASE64_STANDARD.encode(&CA.chain).into();
                }
            }
        });
        assert_eq!(registered.call(), 201);
        attach.stderr.text().contains("attached until") || !attach.is_running()
    });
    assert_contains(
        attach.stderr.text(),
        &["to a configuration of ours", "attached until"],
    );
    assert_eq!(registered.call(), 201);
    attach.stdout.wait_for("allowed");
    attach.signal(Signal::INT);
    assert_eq!(attach.exit_code(), Some(0));
    registered.wait_until_restored();
}

/// Starts an apiserver that presents a client certificate to every webhook.
fn with_client_certificate(folder: &Path) -> Apiserver {
    let (certificate, key) = SERVING.write(folder, "client");
    let user = json!({"name": "*", "user": {"client-certificate": certificate, "client-key": key}});
    let kubeconfig = folder.join("credentials.json");
    std::fs::write(&kubeconfig, json!({"users": [user]}).to_string()).unwrap();
    let configuration = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "WebhookAdmissionConfiguration",
        "kubeConfigFile": kubeconfig,
    });
    let plugins = ["ValidatingAdmissionWebhook", "MutatingAdmissionWebhook"]
        .map(|name| json!({"name": name, "configuration": configuration}));
    let admission = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": plugins,
    });
    let file = folder.join("admission.json");
    std::fs::write(&file, admission.to_string()).unwrap();
    Apiserver::start(&["--admission-control-config-file", file.to_str().unwrap()])
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_corrupt_ca_bundle_is_refused_by_name_and_ends_a_session_that_it_turns_up_in() {
    let apiserver = Apiserver::start(&[]);
    let indented = textwrap::indent(&CA.chain, "  ");
    for (name, bundle, cause) in [
        ("newline", "\n", "is corrupt"),
        ("placeholder", "changeme", "is corrupt"),
        ("indented", &indented, "indentation"),
    ] {
        let config = |port| by_url(port, "/", bundle);
        let registered = RegisteredWebhook::with(&apiserver, name, Webhook::start(allow), config);
        let error = apiserver.dry_run(name, json!({})).text();
        assert_contains(error, &["unable to load root certificates"]);
        for flags in ["", "--via copy"] {
            assert_contains(
                registered.refusal(flags),
                &["caBundle", cause, "nothing was changed"],
            );
        }
        assert_eq!(registered.entry(), registered.original);
        assert!(status(&apiserver).is_empty());
    }

    let mut registered = by_own_url(&apiserver, "later");
    let mut attach = registered.attach("--via copy");
    let corrupt = json!(BASE64_STANDARD.encode(indented));
    registered.edit(|object| object["webhooks"][0]["clientConfig"]["caBundle"] = corrupt.clone());
    assert_eq!(attach.exit_code(), Some(1));
    assert_contains(
        attach.stderr.text(),
        &["cannot load the new one", "indentation"],
    );
    registered.original["clientConfig"]["caBundle"] = corrupt;
    registered.wait_until_restored();
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn what_is_not_safe_is_refused_and_nothing_is_left_changed() {
    let folder = tempfile::TempDir::new().unwrap();
    let apiserver = with_client_certificate(folder.path());
    let mutual = Webhook::on(
        0,
        Some(SERVING.server_with(rustls::ALL_VERSIONS, Some(&CA))),
        allow,
    );
    let registered = RegisteredWebhook::with(&apiserver, "mutual", mutual, |port| {
        by_url(port, "/", &CA.chain)
    });
    assert_eq!(registered.call(), 201);
    assert_contains(
        registered.refusal(""),
        &["not through the proxy", "tls_client_cert_required"],
    );
    registered.wait_until_restored();

    let (registered, (_socket, closed)) =
        (RegisteredWebhook::new(&apiserver, "plain"), refusing_port());
    assert_contains(
        registered.refusal(&format!("--advertise 127.0.0.1:{closed}")),
        &["cannot reach", "connection refused", "--advertise"],
    );
    run(apiserver
        .kubectl("create -f")
        .arg(in_repository("manifests/rbac")));
    let grant = |role| {
        run(&mut apiserver.kubectl(&format!(
            "create clusterrolebinding {role} --clusterrole webhook-tap-{role} --user on-call"
        )))
    };
    grant("read");
    assert_contains(
        registered.refusal("--as on-call"),
        &[
            "permissions are missing",
            "patch validatingwebhookconfigurations",
            "create configmaps in default",
        ],
    );
    grant("redirect");
    drop(registered.attach("--as on-call"));
    registered.wait_until_restored();

    for (label, owner) in [
        ("gatekeeper.sh/system", "Gatekeeper rewrites caBundle"),
        (
            "webhook.kyverno.io/managed-by",
            "Kyverno rewrites the whole",
        ),
    ] {
        registered.edit(|object| object["metadata"]["labels"] = json!({label: "yes"}));
        assert_contains(
            registered.refusal(""),
            &[owner, "nothing was changed", "webhook-tap inject"],
        );
    }
    registered.edit(|object| {
        object["metadata"]["labels"] = json!({"argocd.argoproj.io/instance": "app"})
    });
    assert_contains(
        run(&mut registered.command("--dry-run -o json")),
        &["Argo CD", "pause it"],
    );
    registered.wait_until_restored();
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_dead_catch_all_webhook_can_be_attached_and_shows_its_cause() {
    let (apiserver, (_socket, closed)) = (Apiserver::start(&[]), refusing_port());
    let mut everything = webhook("all", by_url(closed, "/", ""));
    everything["rules"] = json!([
        {"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"]},
    ]);
    everything["objectSelector"] = json!({});
    let path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
    let original = apiserver.create(
        path,
        &json!({"metadata": {"name": "all"}, "webhooks": [everything]}),
    )["webhooks"]
        .take();
    wait_until("it blocks writes", || {
        apiserver.dry_run("any", json!({})).status() == 500
    });

    let mut attach = Process::start(&mut apiserver.webhook_tap("attach all --local 127.0.0.1:0"));
    attach.stderr.wait_for("attached until");
    assert_contains(
        attach.stderr.text(),
        &["permissions not checked", "failing already"],
    );
    wait_until("kubectl gets the cause", || {
        apiserver
            .dry_run("any", json!({}))
            .text()
            .contains("webhook-tap: connect_refused")
    });
    attach.signal(Signal::INT);
    assert_eq!(attach.exit_code(), Some(0));
    let record: Value = serde_json::from_str(attach.stdout.text().lines().next().unwrap()).unwrap();
    assert_eq!(
        json!([word(&record), record["webhook"], record["effect"]]),
        json!(["connect_refused", "all.example.com", "rejected"])
    );
    assert_eq!(apiserver.get(&format!("{path}/all"))["webhooks"], original);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn records_of_version_1_are_overdue_and_detach_undoes_them() {
    let apiserver = Apiserver::start(&[]);
    run(apiserver
        .kubectl("create -f")
        .arg(in_repository("tests/samples/formats/undo-v1.json")));
    assert_eq!(
        status(&apiserver)
            .iter()
            .map(|entry| json!([entry["kind"], entry["overdue"]]))
            .collect::<Vec<_>>(),
        [json!(["attach", true]), json!(["bypass", true])]
    );
    assert_contains(run(&mut apiserver.webhook_tap("status")), &["OVERDUE"]);
    // A bypass is tied to its configuration's uid, which a sample cannot know.
    let uid = apiserver.get(&format!("{CONFIGURATIONS}/sample"))["metadata"]["uid"]
        .to_string()
        .replace('"', "");
    let record = format!("{CONFIGURATIONS}/webhook-tap-bypass-sample");
    apiserver.request(
        "PUT",
        &record,
        &serde_json::from_str(
            &apiserver
                .get(&record)
                .to_string()
                .replace("SAMPLE-UID", &uid),
        )
        .unwrap(),
    );
    apiserver.request(
        "PATCH",
        &format!("{CONFIGURATIONS}/sample"),
        &json!({"metadata": {"managedFields": [{}]}}),
    );

    run(&mut apiserver.webhook_tap("detach --all"));
    let entry = apiserver.get(&format!("{CONFIGURATIONS}/sample"))["webhooks"][0].take();
    assert_eq!(
        json!([entry["clientConfig"], entry["failurePolicy"]]),
        json!([{"url": "https://127.0.0.1:1/original"}, "Fail"])
    );
    assert_eq!(
        apiserver.get("/api/v1/namespaces/default/services/sample")["spec"]["selector"],
        json!({"app": "sample"})
    );
    assert_eq!(
        apiserver.get(CONFIGURATIONS)["items"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

#[test]
#[ignore = "needs kubectl: run scripts/test"]
fn it_works_as_a_kubectl_plugin_with_an_exec_credential() {
    let apiserver = Apiserver::start(&[]);
    let folder = apiserver.kubeconfig().with_file_name("");
    std::os::unix::fs::symlink(crate::support::BINARY, folder.join("kubectl-webhook_tap")).unwrap();
    let mut config: Value =
        serde_json::from_str(&run(&mut apiserver.kubectl("config view --raw -o json"))).unwrap();
    let credential = json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": config["users"][0]["user"],
    });
    config["users"][0]["user"] = json!({"exec": {
        "apiVersion": credential["apiVersion"],
        "command": "echo",
        "args": [credential.to_string()],
        "interactiveMode": "Never",
    }});
    std::fs::write(apiserver.kubeconfig(), config.to_string()).unwrap();
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let plugin = |arguments: &str| {
        run(apiserver
            .kubectl(&format!("webhook-tap {arguments}"))
            .env("PATH", &path))
    };
    assert_contains(plugin("status"), &["Nothing is redirected"]);
    assert_contains(plugin("attach --help"), &["kubectl webhook-tap attach"]);
    assert_contains(plugin("completions bash"), &["complete -o default"]);

    // The kubeconfig's proxy is used: one that is down makes the apiserver unreachable.
    let (_socket, closed) = refusing_port();
    config["clusters"][0]["cluster"]["proxy-url"] = format!("http://127.0.0.1:{closed}").into();
    std::fs::write(apiserver.kubeconfig(), config.to_string()).unwrap();
    let mut status = Process::start(&mut apiserver.webhook_tap("status"));
    assert_eq!(status.exit_code(), Some(2));
    assert_contains(status.stderr.text(), &["cannot reach the apiserver"]);
}
