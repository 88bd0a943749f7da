//! The pipes between a command and its janitor process.
//!
//! The command keeps writing lines, each empty or with its credentials if they have changed.
//! So the janitor knows a frozen command from an apiserver that is away, and needs no login.

use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, Command};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::session::undo_record::{Kind, Undo};
use crate::cluster::Cluster;

const BEAT: Duration = Duration::from_millis(200);
const DISMISSAL_TIMEOUT: Duration = Duration::from_secs(1);
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// The command has restored and cleaned up.
const DISMISSED: &str = "done";

/// The command's end.
pub struct JanitorProcess {
    dismissed: CancellationToken,
    told: CancellationToken,
    listening: JoinHandle<()>,
    reason: Arc<OnceLock<String>>,
}

impl JanitorProcess {
    pub async fn start(cluster: &Cluster, undo: &Undo) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "janitor",
            "--record",
            &undo.record_name(),
            "--session",
            &undo.session,
        ]);
        // A trace exports the chain and nothing else.
        command.envs((undo.kind == Kind::Trace).then_some(("OTEL_SDK_DISABLED", "true")));
        // In a group of its own, so that what the terminal sends to ours does not reach it.
        command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = command.spawn()?;
        let (input, output) = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .context("it has no pipes")?;
        let (dismissed, told) = (CancellationToken::new(), CancellationToken::new());
        let (beating, done) = (
            beat(cluster.clone(), input, dismissed.clone()),
            told.clone(),
        );
        tokio::spawn(async move {
            let _ = beating.await;
            done.cancel();
        });
        let mut lines = BufReader::new(output).lines();
        timeout(START_TIMEOUT, lines.next_line())
            .await??
            .context("it exited")?;
        let reason = Arc::new(OnceLock::new());
        let heard = reason.clone();
        let listening = tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                heard.get_or_init(|| line);
            }
            let _ = child.wait().await;
        });
        Ok(Self {
            dismissed,
            told,
            listening,
            reason,
        })
    }

    pub fn is_running(&self) -> bool {
        !self.listening.is_finished()
    }

    /// Why it restored, if that was its own decision.
    pub fn reason(&self) -> Option<&str> {
        self.reason.get().map(String::as_str)
    }

    /// It is not killed, since it may be in the middle of a write. Undismissed, it takes over when we exit.
    pub async fn dismiss(&self) {
        self.dismissed.cancel();
        let _ = timeout(DISMISSAL_TIMEOUT, self.told.cancelled()).await;
    }
}

async fn beat(
    cluster: Cluster,
    mut pipe: ChildStdin,
    dismissed: CancellationToken,
) -> std::io::Result<()> {
    let mut sent = String::new();
    while !dismissed.is_cancelled() {
        let handover = cluster.handover();
        let news = if handover == sent { "" } else { &handover };
        pipe.write_all(format!("{news}\n").as_bytes()).await?;
        sent = handover;
        dismissed.run_until_cancelled(sleep(BEAT)).await;
    }
    pipe.write_all(format!("{DISMISSED}\n").as_bytes()).await
}

/// What the janitor knows of the command.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    HeardAt(Instant),
    Gone,
    Dismissed,
}

/// The janitor's end, on its stdin.
pub async fn listen() -> Result<(Cluster, watch::Receiver<Sign>)> {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    let first = lines
        .next_line()
        .await?
        .context("only `attach` and `bypass` start a janitor")?;
    let cluster = Cluster::from_handover(&first).await?;
    let (signs, receiver) = watch::channel(Sign::HeardAt(Instant::now()));
    let renewed = cluster.clone();
    tokio::spawn(async move {
        while let Ok(Some(line)) = lines.next_line().await {
            match line.as_str() {
                DISMISSED => return signs.send_replace(Sign::Dismissed),
                "" => {}
                handover => renewed.take_over(handover),
            }
            signs.send_replace(Sign::HeardAt(Instant::now()));
        }
        signs.send_replace(Sign::Gone)
    });
    Ok((cluster, receiver))
}
