//! `webhook-tap explain`

use std::ffi::OsString;
use std::io::{IsTerminal, Read};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::explain::{Diagnosis, MOST_DIAGNOSES, diagnose, notes};
use crate::input;
use crate::output::stdout::Document;
use crate::util::text::{counted, decode, printable, printable_json};
use crate::util::units::show_size;

const MAX_TEXT: usize = 64 << 20;
const GIVE_LESS: &str = "give the part that matters, as with `tail -n 10000` or `grep -i webhook`";

#[derive(clap::Args)]
pub struct Args {
    /// The error, from kubectl, Helm, an event or a log, or the files that hold it. With none, or `-`, it is read from stdin
    text: Vec<OsString>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Document,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let text = read(&args.text)?;
    let errors = diagnose(&text);
    ensure!(
        errors.len() < MOST_DIAGNOSES,
        "the text reaches the limit of {MOST_DIAGNOSES} different errors; {GIVE_LESS}"
    );
    let notes = if errors.is_empty() {
        notes(&text)
    } else {
        Vec::new()
    };
    let document = match args.output {
        Document::Json => printable_json(&format!(
            "{:#}\n",
            json!({"errors": errors, "notes": notes})
        ))
        .into_owned(),
        Document::Text if errors.is_empty() => {
            let nothing = "This text holds no webhook error that is known. `webhook-tap check` looks at the cluster itself.";
            [nothing]
                .iter()
                .chain(&notes)
                .map(|line| format!("{line}\n"))
                .collect()
        }
        Document::Text => errors.iter().map(describe).collect::<Vec<_>>().join("\n"),
    };
    args.output.print(document).await?;
    Ok(ExitCode::SUCCESS)
}

fn read(words: &[OsString]) -> Result<String> {
    if !words.is_empty() && words != ["-"] {
        if words.iter().all(|word| names_a_file(Path::new(word))) {
            return read_files(words);
        }
        return Ok(words
            .iter()
            .map(|word| word.to_string_lossy())
            .collect::<Vec<_>>()
            .join(" "));
    }
    let stdin = std::io::stdin();
    if stdin.is_terminal() {
        ensure!(
            !words.is_empty(),
            "there is no error to explain. Give it in single quotes, pipe it in \
             (`kubectl apply -f FILE 2>&1 | webhook-tap explain`), or paste it into `webhook-tap explain -`"
        );
        eprintln!("Paste the error, then press Enter and Ctrl-D.");
    }
    read_text(stdin, "stdin", MAX_TEXT)
}

/// A mistyped name counts too: as text it would pass for a log without errors.
fn names_a_file(word: &Path) -> bool {
    let is_one_word = !word.to_string_lossy().contains([' ', '\n', ':']);
    let has_log_ending = ["log", "txt", "out", "json", "gz"]
        .iter()
        .any(|ending| word.extension() == Some(ending.as_ref()));
    word.exists()
        || (is_one_word && (has_log_ending || word.is_absolute() || word.starts_with(".")))
}

fn read_files(paths: &[OsString]) -> Result<String> {
    let mut text = String::new();
    for path in paths.iter().map(Path::new) {
        let name = path.display().to_string();
        let file = input::open(path).with_context(|| format!("cannot read {name}"))?;
        text += &read_text(file, &name, MAX_TEXT.saturating_sub(text.len()))?;
        text.push('\n');
    }
    Ok(text)
}

fn read_text(source: impl Read + 'static, name: &str, most: usize) -> Result<String> {
    let bytes = input::unpacked(source).and_then(|text| input::at_most(text, most));
    let bytes = bytes
        .with_context(|| format!("cannot read {name}"))?
        .with_context(|| {
            let limit = show_size(MAX_TEXT as u64);
            format!("the text is over the limit of {limit}; {GIVE_LESS}")
        })?;
    Ok(decode(&bytes).into_owned())
}

fn describe(error: &Diagnosis) -> String {
    let webhook = error.webhook.as_deref().unwrap_or("No webhook is named");
    let mut lines = vec![
        format!("{webhook} ({})", counted(error.count, "time")),
        format!("  > {}", error.excerpt),
        format!("  {}", error.established),
    ];
    match error.causes.len() {
        0 => {}
        1 => lines.push("  The cause that fits:".into()),
        _ if error.conclusive => lines.push("  The cause, then what may go with it:".into()),
        _ => lines.push("  Possible causes, most likely first:".into()),
    }
    let width = error
        .causes
        .iter()
        .map(|code| code.as_str().len())
        .max()
        .unwrap_or(0);
    lines.extend(
        error
            .meanings()
            .map(|(code, meaning)| format!("    {:width$}  {meaning}", code.as_str())),
    );
    lines.extend(error.fix.iter().map(|fix| format!("  Fix: {fix}")));
    lines.push(format!("  Next: {}", error.next));
    lines
        .iter()
        .map(|line| format!("{}\n", printable(line)))
        .collect()
}
