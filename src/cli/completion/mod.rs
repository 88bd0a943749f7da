//! Tab completion. The shells' scripts and kubectl ask the binary, and get the answer in the form
//! that kubectl defines: a choice a line, with its help after a tab, and then a directive.

mod line;
mod names;

use std::ffi::OsString;
use std::io::{Read, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Arg, ValueHint};
use clap_complete::Shell;
use clap_complete::engine::{ArgValueCompleter, CompletionCandidate};

use super::{started_as, whole_command};
use crate::output::print;
use crate::util::text::lossy;
use line::TypedLine;

const PROGRAM: &str = "webhook-tap";
/// Tags of the candidates that stand for values which clap does not know.
const WEBHOOKS: &str = "webhooks";
const FILES: &str = "files";

/// `webhook-tap completions`
pub async fn print_script(shell: Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    match shell {
        Shell::Bash => script.extend(include_bytes!("webhook-tap.bash")),
        Shell::Fish => script.extend(include_bytes!("webhook-tap.fish")),
        Shell::Zsh => script.extend(include_bytes!("webhook-tap.zsh")),
        other => clap_complete::generate(other, &mut whole_command(), PROGRAM, &mut script),
    }
    print(script).await?;
    Ok(ExitCode::SUCCESS)
}

/// Answers, if the process was started to complete a word. A failure is an empty answer, since a
/// message would land in the middle of what is being typed.
pub fn answer_if_asked() -> Option<ExitCode> {
    let arguments = std::env::args_os().skip(1);
    let arguments: Vec<_> = arguments
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    let answer = match arguments.first().map(String::as_str) {
        _ if started_as("kubectl_complete-webhook_tap") => {
            TypedLine::ending_with(arguments).map(answer)
        }
        // By stdin, since the line may hold a token.
        Some("__complete") => TypedLine::split(&stdin()).map(answer),
        Some(names::CHILD_ARGUMENT) => names::fetch(&stdin()).ok(),
        _ => return None,
    };
    let _ = std::io::stdout().write_all(answer.unwrap_or_default().as_bytes());
    Some(ExitCode::SUCCESS)
}

fn stdin() -> String {
    let mut bytes = Vec::new();
    let _ = std::io::stdin().read_to_end(&mut bytes);
    lossy(&bytes).into_owned()
}

/// The choices, and kubectl's directive: 0 lets the shell offer files, and 4 does not.
fn answer(line: TypedLine) -> String {
    let choices = match expected(&line) {
        // The shell knows best how to list and quote them.
        ExpectedWord::Files => return ":0\n".into(),
        ExpectedWord::Webhooks => names::ask_cluster(&line).unwrap_or_default(),
        ExpectedWord::OneOf(choices) => choices.iter().map(|one| format!("{one}\n")).collect(),
    };
    format!("{choices}:4\n")
}

/// What may stand at the cursor.
#[derive(Debug, PartialEq)]
enum ExpectedWord {
    Files,
    Webhooks,
    OneOf(Vec<String>),
}

fn expected(line: &TypedLine) -> ExpectedWord {
    if line.before.iter().any(|word| word == "--") {
        return ExpectedWord::Files;
    }
    let words: Vec<_> = line.up_to(&line.current).map(OsString::from).collect();
    let (index, mut command) = (words.len() - 1, with_placeholders(whole_command()));
    let mut found =
        clap_complete::engine::complete(&mut command, words, index, None).unwrap_or_default();
    found.retain(|candidate| !candidate.is_hide_set());

    // Flags are offered once a dash is typed, or if nothing else can follow.
    let (flags, values): (Vec<_>, Vec<_>) = found
        .iter()
        .partition(|candidate| candidate.get_value().as_encoded_bytes().starts_with(b"-"));
    let wants_flag = line.current.starts_with('-') || values.is_empty();
    let offered = if wants_flag { flags } else { values };
    let has_tag = |tag: &str| {
        let mut tags = offered.iter().filter_map(|candidate| candidate.get_tag());
        tags.any(|one| one.to_string() == tag)
    };
    if has_tag(WEBHOOKS) {
        ExpectedWord::Webhooks
    } else if has_tag(FILES) {
        ExpectedWord::Files
    } else {
        ExpectedWord::OneOf(offered.iter().map(|one| choice(one, line)).collect())
    }
}

/// One line of the answer: the value, and its help after a tab.
fn choice(candidate: &CompletionCandidate, line: &TypedLine) -> String {
    let word = candidate.get_value().to_string_lossy();
    let value = word.strip_prefix(line.flag_and_value().0).unwrap_or(&word);
    let help = candidate.get_help().map(ToString::to_string);
    match help.as_deref().and_then(|help| help.lines().next()) {
        Some(help) => format!("{value}\t{help}"),
        None => value.into(),
    }
}

/// Tags each argument that the help calls WEBHOOK or FILE, in every command, so that it is
/// completed as one.
fn with_placeholders(command: clap::Command) -> clap::Command {
    let with_placeholder = |arg: Arg| {
        let names = arg.get_value_names().unwrap_or_default();
        let is_called = |name| {
            names
                .iter()
                .any(|one| one.split('|').any(|one| one == name))
        };
        let tag = if is_called("WEBHOOK") {
            WEBHOOKS
        } else if is_called("FILE") || arg.get_value_hint() == ValueHint::AnyPath {
            FILES
        } else {
            return arg;
        };
        arg.add(ArgValueCompleter::new(move |_: &std::ffi::OsStr| {
            vec![CompletionCandidate::new("").tag(Some(tag.into()))]
        }))
    };
    command
        .mut_args(with_placeholder)
        .mut_subcommands(with_placeholders)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expected_after(text: &str) -> ExpectedWord {
        expected(&TypedLine::split(&format!("webhook-tap {text}\0")).unwrap())
    }

    #[test]
    fn each_place_expects_what_its_help_names() {
        for text in [
            "attach ",
            "attach --ttl 5m pol",
            "-v check ",
            "bypass a.example.com ",
            "bench ",
            "replay calls --to ",
            "replay calls --to=p",
        ] {
            assert_eq!(expected_after(text), ExpectedWord::Webhooks, "{text}");
        }
        for text in [
            "report ",
            "replay ",
            "inject -f ",
            "check --kubeconfig=",
            "bypass a -- ",
        ] {
            assert_eq!(expected_after(text), ExpectedWord::Files, "{text}");
        }
    }

    #[test]
    fn commands_flags_and_values_come_from_the_help() {
        for (text, words) in [
            ("att", "attach"),
            ("jan", ""),
            ("attach --dry", "--dry-run"),
            ("report --ht", "--html"),
            ("attach --ttl ", ""),
            ("check -o ", "text json"),
            ("check --output=j", "json"),
            ("completions z", "zsh"),
            ("never-released --dry", ""),
        ] {
            let ExpectedWord::OneOf(choices) = expected_after(text) else {
                panic!("{text} has no list of choices");
            };
            let values = choices.iter().filter_map(|one| one.split('\t').next());
            assert_eq!(values.collect::<Vec<_>>().join(" "), words, "{text}");
        }
    }
}
