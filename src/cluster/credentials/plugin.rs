//! Running a kubeconfig's `exec` plugin, by the rules of client-go.

use std::io::{ErrorKind, IsTerminal};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::config::{ExecAuthCluster, ExecConfig, ExecInteractiveMode};
use serde_json::{Value, json};
use tokio::process::Command;

use super::credential::{Credential, CredentialSource};
use crate::util::json::Fields;
use crate::util::text::decode;

/// The limit on a run in the background. Nobody would notice one that hangs, and it would block
/// every later renewal.
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(60);

/// Why a credential is being obtained, which decides whether a plugin may use the terminal.
#[derive(Clone, Copy, PartialEq)]
pub enum ObtainReason {
    Startup,
    Renewal,
    /// A renewal in the janitor, which has no terminal.
    UnattendedRenewal,
}

/// Runs the plugin, and reads the credential that it prints. No error quotes the plugin's arguments
/// or its stdout.
pub async fn run(
    exec: &ExecConfig,
    cluster: Option<ExecAuthCluster>,
    reason: ObtainReason,
) -> Result<Credential> {
    let program = exec.command.as_deref();
    let program = program.context("the user's exec section names no command")?;
    let name = format!("the credential plugin {program}");
    let has_terminal = reason != ObtainReason::UnattendedRenewal && std::io::stdin().is_terminal();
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
    let mut command = Command::new(super::kuberc::permitted_program(program)?);
    command
        .args(exec.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    if !interactive {
        command.stdin(Stdio::null());
    }
    if reason == ObtainReason::UnattendedRenewal {
        // The reader of stderr may have gone with the command, and SIGPIPE would end the plugin.
        command.stderr(Stdio::null());
    }
    let is_in_foreground = interactive || reason == ObtainReason::Startup;
    if !is_in_foreground {
        // Ctrl-C must not end the plugin, because the undoing that it starts needs this renewal.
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
    let limit = if is_in_foreground {
        Duration::MAX
    } else {
        BACKGROUND_TIMEOUT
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
    let source = CredentialSource::Plugin {
        had_terminal: interactive,
    };
    Ok(Credential {
        source,
        ..credential
    })
}

/// Reads an ExecCredential. client-go takes it as JSON or as YAML.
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
