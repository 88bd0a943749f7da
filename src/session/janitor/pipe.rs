//! The pipes between a command and its janitor process.
//!
//! The command keeps writing lines, each empty or with its credentials if they have changed. So the
//! janitor can tell a frozen command from an apiserver that is away, and needs no login of its own.

use std::io::Write;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, Command};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::cluster::Cluster;
use crate::session::undo_record::{SessionKind, UndoPlan};

/// The pause between two lines from the command.
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(200);
/// How long the command waits to write its last line.
const DISMISSAL_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the command waits for the janitor's first line.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// The command's last line, once it has restored and cleaned up.
const FINISHED_LINE: &str = "done";
/// The janitor's first line, once it has the credentials and handles signals.
const READY_LINE: &str = "ready";
/// The janitor's line for a restore that it began because the command was silent.
const SILENCE_LINE: &str = "silent";

/// The janitor process, as the command that started it sees it.
pub struct JanitorProcess {
    /// Cancelled to make the writing task send its last line.
    dismissed: CancellationToken,
    /// Cancelled when the writing task has ended.
    input_closed: CancellationToken,
    /// The task that reads the janitor's output. It ends when the process does.
    reader: JoinHandle<()>,
    found_command_silent: Arc<AtomicBool>,
}

impl JanitorProcess {
    /// Starts the process, and waits until it is ready.
    pub async fn start(cluster: &Cluster, undo: &UndoPlan) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "janitor",
            "--record",
            &undo.record_name(),
            "--session",
            &undo.session,
        ]);
        if undo.kind == SessionKind::Trace {
            // A trace exports the admission chain and nothing else.
            command.env("OTEL_SDK_DISABLED", "true");
        }
        // In a process group of its own, it does not get what the terminal sends to ours.
        command.process_group(0);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = command.spawn()?;
        let input = child.stdin.take().context("it has no stdin")?;
        let output = child.stdout.take().context("it has no stdout")?;

        let dismissed = CancellationToken::new();
        let input_closed = CancellationToken::new();
        let writing = write_keepalives(cluster.clone(), input, dismissed.clone());
        let closed = input_closed.clone();
        tokio::spawn(async move {
            let _ = writing.await;
            closed.cancel();
        });

        let mut lines = BufReader::new(output).lines();
        timeout(START_TIMEOUT, lines.next_line())
            .await??
            .context("it exited")?;
        let found_command_silent = Arc::new(AtomicBool::new(false));
        let flag = found_command_silent.clone();
        let reader = tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                flag.fetch_or(line == SILENCE_LINE, SeqCst);
            }
            let _ = child.wait().await;
        });
        Ok(Self {
            dismissed,
            input_closed,
            reader,
            found_command_silent,
        })
    }

    pub fn is_running(&self) -> bool {
        !self.reader.is_finished()
    }

    /// Whether it has begun to restore because this command had stopped responding.
    pub fn found_command_silent(&self) -> bool {
        self.found_command_silent.load(SeqCst)
    }

    /// Tells it that nothing is left to undo. Otherwise it takes over when this command exits.
    /// It is not killed, since it may be in the middle of a write.
    pub async fn dismiss(&self) {
        self.dismissed.cancel();
        let _ = timeout(DISMISSAL_TIMEOUT, self.input_closed.cancelled()).await;
    }
}

async fn write_keepalives(
    cluster: Cluster,
    mut pipe: ChildStdin,
    dismissed: CancellationToken,
) -> std::io::Result<()> {
    let mut sent = String::new();
    while !dismissed.is_cancelled() {
        let credentials = cluster.handover();
        let line = if credentials == sent {
            ""
        } else {
            &credentials
        };
        pipe.write_all(format!("{line}\n").as_bytes()).await?;
        sent = credentials;
        dismissed
            .run_until_cancelled(sleep(KEEPALIVE_INTERVAL))
            .await;
    }
    pipe.write_all(format!("{FINISHED_LINE}\n").as_bytes())
        .await
}

/// What a janitor process knows of its command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CommandStatus {
    /// The pipe is open, and its last line came at this time.
    HeardAt(Instant),
    /// The pipe closed without a last line, so something may be left to undo.
    Exited,
    /// The command has restored and cleaned up.
    Finished,
}

/// The janitor's end of the pipes: its own stdin and stdout.
pub struct CommandPipe(watch::Receiver<CommandStatus>);

impl CommandPipe {
    /// Connects with the credentials that the command sends, keeps them up to date, and tells the
    /// command that the janitor is ready.
    pub async fn open() -> Result<(Cluster, Self)> {
        let mut lines = BufReader::new(tokio::io::stdin()).lines();
        let first = lines.next_line().await?;
        let first = first.context("only `attach`, `bypass` and `trace` start a janitor")?;
        let cluster = Cluster::from_handover(&first).await?;
        let (status, receiver) = watch::channel(CommandStatus::HeardAt(Instant::now()));
        let renewed = cluster.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                match line.as_str() {
                    FINISHED_LINE => return status.send_replace(CommandStatus::Finished),
                    "" => {}
                    credentials => renewed.accept_renewal(credentials),
                }
                status.send_replace(CommandStatus::HeardAt(Instant::now()));
            }
            status.send_replace(CommandStatus::Exited)
        });
        write_to_command(READY_LINE);
        Ok((cluster, Self(receiver)))
    }

    pub(super) fn status(&self) -> CommandStatus {
        *self.0.borrow()
    }

    /// Waits until the command has exited or finished.
    pub(super) async fn until_closed(&self) {
        let is_closed = |status: &CommandStatus| !matches!(status, CommandStatus::HeardAt(_));
        let _ = self.0.clone().wait_for(is_closed).await;
    }

    /// Tells the command, for when it wakes, that its silence made the janitor restore.
    pub(super) fn report_silence(&self) {
        write_to_command(SILENCE_LINE);
    }
}

/// Writes a line to stdout. It is no error if the command is no longer there to read it.
fn write_to_command(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
