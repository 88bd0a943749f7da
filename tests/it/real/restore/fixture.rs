//! One webhook behind a relay of its own, and the commands that are run on it.

use std::io::PipeWriter;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::apiserver::Apiserver;
use crate::support::hooked::{CONFIGURATIONS, Hooked, by_own_url, status};
use crate::support::process::{Process, run};
use crate::support::relay::{Relay, Seen};
use crate::support::{PATIENCE, poll, wait_until};

/// Runs until its input ends, and says so each time that it gets SIGINT.
const WAITING_COMMAND: &str = "
import os, signal, sys
signal.signal(signal.SIGINT, lambda *_: os.write(1, b'got SIGINT\\n'))
os.write(1, b'started\\n')
sys.stdin.read()
sys.exit(7)";
pub const COMMANDS_EXIT_CODE: Option<i32> = Some(7);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Attach,
    AttachCopy,
    Bypass,
}

pub const WAYS: [Way; 3] = [Way::Attach, Way::AttachCopy, Way::Bypass];

pub struct Scene<'a> {
    pub name: String,
    pub hooked: Hooked<'a>,
    pub relay: Relay,
}

impl<'a> Scene<'a> {
    pub fn new(apiserver: &'a Apiserver, name: &str) -> Self {
        let name = name.to_lowercase();
        Self {
            hooked: by_own_url(apiserver, &name),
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
    pub fn configuration(&self) -> impl Fn(&Seen) -> bool + Send + use<> {
        let path = self.path();
        move |seen| seen.path.split('?').next() == Some(&path)
    }

    /// In a process group of its own, as a shell starts it.
    pub fn launch(&self, way: Way) -> Session {
        let webhook = self.webhook();
        let attach = format!("attach {webhook} --local 127.0.0.1:0");
        let mut command = self.relay.webhook_tap(&match way {
            Way::Attach => attach,
            Way::AttachCopy => format!("{attach} --via copy"),
            Way::Bypass => format!("bypass {webhook} -- python3 -S -c"),
        });
        command.args((way == Way::Bypass).then_some(WAITING_COMMAND));
        let (stdin, input) = std::io::pipe().unwrap();
        command.process_group(0).stdin(stdin).stdout(Stdio::piped());
        Session {
            way,
            process: Process::start_with(&mut command),
            input: Some(input),
            janitor: None,
        }
    }

    #[track_caller]
    pub fn begin(&self, way: Way) -> Session {
        let mut session = self.launch(way);
        assert!(session.wait_until_begun(), "{}", session.said());
        assert!(self.is_changed());
        session
    }

    /// As from another machine, which the relay's faults do not touch.
    #[track_caller]
    pub fn detach(&self) {
        let arguments = format!("detach {}", self.webhook());
        run(&mut self.hooked.apiserver.webhook_tap(&arguments));
    }

    /// The states in which `status` lists the webhook.
    pub fn states(&self) -> Vec<Value> {
        let all = status(self.hooked.apiserver).into_iter();
        all.filter(|entry| entry["webhook"] == self.webhook())
            .map(|entry| entry["state"].clone())
            .collect()
    }

    pub fn is_changed(&self) -> bool {
        self.hooked.entry() != self.hooked.original
    }

    /// The change itself, and the names of the webhook's records and copies.
    pub fn leftovers(&self) -> Vec<String> {
        let all = self.hooked.apiserver.get(CONFIGURATIONS);
        let leftover = |object: &Value| {
            let name = object["metadata"]["name"].as_str().unwrap();
            let entry = &object["webhooks"][0];
            if name == self.name {
                return (*entry != self.hooked.original).then(|| entry.to_string());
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
        self.hooked
            .apiserver
            .get(&self.path())
            .to_string()
            .contains("webhook-tap")
    }

    /// To be polled. It pauses, since many scenes that list everything would slow the apiserver.
    pub fn is_as_it_began(&self) -> bool {
        std::thread::sleep(Duration::from_millis(400));
        self.leftovers().is_empty()
    }

    #[track_caller]
    pub fn wait_until_as_it_began(&self) {
        poll(PATIENCE, || self.is_as_it_began().then_some(()));
        assert_eq!(self.leftovers(), [""; 0], "{}", self.name);
        wait_until("no annotation or manager of ours is left", || {
            !self.has_marks()
        });
    }
}

pub struct Session {
    pub way: Way,
    pub process: Process,
    input: Option<PipeWriter>,
    /// With its command line, which tells it from a later process with that id.
    janitor: Option<(Pid, Vec<u8>)>,
}

fn command_line(pid: Pid) -> Vec<u8> {
    std::fs::read(format!("/proc/{}/cmdline", pid.as_raw_nonzero())).unwrap_or_default()
}

impl Session {
    pub fn said(&self) -> String {
        self.process.stderr.text()
    }

    /// False if the command exited first.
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
        self.said().contains("attached until") || self.process.stdout.text().contains("started")
    }

    /// False if the command exited first.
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
        if let Some((pid, _)) = self.janitor.as_ref().filter(|_| self.has_janitor()) {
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

    /// In the ordinary way: Ctrl-C for an attach, and the end of its command for a bypass.
    pub fn ask_to_end(&mut self) {
        self.input = None;
        if self.way != Way::Bypass {
            self.signal(Signal::INT);
        }
    }

    #[track_caller]
    pub fn end(&mut self) -> Option<i32> {
        self.ask_to_end();
        self.process.exit_code()
    }
}

impl Drop for Session {
    /// Without its relay, the janitor would keep trying for a day.
    fn drop(&mut self) {
        self.kill_both();
        if std::thread::panicking() {
            eprintln!("{:?} said:\n{}", self.way, self.said());
        }
    }
}
