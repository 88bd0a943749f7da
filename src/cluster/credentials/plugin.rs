//! Running a kubeconfig's `exec` plugin, by the rules of client-go.

use std::io::{ErrorKind, IsTerminal};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::config::{ExecAuthCluster, ExecConfig, ExecInteractiveMode};
use serde_json::{Value, json};
use tokio::process::Command;

use super::credential::{Credential, Source};
use crate::util::json::Fields;
use crate::util::text::decode;

/// Nobody would notice a renewal that hangs, and it would block every later one.
const UNWATCHED_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Start,
    Renewal,
    /// In the janitor, which has nobody to ask.
    Unattended,
}

/// No error quotes the plugin's arguments or its stdout.
pub async fn run(
    exec: &ExecConfig,
    cluster: Option<ExecAuthCluster>,
    occasion: Occasion,
) -> Result<Credential> {
    let program = exec.command.as_deref();
    let program = program.context("the user's exec section names no command")?;
    let name = format!("the credential plugin {program}");
    let has_terminal = occasion != Occasion::Unattended && std::io::stdin().is_terminal();
    let interactive = match exec.interactive_mode {
        Some(ExecInteractiveMode::Never) => false,
        Some(ExecInteractiveMode::Always) if !has_terminal => {
            bail!("{name} has interactiveMode Always, and stdin is not a terminal")
        }
        _ => has_terminal,
    };
    let mut info = json!({
        "apiVersion": exec.api_version,
        "kind": "ExecCredential",
        "spec": {"interactive": interactive},
    });
    if exec.provide_cluster_info {
        info["spec"]["cluster"] = json!(cluster);
    }

    let variables = exec.env.iter().flatten().filter_map(|entry| {
        let value = entry.get("value").map_or("", String::as_str);
        Some((entry.get("name")?, value))
    });
    let mut command = Command::new(program);
    command
        .args(exec.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    if !interactive {
        command.stdin(Stdio::null());
    }
    if occasion == Occasion::Unattended {
        // Its reader may have gone with the command, and a write would then end the plugin.
        command.stderr(Stdio::null());
    }
    let is_watched = interactive || occasion == Occasion::Start;
    if !is_watched {
        // Ctrl-C starts the undoing, which needs this very renewal.
        command.process_group(0);
    }
    let child = command.spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            let hint = exec.install_hint.as_deref();
            anyhow!(
                "{name} was not found; {}",
                hint.unwrap_or("install it, or put it on PATH").trim()
            )
        }
        _ => anyhow!("cannot start {name}: {error}"),
    })?;
    let limit = if is_watched {
        Duration::MAX
    } else {
        UNWATCHED_TIMEOUT
    };
    let output = tokio::time::timeout(limit, child.wait_with_output()).await;
    let output = output.map_err(|_| anyhow!("{name} did not finish in {limit:?}"))??;
    ensure!(
        output.status.success(),
        "{name} failed ({}); log in again",
        output.status
    );

    let credential = read_answer(&decode(&output.stdout))
        .with_context(|| format!("cannot use what {name} printed"))?;
    let source = Source::Plugin {
        had_terminal: interactive,
    };
    Ok(Credential {
        source,
        ..credential
    })
}

pub fn read_answer(stdout: &str) -> Result<Credential> {
    let as_yaml = || crate::yaml::documents(stdout).ok()?.into_iter().next();
    let answer: Option<Value> = serde_json::from_str(stdout).ok().or_else(as_yaml);
    let answer = answer.filter(|answer| answer.at("/status").is_object());
    let answer = answer.context("it is not an ExecCredential with a status")?;
    let field = |name: &str| {
        let text = answer["status"][name].as_str();
        text.filter(|text| !text.is_empty()).map(str::to_owned)
    };
    let (token, chain) = (field("token"), field("clientCertificateData"));
    ensure!(
        token.is_some() || chain.is_some(),
        "it has neither a token nor a client certificate"
    );
    let mut credential = Credential::default();
    credential.set_certificate(chain, field("clientKeyData"))?;
    if let Some(token) = token {
        credential.set_token(&token)?;
    }
    if let Some(time) = field("expirationTimestamp") {
        let time = time.parse().ok();
        credential.expire_by(Some(
            time.context("its expirationTimestamp is not an RFC 3339 time")?,
        ));
    }
    Ok(credential)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_answer_is_named_and_never_quoted() {
        for (stdout, cause) in [
            ("hunter2", "not an ExecCredential"),
            (r#"{"status": {"token": "hunter2""#, "not an ExecCredential"),
            (r#"{"status": {"tokn": "hunter2"}}"#, "neither a token"),
            (r#"{"status": {"token": "hunter2\nb"}}"#, "line break"),
            (
                r#"{"status": {"clientCertificateData": "hunter2"}}"#,
                "not both",
            ),
            (
                r#"{"status": {"clientCertificateData": "hunter2", "clientKeyData": "hunter2"}}"#,
                "client certificate",
            ),
            (
                "status: {token: a, expirationTimestamp: hunter2}",
                "RFC 3339",
            ),
        ] {
            let error = format!("{:#}", read_answer(stdout).err().unwrap());
            assert!(
                error.contains(cause) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
