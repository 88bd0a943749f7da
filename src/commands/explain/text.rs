//! The result of `explain` as text.

use super::ExplainResult;
use crate::explain::Diagnosis;
use crate::util::text::{counted, printable};

/// A paragraph for each error, or else a line that says that there is none, and the notes.
pub fn render(result: &ExplainResult) -> String {
    if result.errors.is_empty() {
        let mut lines = vec![
            "This text holds no webhook error that is known. `webhook-tap check` looks at the \
             cluster itself.",
        ];
        lines.extend(&result.notes);
        return lines.join("\n") + "\n";
    }
    let paragraphs: Vec<_> = result.errors.iter().map(paragraph).collect();
    paragraphs.join("\n")
}

fn paragraph(error: &Diagnosis) -> String {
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
    let widths = error.causes.iter().map(|code| code.as_str().len());
    let width = widths.max().unwrap_or(0);
    for (code, meaning) in error.meanings() {
        lines.push(format!("    {:width$}  {meaning}", code.as_str()));
    }
    if let Some(fix) = &error.fix {
        lines.push(format!("  Fix: {fix}"));
    }
    lines.push(format!("  Next: {}", error.next));
    lines
        .iter()
        .map(|line| format!("{}\n", printable(line)))
        .collect()
}
