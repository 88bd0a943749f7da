//! Running a script in a container of ours.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use kube::client::UpgradeConnectionError::ProtocolSwitch;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use crate::cluster::{Cluster, HasMetadata};
use crate::pods::spec::CONTAINER;
use crate::util::text::{capped, lossy, printable};

/// How often a script is tried while the connection fails.
const ATTEMPTS: usize = 3;
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// What a script that ran to its end printed.
struct ScriptOutput {
    /// Why it failed, in the container runtime's words.
    failure: Option<String>,
    stdout: String,
    stderr: String,
}

/// Runs a script with this input, and returns what it prints. It is run again if the connection
/// fails.
pub async fn shell(cluster: &Cluster, pod: &Pod, script: &str, input: &[u8]) -> Result<String> {
    let mut result = attempt(cluster, pod, script, input).await;
    for _ in 1..ATTEMPTS {
        let Err(error) = &result else { break };
        tracing::debug!("{error:#}; trying again");
        sleep(RETRY_DELAY).await;
        result = attempt(cluster, pod, script, input).await;
    }
    let output =
        result.map_err(|why| anyhow::anyhow!("{why:#}. With --image REF, no exec is needed"))?;
    let Some(failure) = output.failure else {
        return Ok(output.stdout);
    };
    let why = match output.stderr.trim() {
        "" => failure,
        printed => capped(printed, 500),
    };
    bail!(
        "{}. The base image needs sh, sleep, head, sha256sum, tar and gzip, \
         and must be able to run the binary; see --base-image and --binary",
        printable(&why)
    )
}

async fn attempt(cluster: &Cluster, pod: &Pod, script: &str, input: &[u8]) -> Result<ScriptOutput> {
    let params = AttachParams::default()
        .container(CONTAINER)
        .stdin(true)
        .max_stdin_buf_size(64 << 10);
    let pods = cluster.api::<Pod>(pod.namespace());
    let mut process = match pods.exec(pod.name(), ["sh", "-c", script], &params).await {
        Ok(process) => process,
        Err(kube::Error::Api(status)) => bail!("exec was refused: {}", status.message),
        Err(kube::Error::UpgradeConnection(ProtocolSwitch(code))) => bail!(
            "exec was refused with {code}, \
             as by an admission webhook, a policy or a proxy without WebSockets"
        ),
        Err(other) => bail!("exec failed: {}", crate::tls::root_cause(&other)),
    };
    let streams = process.stdin().zip(process.take_status());
    let (mut stdin, status) = streams.context("exec has no streams")?;
    let stdout = text_of(process.stdout());
    let stderr = text_of(process.stderr());
    // A script that ends early leaves the rest unread.
    let feed = async {
        let _ = stdin.write_all(input).await;
        std::future::pending().await
    };
    let (status, stdout, stderr) = tokio::select! {
        output = async { tokio::join!(status, stdout, stderr) } => output,
        never = feed => never,
    };
    let status = status.context("the exec connection was cut")?;
    let failure = match status.status.as_deref() {
        Some("Success") => None,
        _ => Some(status.message.unwrap_or_default()),
    };
    Ok(ScriptOutput {
        failure,
        stdout,
        stderr,
    })
}

async fn text_of(stream: Option<impl AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        let _ = stream.take(1 << 20).read_to_end(&mut bytes).await;
    }
    lossy(&bytes).into()
}
