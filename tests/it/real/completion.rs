//! Tab, pressed in real shells on a terminal, and through kubectl.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::apiserver::{Apiserver, by_url, webhook};
use crate::support::pki::CA;
use crate::support::process::{Output, run, webhook_tap};
use crate::support::terminal::terminal;
use crate::support::webhook::refusing_port;
use crate::support::{BINARY, assert_contains, wait_until};

const CONTEXT: &str = "arn:aws:eks/me@live";

/// A home with the binary under each of its names, and a kubeconfig whose current context is down.
struct ShellHome {
    folder: TempDir,
    _apiserver: Apiserver,
}

impl ShellHome {
    fn new() -> Self {
        let (apiserver, folder) = (Apiserver::start(&[]), TempDir::new().unwrap());
        let webhooks = vec![webhook("policy", by_url(1, "/", &CA.chain))];
        apiserver.register("validating", "rules", webhooks);
        let home = folder.path();
        fs::create_dir(home.join("bin")).unwrap();
        for name in [
            "webhook-tap",
            "kubectl-webhook_tap",
            "kubectl_complete-webhook_tap",
        ] {
            symlink(BINARY, home.join("bin").join(name)).unwrap();
        }
        fs::write(home.join("some calls.jsonl"), "").unwrap();

        let live = run(&mut apiserver.kubectl("config view --raw -o json"));
        fs::write(home.join("live"), &live).unwrap();
        let mut config: Value = serde_json::from_str(&live).unwrap();
        let down = format!("https://127.0.0.1:{}", refusing_port().1);
        let asks =
            "echo Password: >&2; echo Password: >/dev/tty; echo $$ >~/plugin; exec sleep 600";
        let exec = json!({
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "sh",
            "args": ["-c", asks],
            "interactiveMode": "IfAvailable",
        });
        config["clusters"] =
            json!([config["clusters"][0], {"name": "down", "cluster": {"server": down}}]);
        config["users"] = json!([config["users"][0], {"name": "asks", "user": {"exec": exec}}]);
        config["contexts"] = json!([
            {"name": CONTEXT, "context": {"cluster": "test", "user": "admin"}},
            {"name": "down", "context": {"cluster": "down", "user": "admin"}},
            {"name": "asks", "context": {"cluster": "test", "user": "asks"}},
        ]);
        config["current-context"] = "down".into();
        fs::write(home.join("config"), config.to_string()).unwrap();
        Self {
            folder,
            _apiserver: apiserver,
        }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn command(&self, program: &str) -> Command {
        let path = std::env::var("PATH").unwrap();
        let mut command = Command::new(program);
        command
            .env_clear()
            .current_dir(self.folder.path())
            .env("HOME", self.folder.path())
            .env("KUBECONFIG", self.file("config"))
            .env("PATH", format!("{}:{path}", self.file("bin").display()))
            .env("TERM", "dumb");
        command
    }
}

/// Types each line, and compares the words that the shell would then have run.
fn type_into(home: &ShellHome, shell: &[&str], setup: &str, cases: &[(String, String)]) {
    let (mut keyboard, terminal) = terminal();
    let side = || File::try_clone(&terminal).unwrap();
    let mut child = home
        .command("setsid")
        .arg("--ctty")
        .args(shell)
        .stdin(side())
        .stdout(side())
        .stderr(side())
        .spawn()
        .unwrap();
    let screen = Output::default();
    screen.gather(keyboard.try_clone().unwrap());
    writeln!(keyboard, "{setup}; printf 'is %s\\n' ready").unwrap();
    screen.wait_for("is ready");
    let mut wrong = Vec::new();
    for (index, (typed, completed)) in cases.iter().enumerate() {
        // Ctrl-A and Ctrl-E go to the two ends of the line.
        let show = format!("printf 'line%s' {index}:; printf '%s|' ");
        writeln!(keyboard, "{typed}\x01{show}\x05 ; echo").unwrap();
        let line = screen.wait_for(&format!("line{index}:"));
        let home = home.folder.path().to_str().unwrap();
        let words = line.trim().trim_end_matches('|').replace(home, "~");
        if !words.ends_with(completed) {
            wrong.push(format!("{typed:?} became {words}, not …{completed}"));
        }
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let screen = screen.text();
    assert!(wrong.is_empty(), "{shell:?}: {wrong:#?}\n{screen}");
    for noise in ["Password", "error", "cannot"] {
        assert!(!screen.contains(noise), "{shell:?}:\n{screen}");
    }
}

#[test]
#[ignore = "needs bash-completion, zsh, fish and kube-apiserver: run scripts/test"]
fn tab_completes_in_bash_zsh_and_fish() {
    let home = ShellHome::new();
    let name = "|policy.example.com";
    let lines = [
        ("att\t", "|attach"),
        ("attach --dry\t", "|attach|--dry-run"),
        ("check -o j\t", "|-o|json"),
        ("check --output=j\t", "|check|--output=json"),
        ("report some\t", "|report|some calls.jsonl"),
        ("check --kubeconfig=con\t", "|--kubeconfig=config"),
        ("attach --ttl con\t", "|--ttl|con"),
        ("attach pol\t", "|attach|pol"),
        ("attach --context LIVE pol\t", name),
        ("bypass --context=LIVE pol\t", name),
        ("tail --kubeconfig ~/live pol\t", name),
        ("bench --kubeconfig \"$HOME/live\" pol\t", name),
        (
            "replay a --context LIVE --to=pol\t",
            "|--to=policy.example.com",
        ),
    ];
    let asks = "webhook-tap check --context asks pol\t";
    let mut cases = vec![(asks.to_owned(), "|asks|pol".to_owned())];
    for program in ["webhook-tap", "kubectl webhook-tap"] {
        cases.extend(lines.map(|(typed, completed)| {
            let typed = format!("{program} {}", typed.replace("LIVE", CONTEXT));
            (typed, completed.to_owned())
        }));
    }
    let load = |shell| {
        format!("source <(kubectl completion {shell}); eval \"$(webhook-tap completions {shell})\"")
    };
    // Where scripts/install-tools puts it, beside the other shells.
    let bash = format!(
        "source \"$(dirname \"$(command -v zsh)\")/../share/bash-completion/bash_completion\"; {}",
        load("bash")
    );
    let zsh = format!(
        "bindkey -e; autoload compinit; compinit -u; {}",
        load("zsh")
    );
    let fish = "set fish_autosuggestion_enabled 0; kubectl completion fish | source; \
                webhook-tap completions fish | source";
    type_into(&home, &["fish", "--no-config", "-i"], fish, &cases);

    // Fish hides what follows the cursor. Ctrl-B goes back a character.
    let after = format!(" --context {CONTEXT}");
    let back = "\x02".repeat(after.len());
    cases.push((
        format!("webhook-tap check pol{after}{back}\t"),
        format!("{name}|--context|{CONTEXT}"),
    ));
    type_into(&home, &["bash", "--norc", "-i"], &bash, &cases);
    type_into(&home, &["zsh", "--no-rcs", "-i"], &zsh, &cases);

    // As a file that zsh loads on the first Tab.
    let script = run(webhook_tap().args(["completions", "zsh"]));
    fs::write(home.file("bin/_webhook-tap"), script).unwrap();
    let zsh = "bindkey -e; fpath+=~/bin; autoload compinit; compinit -uD";
    type_into(&home, &["zsh", "--no-rcs", "-i"], zsh, &cases[1..3]);

    let plugin = fs::read_to_string(home.file("plugin")).unwrap();
    wait_until("the plugin that asked has ended", || {
        let command_line = fs::read(format!("/proc/{}/cmdline", plugin.trim()));
        command_line.unwrap_or_default().is_empty()
    });
}

#[test]
#[ignore = "needs kubectl: run scripts/test"]
fn kubectl_gets_names_only_from_the_cluster_that_the_line_selects() {
    let home = ShellHome::new();
    let complete = |line: &str| {
        let mut kubectl = home.command("kubectl");
        kubectl.env("KUBECONFIG", home.file("live"));
        run(kubectl
            .args(["__complete", "webhook-tap"])
            .args(line.split(' ')))
    };
    assert_eq!(
        complete("attach "),
        "marker-validating-rules.example.com\npolicy.example.com\n:4\n"
    );
    assert_eq!(complete("check rules/p"), "rules/policy.example.com\n:4\n");
    assert_contains(complete("attach --dry"), &["--dry-run\tPrint the plan"]);
    for line in [
        "attach --context absent ",
        "attach --user absent ",
        "attach --kubeconfig config ",
        "attach --as nobody ",
        "attach --ttl wrong --kubeconfig config ",
        "check conversion/",
    ] {
        assert_eq!(complete(line), ":4\n", "{line}");
    }
}
