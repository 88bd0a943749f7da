//! Commands, flags, their values, and variables.

use std::collections::BTreeSet;

use super::{assert_kept, released, with_and_without};
use crate::support::process::{Process, run, webhook_tap};
use crate::support::proxy::Proxy;
use crate::support::webhook::refusing_port;
use crate::support::{problems_in, wait_until};

/// `--help` is acted on only once everything before it has been accepted, and nothing runs.
fn parse(line: &str) -> Result<(), String> {
    let mut command = webhook_tap();
    command.args(line.split_whitespace()).arg("--help");
    let output = command.output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(format!(
            "{line}: {}",
            String::from_utf8_lossy(&output.stderr)
        ))
    }
}

#[test]
fn every_command_flag_and_value_is_accepted() {
    let lines = released("command lines");
    let problems = problems_in(&lines, |line| parse(line));
    assert!(problems.is_empty(), "{problems}");

    let first_words = lines.iter().filter_map(|line| line.split(' ').next());
    let commands: BTreeSet<_> = first_words.filter(|word| !word.starts_with('-')).collect();
    let unknown_flags = commands
        .iter()
        .map(|name| format!("{name} --never-released"));
    let others = ["never-released", "attach --via never-released"].map(String::from);
    for control in unknown_flags.chain(others) {
        assert!(parse(&control).is_err(), "{control} was accepted");
    }
}

#[test]
fn every_variable_still_sets_its_flag() {
    let variables_of = |command: &str| -> Vec<String> {
        let help = run(webhook_tap().args([command, "--help"]));
        let mentions = help.split("[env:").skip(1);
        let names = mentions.filter_map(|rest| rest.trim_start().split(['=', ']']).next());
        names.map(|name| format!("{command} {name}")).collect()
    };
    let commands = ["proxy", "inject", "attach", "bench"];
    assert_kept(
        "variables of flags",
        commands.into_iter().flat_map(variables_of),
    );
}

/// Whether the proxy starts, and what it says of its `OTEL_*` variables.
fn start_with(variables: &[&str]) -> (bool, Vec<String>) {
    let (_socket, port) = refusing_port();
    let nowhere = format!("127.0.0.1:{port}");
    let mut builder = Proxy::to(&format!("https://{nowhere}"));
    for variable in variables {
        let (name, value) = variable.split_once('=').unwrap();
        builder = builder.env(name, &value.replace("ADDRESS", &nowhere));
    }
    let mut proxy = Process::start(&mut builder.command);
    wait_until("it listens or exits", || {
        proxy.stderr.text().contains("listening on") || !proxy.is_running()
    });
    let said = proxy.stderr.text();
    let warnings = said.lines().filter(|line| line.contains("OTEL_"));
    (proxy.is_running(), warnings.map(String::from).collect())
}

#[test]
fn every_variable_that_help_does_not_show_is_read() {
    let problems = problems_in(&released("variables that decide the start"), |line| {
        let [with, without] = with_and_without(line).map(|all| start_with(&all));
        if with == without {
            Err(format!("the first makes no difference: {line}"))
        } else {
            Ok(())
        }
    });
    assert!(problems.is_empty(), "{problems}");
}
