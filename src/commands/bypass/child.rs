//! The user's command. It gets each signal once, and all the time that it wants to act on it.

use std::ffi::OsString;
use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tokio::time::timeout;

const WITNESS_TIMEOUT: Duration = Duration::from_millis(500);

/// A process that dies of whatever is sent to our whole group, as Ctrl-C is. The command is in
/// that group too, and a second signal would cut its clean stop short.
fn witness() -> Option<Child> {
    let mut command = Command::new("cat");
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command.kill_on_drop(true).spawn().ok()
}

async fn has_died(witness: &mut Child) -> bool {
    // Waiting would close its input, and so end it.
    let input = witness.stdin.take();
    let has_died = timeout(WITNESS_TIMEOUT, witness.wait()).await.is_ok();
    witness.stdin = input;
    has_died
}

pub fn spawn(
    program: &OsString,
    arguments: &[OsString],
) -> io::Result<JoinHandle<io::Result<ExitStatus>>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut group_witness = witness();
    let mut child = Command::new(program).args(arguments).spawn()?;
    Ok(tokio::spawn(async move {
        loop {
            let received = tokio::select! {
                status = child.wait() => return status,
                _ = interrupt.recv() => Signal::INT,
                _ = terminate.recv() => Signal::TERM,
                _ = hang_up.recv() => Signal::HUP,
            };
            if let Some(process) = &mut group_witness
                && has_died(process).await
            {
                group_witness = witness();
            } else if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
                let _ = kill_process(pid, received);
            }
        }
    }))
}
