//! What is settled about an upload before anything changes. No pod runs here.

use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::bench::CommandOutput;
use crate::support::apiserver::Apiserver;
use crate::support::process::run;
use crate::support::registered_webhook::{RegisteredWebhook, status};
use crate::support::{BINARY, assert_contains, in_repository};

const PLAN: &str = "attach a.example.com --dry-run";
const BENCH: &str = "bench a.example.com --in-cluster --yes";
/// This machine's architecture, and another with its number in an ELF header.
const ARCHITECTURES: (&str, &str, u8) = if cfg!(target_arch = "x86_64") {
    ("amd64", "arm64", 183)
} else {
    ("arm64", "amd64", 62)
};

/// A static executable of one segment, which holds our name.
fn tiny_build(machine: u8) -> Vec<u8> {
    let mut file = vec![0; 120];
    file[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    let header = [(16, 2), (18, machine), (32, 64), (54, 56), (56, 1)];
    for (offset, value) in header.into_iter().chain([(64, 1), (96, 131)]) {
        file[offset] = value;
    }
    file.extend(b"webhook-tap");
    file
}

fn cluster() -> Apiserver {
    let apiserver = Apiserver::start(&[]);
    let account = json!({"metadata": {"name": "default"}});
    apiserver.request(
        "POST",
        "/api/v1/namespaces/default/serviceaccounts",
        &account,
    );
    apiserver
}

fn add_node(apiserver: &Apiserver, architecture: &str) {
    let labels = json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": architecture});
    let node = json!({"metadata": {"name": architecture, "labels": labels}});
    apiserver.create("/api/v1/nodes", &node);
}

#[track_caller]
fn refusal(mut command: Command) -> String {
    let finished = CommandOutput::of(&mut command);
    assert_eq!(finished.code, 2, "{}", finished.stderr);
    finished.stderr
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_binary_is_chosen_by_the_nodes_architecture() {
    let (ours, other, machine) = ARCHITECTURES;
    let apiserver = cluster();
    let _hooked = RegisteredWebhook::new(&apiserver, "a");
    assert_contains(
        run(&mut apiserver.webhook_tap(PLAN)),
        &[&format!("(linux/{ours}"), "@sha256:", "evicted"],
    );
    assert!(!run(&mut apiserver.webhook_tap(&format!("{PLAN} --image tap:1"))).contains("upload"));

    add_node(&apiserver, other);
    for command in ["attach a.example.com", BENCH] {
        assert_contains(
            refusal(apiserver.webhook_tap(command)),
            &[&format!("nodes are linux/{other}"), "--binary FILE"],
        );
    }
    assert!(status(&apiserver).is_empty());

    // As krew installs a release: a link to the binary, which has the others beside it.
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (release, link) = (folder.path().join("release"), folder.path().join("link"));
    let shipped = release.join(format!("webhook-tap-linux-{other}"));
    std::fs::create_dir(&release).unwrap();
    std::fs::hard_link(BINARY, release.join("webhook-tap")).unwrap();
    std::os::unix::fs::symlink(release.join("webhook-tap"), &link).unwrap();
    std::fs::write(&shipped, tiny_build(machine)).unwrap();
    let installed = || {
        let mut command = Command::new(&link);
        command
            .env_clear()
            .env("KUBECONFIG", apiserver.kubeconfig());
        run(command.args(PLAN.split(' ')))
    };
    let only_shipped = format!("upload {} (linux/{other}) over", shipped.display());
    assert_contains(installed(), &[&only_shipped]);
    add_node(&apiserver, ours);
    let both = [ours, other].map(|label| format!("(linux/{label}"));
    assert_contains(installed(), &[&both[0], &both[1]]);
    let given = run(apiserver.webhook_tap(PLAN).arg("--binary").arg(&shipped));
    assert_contains(given, &[&only_shipped]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_wrong_binary_or_a_missing_right_is_refused_up_front() {
    let apiserver = cluster();
    let _hooked = RegisteredWebhook::new(&apiserver, "a");
    let folder = TempDir::new().unwrap();
    let file = |name: &str, content: &[u8]| {
        let path = folder.path().join(name);
        std::fs::write(&path, content).unwrap();
        path
    };
    for (path, why) in [
        (folder.path().join("absent"), "No such file"),
        (folder.path().into(), "not a file"),
        (file("empty", b""), "not a Linux executable"),
        (file("macos", b"\xcf\xfa\xed\xfe"), "not a Linux executable"),
        (file("short", &tiny_build(62)[..125]), "cut short"),
        (file("mips", &tiny_build(8)), "architecture"),
        ("/bin/sh".into(), "not a build of webhook-tap"),
    ] {
        let mut command = apiserver.webhook_tap("attach a.example.com --binary");
        command.arg(path);
        assert_contains(refusal(command), &["--binary", why]);
    }

    run(apiserver
        .kubectl("apply -f")
        .arg(in_repository("manifests/rbac")));
    run(&mut apiserver
        .kubectl("create clusterrolebinding reader --clusterrole webhook-tap-read --user reader"));
    for command in [PLAN, BENCH] {
        assert_contains(
            refusal(apiserver.webhook_tap(&format!("{command} --as reader"))),
            &["permissions are missing", "create pods/exec in default"],
        );
    }
    assert!(status(&apiserver).is_empty());
}
