//! `--help`: the commands by job, and examples of each.

use std::fmt::Write;

use clap::Command;
use clap::builder::styling::Styles;

use crate::output::style_of;

/// The width of the help on a wide terminal, and in a pipe.
const MAX_WIDTH: usize = 110;
/// The columns before a command's description.
const NAME_COLUMN: usize = 15;

/// A command's name, and the arguments of each example.
type CommandExamples = (&'static str, &'static [&'static str]);

/// The headings of `--help`, each with its commands.
const JOBS: [(&str, &[CommandExamples]); 5] = [
    (
        "Find the cause",
        &[
            ("explain", &["apply.log", "-o json < apiserver.log"]),
            (
                "check",
                &[
                    "",
                    "policy.example.com --probe",
                    "-f app.yaml",
                    "policy --probe --wait 2m",
                ],
            ),
            (
                "trace",
                &[
                    "-f app.yaml",
                    "deployment/web -n shop",
                    "deployment/web --field /spec/containers/0/resources",
                    "pod/web-0",
                ],
            ),
            (
                "drill",
                &["", "policy.example.com", "-f chart.yaml --no-cluster"],
            ),
            ("top", &["", "--once --interval 30s -o json"]),
        ],
    ),
    (
        "Change a live webhook for a while",
        &[
            (
                "attach",
                &[
                    "policy.example.com",
                    "policy.example.com --failed --ttl 1h",
                    "policy.example.com --dry-run",
                ],
            ),
            (
                "bypass",
                &["policy.example.com --only-me -- kubectl apply -f fix.yaml"],
            ),
            ("status", &["", "-o json"]),
            ("detach", &["policy.example.com", "--all"]),
        ],
    ),
    (
        "Keep watching",
        &[
            (
                "inject",
                &[
                    "policy.example.com --apply",
                    "policy.example.com --remove --apply",
                    "-f webhook.yaml --kube-version 1.34",
                ],
            ),
            ("helm-plugin", &[""]),
            (
                "proxy",
                &["--tls-cert tls.crt --tls-key tls.key --upstream http://127.0.0.1:8080"],
            ),
            (
                "tail",
                &[
                    "policy.example.com --failed",
                    "policy.example.com --since 1h --no-follow > calls.jsonl",
                ],
            ),
            ("report", &["calls.jsonl", "calls.jsonl --html report.html"]),
        ],
    ),
    (
        "Develop a webhook",
        &[
            (
                "bench",
                &[
                    "https://localhost:9443/validate --ca ca.crt --rate 200",
                    "policy.example.com --sweep",
                ],
            ),
            (
                "test",
                &[
                    "https://localhost:9443/mutate --ca ca.crt",
                    "policy.example.com --junit results.xml",
                ],
            ),
            (
                "replay",
                &["capture.jsonl --to https://localhost:9443/mutate --ca ca.crt"],
            ),
        ],
    ),
    (
        "Get started",
        &[
            ("demo", &["", "--once -o json"]),
            (
                "completions",
                &["bash > ~/.local/share/bash-completion/completions/webhook-tap"],
            ),
            ("version", &["-o json"]),
        ],
    ),
];

fn example_lines((name, examples): &CommandExamples) -> impl Iterator<Item = String> {
    examples.iter().map(move |arguments| {
        let line = format!("webhook-tap {name} {arguments}");
        line.trim_end().to_owned()
    })
}

/// Gives the command its help. clap lists all commands under one heading, so the list is written
/// here.
pub fn by_job(mut command: Command) -> Command {
    let width = style_of(&std::io::stdout())
        .width
        .unwrap_or(MAX_WIDTH)
        .min(MAX_WIDTH);
    let styles = Styles::default();
    let (heading, literal) = (styles.get_header(), styles.get_literal());
    let mut list = String::new();
    for (job, commands) in JOBS {
        let _ = writeln!(list, "{heading}{job}:{heading:#}");
        for examples @ (name, _) in commands {
            let about = command.find_subcommand(name).and_then(Command::get_about);
            let about = about.map(ToString::to_string).unwrap_or_default();
            let about = textwrap::wrap(&about, width.saturating_sub(NAME_COLUMN))
                .join(&format!("\n{:NAME_COLUMN$}", ""));
            let _ = writeln!(
                list,
                "  {literal}{name:0$}{literal:#}{about}",
                NAME_COLUMN - 2
            );
            // The examples go in the template, where clap does not wrap them.
            let lines: String = example_lines(examples)
                .map(|line| format!("\n  {line}"))
                .collect();
            let template = format!(
                "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n\
                 {heading}Examples:{heading:#}{lines}\n\n{{all-args}}{{after-help}}"
            );
            command = command.mut_subcommand(name, |one| one.help_template(template));
        }
        list.push('\n');
    }
    command.help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n\
         {list}{heading}Options:{heading:#}\n{{options}}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::whole_command;

    #[test]
    fn every_command_has_a_job_and_examples_that_it_accepts() {
        let listed: Vec<_> = JOBS.iter().flat_map(|(_, commands)| *commands).collect();
        for command in whole_command()
            .get_subcommands()
            .filter(|command| !command.is_hide_set())
        {
            assert!(
                listed.iter().any(|(name, _)| *name == command.get_name()),
                "{}",
                command.get_name()
            );
        }
        for line in listed.into_iter().flat_map(example_lines) {
            let words = line
                .split(' ')
                .take_while(|word| !["|", "<", ">"].contains(word));
            whole_command()
                .try_get_matches_from(words)
                .unwrap_or_else(|error| panic!("{line}: {error}"));
        }
    }
}
