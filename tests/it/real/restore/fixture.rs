//! One webhook behind a relay of its own, and the commands that are run on it.

use std::io::PipeWriter;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::apiserver::Apiserver;
use crate::support::process::{Process, run};
use crate::support::registered_webhook::{CONFIGURATIONS, RegisteredWebhook, by_own_url, status};
use crate::support::relay::{Relay, RelayedRequest};
use crate::support::{PATIENCE, poll, wait_until};

/// Runs until its input ends, and says so each time that it gets SIGINT.
const WAITING_COMMAND: &str = "
import os, signal, sys
signal.signal(signal.SIGINT, lambda *_: os.write(1, b'got SIGINT\\n'))
os.write(1, b'started\\n')
sys.stdin.read()
sys.exit(7)";
/// The exit code of the command that is run under a bypass.
pub const CHILD_EXIT_CODE: Option<i32> = Some(7);

/// The commands that begin a session.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SessionCommand {
    Attach,
    AttachCopy,
    Bypass,
}

pub const COMMANDS: [SessionCommand; 3] = [
    SessionCommand::Attach,
    SessionCommand::AttachCopy,
    SessionCommand::Bypass,
];

/// A registered webhook, and the relay through which its sessions reach the apiserver.
pub struct RelayedWebhook<'a> {
    pub name: String,
    pub registered: RegisteredWebhook<'a>,
    pub relay: Relay,
}

impl<'a> RelayedWebhook<'a> {
    pub fn new(apiserver: &'a Apiserver, name: &str) -> Self {
        let name = name.to_lowercase();
        Self {
            registered: by_own_url(apiserver, &name),
            relay: Relay::start(apiserver),
            name,
        }
    }

    pub fn webhook(&self) -> String {
        format!("{}.example.com", self.name)
    }

    pub fn path(&self) -> String {
        format!("{CONFIGURATIONS}/{}", self.name)
    }

    /// Chooses the requests for the webhook's own configuration.
    pub fn configuration(&self) -> impl Fn(&RelayedRequest) -> bool + Send + use<> {
        let path = self.path();
        move |seen| seen.path.split('?').next() == Some(&path)
    }

    /// Starts the command in a process group of its own, as a shell does.
    pub fn launch(&self, kind: SessionCommand) -> RunningSession {
        let webhook = self.webhook();
        let attach = format!("attach {webhook} --local 127.0.0.1:0");
        let mut command = self.relay.webhook_tap(&match kind {
            SessionCommand::Attach => attach,
            SessionCommand::AttachCopy => format!("{attach} --via copy"),
            SessionCommand::Bypass => format!("bypass {webhook} -- python3 -S -c"),
        });
        if kind == SessionCommand::Bypass {
            command.arg(WAITING_COMMAND);
        }
        let (stdin, input) = std::io::pipe().unwrap();
        command.process_group(0).stdin(stdin).stdout(Stdio::piped());
        RunningSession {
            kind,
            process: Process::start_with(&mut command),
            input: Some(input),
            janitor: None,
        }
    }

    /// Starts the command, and waits until its change is in force.
    #[track_caller]
    pub fn begin(&self, kind: SessionCommand) -> RunningSession {
        let mut session = self.launch(kind);
        assert!(session.wait_until_begun(), "{}", session.stderr());
        assert!(self.is_changed());
        session
    }

    /// Runs `detach` as from another machine, which the relay's faults do not touch.
    #[track_caller]
    pub fn detach(&self) {
        let arguments = format!("detach {}", self.webhook());
        run(&mut self.registered.apiserver.webhook_tap(&arguments));
    }

    /// The states in which `status` lists the webhook.
    pub fn states(&self) -> Vec<Value> {
        let all = status(self.registered.apiserver).into_iter();
        all.filter(|entry| entry["webhook"] == self.webhook())
            .map(|entry| entry["state"].clone())
            .collect()
    }

    pub fn is_changed(&self) -> bool {
        self.registered.entry() != self.registered.original
    }

    /// The change itself, and the names of the webhook's records and copies.
    pub fn leftovers(&self) -> Vec<String> {
        let all = self.registered.apiserver.get(CONFIGURATIONS);
        let leftover = |object: &Value| {
            let name = object["metadata"]["name"].as_str().unwrap();
            let entry = &object["webhooks"][0];
            if name == self.name {
                let webhooks = object["webhooks"].to_string();
                let is_changed =
                    *entry != self.registered.original || webhooks.contains("webhook-tap");
                return is_changed.then_some(webhooks);
            }
            let annotations = object["metadata"]["annotations"].to_string();
            let is_record = annotations.contains(&format!("\\\"{}", self.webhook()));
            let is_copy = name.starts_with(&format!("{}--", self.name));
            (is_record || is_copy).then(|| name.to_owned())
        };
        let objects = all["items"].as_array().unwrap();
        objects.iter().filter_map(leftover).collect()
    }

