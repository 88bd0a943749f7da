//! Child processes whose output can be waited for, and which end with the test.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal, kill_process};

use super::{BINARY, PATIENCE, poll};

/// The binary, with none of the environment's settings and no way to a real cluster.
pub fn webhook_tap() -> Command {
    let mut command = Command::new(BINARY);
    command
        .env_clear()
        .env("KUBECONFIG", "/nonexistent")
        .env(
            "WEBHOOK_TAP_CAPTURE_KEY",
            "a key that keeps the tests out of the user's home",
        )
        .env("PATH", std::env::var_os("PATH").unwrap());
    command
}

#[derive(Clone, Default)]
pub struct Output(Arc<Mutex<String>>);

impl Output {
    pub fn text(&self) -> String {
        self.0.lock().unwrap().clone()
    }

    pub fn gather(&self, stream: impl Read + Send + 'static) -> JoinHandle<()> {
        let output = self.clone();
        std::thread::spawn(move || {
            for line in BufReader::new(stream).split(b'\n').map_while(Result::ok) {
                *output.0.lock().unwrap() += &(String::from_utf8_lossy(&line) + "\n");
            }
        })
    }

    /// The rest of the first line that holds `marker`.
    #[track_caller]
    pub fn wait_for(&self, marker: &str) -> String {
        let rest = || {
            Some(
                self.text()
                    .split_once(marker)?
                    .1
                    .lines()
                    .next()
                    .unwrap_or_default()
                    .to_owned(),
            )
        };
        poll(PATIENCE, rest)
            .unwrap_or_else(|| panic!("{marker:?} never appeared in:\n{}", self.text()))
    }
}

pub struct Process {
    child: Child,
    readers: Vec<JoinHandle<()>>,
    pub stdout: Output,
    pub stderr: Output,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self::start_with(command.stdin(Stdio::null()).stdout(Stdio::piped()))
    }

    /// Leaves stdin and stdout as the command has them.
    pub fn start_with(command: &mut Command) -> Self {
        let spawned = command.stderr(Stdio::piped()).spawn();
        let mut child = spawned
            .unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        let (stdout, stderr) = (Output::default(), Output::default());
        let readers = [
            child.stdout.take().map(|out| stdout.gather(out)),
            child.stderr.take().map(|out| stderr.gather(out)),
        ];
        Self {
            child,
            readers: readers.into_iter().flatten().collect(),
            stdout,
            stderr,
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        let status = poll(PATIENCE, || self.child.try_wait().unwrap());
        let status = status.unwrap_or_else(|| panic!("it did not exit:\n{}", self.stderr.text()));
        self.readers
            .drain(..)
            .for_each(|reader| reader.join().unwrap());
        status.code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs a command that must succeed, and returns its stdout.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success(),
        "{command:?} failed:\n{stdout}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    stdout
}
