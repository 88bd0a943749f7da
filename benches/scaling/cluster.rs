//! A real apiserver on loopback that holds many webhooks, for `check`.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/cluster/apiserver.sh");
const CA: &str = include_str!("../../tests/samples/fuzz/certificates/root.pem");
const IN_EACH_CONFIGURATION: usize = 10;

/// A running apiserver and its etcd, known by their folder. Dropping it kills both.
pub struct Apiserver(PathBuf);

impl Apiserver {
    /// Writes `kubeconfig` in the folder, and creates the objects in its file `input`.
    pub fn with_input(folder: &Path) -> Result<Self> {
        let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
        let port = (9000..9900).find(|first| (*first..first + 3).all(is_free));
        let apiserver = Self(folder.into());
        run(Command::new(SCRIPT)
            .arg(port.unwrap_or_default().to_string())
            .arg(folder))?;
        let create = [
            "--kubeconfig=kubeconfig",
            "create",
            "--validate=false",
            "-f",
            "input",
        ];
        run(Command::new("kubectl")
            .args(create)
            .current_dir(folder)
            .env("HOME", folder))?;
        Ok(apiserver)
    }
}

impl Drop for Apiserver {
    fn drop(&mut self) {
        for name in ["apiserver.pid", "etcd.pid"] {
            let text = std::fs::read_to_string(self.0.join(name)).unwrap_or_default();
            if let Some(pid) = text.trim().parse().ok().and_then(Pid::from_raw) {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
    }
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}

fn webhooks(count: usize, edit: fn(&mut Value, String)) -> String {
    let webhook = |number: usize| {
        let mut webhook = json!({
            "name": format!("w{number}.example.com"),
            "clientConfig": {"url": "https://127.0.0.1:1/", "caBundle": BASE64_STANDARD.encode(CA)},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        });
        edit(&mut webhook, format!("team-{number}"));
        webhook
    };
    let configuration = |first: usize| {
        json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "MutatingWebhookConfiguration",
            "metadata": {"name": format!("c{first}")},
            "webhooks": (first..first + IN_EACH_CONFIGURATION).map(webhook).collect::<Vec<_>>(),
        })
        .to_string()
    };
    (0..count)
        .step_by(IN_EACH_CONFIGURATION)
        .map(configuration)
        .collect()
}

pub fn differing_in_selectors(count: usize) -> String {
    webhooks(count, |webhook, team| {
        webhook["objectSelector"] = json!({"matchLabels": {"team": team}})
    })
}

pub fn differing_in_groups(count: usize) -> String {
    webhooks(count, |webhook, team| {
        webhook["rules"][0]["apiGroups"] = json!([team + ".example.com"])
    })
}