    /// Whether the configuration mentions us anywhere, even where that has no effect.
    pub fn has_marks(&self) -> bool {
        self.registered
            .apiserver
            .get(&self.path())
            .to_string()
            .contains("webhook-tap")
    }

    /// Whether nothing is left. It pauses first, since many tests that poll it would slow the
    /// apiserver.
    pub fn is_undone(&self) -> bool {
        std::thread::sleep(Duration::from_millis(400));
        self.leftovers().is_empty()
    }

    #[track_caller]
    pub fn wait_until_undone(&self) {
        poll(PATIENCE, || self.is_undone().then_some(()));
        assert_eq!(self.leftovers(), [""; 0], "{}", self.name);
        wait_until("no annotation or manager of ours is left", || {
            !self.has_marks()
        });
    }
}

/// The processes of one session: its command, and its janitor once that has been found.
pub struct RunningSession {
    pub kind: SessionCommand,
    pub process: Process,
    input: Option<PipeWriter>,
    /// With its command line, which tells it from a later process with that id.
    janitor: Option<(Pid, Vec<u8>)>,
}

fn command_line(pid: Pid) -> Vec<u8> {
    std::fs::read(format!("/proc/{}/cmdline", pid.as_raw_nonzero())).unwrap_or_default()
}

impl RunningSession {
    pub fn stderr(&self) -> String {
        self.process.stderr.text()
    }

    /// Waits until the janitor process exists. Returns false if the command exited first.
    pub fn wait_for_janitor(&mut self) -> bool {
        wait_until("there is a janitor", || {
            self.janitor = self.janitor.take().or_else(|| self.find_janitor());
            self.janitor.is_some() || !self.process.is_running()
        });
        self.janitor.is_some()
    }

    fn find_janitor(&self) -> Option<(Pid, Vec<u8>)> {
        let parent = self.process.pid().as_raw_nonzero().to_string();
        let children = Command::new("pgrep").args(["-P", &parent]).output();
        String::from_utf8_lossy(&children.unwrap().stdout)
            .lines()
            .filter_map(|line| Pid::from_raw(line.parse().ok()?))
            .map(|pid| (pid, command_line(pid)))
            .find(|(_, line)| line.split(|byte| *byte == 0).any(|word| word == b"janitor"))
    }

    pub fn has_begun(&self) -> bool {
        self.stderr().contains("attached until") || self.process.stdout.text().contains("started")
    }

    /// Waits until the change is in force. Returns false if the command exited first.
    pub fn wait_until_begun(&mut self) -> bool {
        self.wait_for_janitor();
        let ended = poll(PATIENCE, || {
            (self.has_begun() || !self.process.is_running()).then_some(())
        });
        ended.is_some() && self.has_begun()
    }

    pub fn has_janitor(&self) -> bool {
        let janitor = self.janitor.as_ref();
        janitor.is_some_and(|(pid, line)| command_line(*pid) == *line)
    }

    pub fn signal_janitor(&self, signal: Signal) {
        if let Some((pid, _)) = &self.janitor
            && self.has_janitor()
        {
            let _ = kill_process(*pid, signal);
        }
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.process.is_running() {
            self.process.signal(signal);
        }
    }

    pub fn kill_both(&mut self) {
        self.signal(Signal::STOP);
        self.signal_janitor(Signal::KILL);
        self.signal(Signal::KILL);
    }

    /// Ends the session in the ordinary way: by Ctrl-C for an attach, and by the end of its command
    /// for a bypass.
    pub fn ask_to_end(&mut self) {
        self.input = None;
        if self.kind != SessionCommand::Bypass {
            self.signal(Signal::INT);
        }
    }

    #[track_caller]
    pub fn end(&mut self) -> Option<i32> {
        self.ask_to_end();
        self.process.exit_code()
    }
}

impl Drop for RunningSession {
    /// Without its relay, the janitor would keep trying for a day.
    fn drop(&mut self) {
        self.kill_both();
        if std::thread::panicking() {
            eprintln!("{:?} said:\n{}", self.kind, self.stderr());
        }
    }
}
