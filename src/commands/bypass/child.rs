//! The user's command. It gets each signal once, and all the time that it wants to act on it.

use std::ffi::OsString;
use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tokio::time::timeout;

/// How long the detector is given to die of a signal that we have just received.
const DETECTOR_TIMEOUT: Duration = Duration::from_millis(500);

/// Starts a process that dies of any signal to our whole process group, such as Ctrl-C. The user's
/// command has then had that signal too, and a second would cut its clean stop short.
fn group_signal_detector() -> Option<Child> {
    let mut command = Command::new("cat");
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command.kill_on_drop(true).spawn().ok()
}

async fn has_died(detector: &mut Child) -> bool {
    // Waiting would close its input, and so end it.
    let input = detector.stdin.take();
    let has_died = timeout(DETECTOR_TIMEOUT, detector.wait()).await.is_ok();
    detector.stdin = input;
    has_died
}

/// Starts the command. The task that is returned passes signals on to it, and ends with it.
pub fn spawn(command: &[OsString]) -> Result<JoinHandle<io::Result<ExitStatus>>> {
    let (program, arguments) = command.split_first().context("no command was given")?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut detector = group_signal_detector();
    let mut child = Command::new(program)
        .args(arguments)
        .spawn()
        .map_err(|error| anyhow!("cannot run {program:?}: {error}; check its name and PATH"))?;
    Ok(tokio::spawn(async move {
        loop {
            let received = tokio::select! {
                status = child.wait() => return status,
                _ = interrupt.recv() => Signal::INT,
                _ = terminate.recv() => Signal::TERM,
                _ = hang_up.recv() => Signal::HUP,
            };
            if let Some(process) = &mut detector
                && has_died(process).await
            {
                detector = group_signal_detector();
            } else if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
                let _ = kill_process(pid, received);
            }
        }
    }))
}
