//! A drill as text: the verdict, each scenario that is stuck, and a line for each of the others.

use std::collections::BTreeSet;

use super::result::{AffectedRequests, DrillResult, Scenario};
use crate::output::table::table;
use crate::output::terminal::{BOLD, DIM};
use crate::output::{Style, Tone};
use crate::recovery::Recovery;
use crate::util::text::{counted, printable, some_of};

/// The most Services that each get a row, unless they are named.
const MOST_ROWS: usize = 12;
/// The most cycles of one scenario that are told.
const MOST_STORIES: usize = 6;

pub fn text(result: &DrillResult, style: Style) -> String {
    let Some((cold_start, each_alone)) = result.scenarios.split_last() else {
        return String::new();
    };
    let mut paragraphs = vec![verdict(each_alone, cold_start, style)];
    let mut told: Option<&Scenario> = None;
    for scenario in result
        .scenarios
        .iter()
        .filter(|scenario| scenario.fix.is_some())
    {
        // A cold start is stuck on each cycle that stops a webhook alone.
        if told.is_none_or(|earlier| earlier.stories != scenario.stories) {
            paragraphs.push(cycles(scenario, style));
        }
        told = Some(scenario);
    }
    if result.has_selector {
        paragraphs.extend(each_alone.iter().map(|scenario| meanwhile(scenario, style)));
    } else if (1..=MOST_ROWS).contains(&each_alone.len()) {
        paragraphs.push(table(
            &["IF THIS IS DOWN", "RESULT", "MEANWHILE"],
            each_alone.iter().map(row),
            style,
        ));
    }
    let mut last = String::new();
    if cold_start.result != Recovery::Stuck && !each_alone.is_empty() {
        let waves: Vec<_> = cold_start
            .order
            .iter()
            .map(|wave| some_of(wave, 4))
            .collect();
        last += &format!("In a cold start: {}.\n", printable(&waves.join(" → ")));
    }
    last.extend(result.not_checked.iter().map(|note| note.line(style)));
    if !last.is_empty() {
        paragraphs.push(last);
    }
    paragraphs.join("\n")
}

fn verdict(each_alone: &[Scenario], cold_start: &Scenario, style: Style) -> String {
    let losses = |result| {
        let targets = each_alone
            .iter()
            .filter(|scenario| scenario.result == result);
        let targets: Vec<_> = targets
            .filter_map(|scenario| scenario.target.as_ref())
            .collect();
        let alone = (!targets.is_empty()).then(|| format!("the loss of {}", some_of(&targets, 4)));
        let cold = (cold_start.result == result).then(|| "a cold start".to_owned());
        alone
            .into_iter()
            .chain(cold)
            .collect::<Vec<_>>()
            .join(", or ")
    };
    let (stuck, unknown) = (losses(Recovery::Stuck), losses(Recovery::Unknown));
    let (tone, word, rest) = if !stuck.is_empty() {
        (
            Tone::Bad,
            "stuck",
            format!("this cluster would not come back from {stuck}"),
        )
    } else if !unknown.is_empty() {
        (
            Tone::Warning,
            "unknown",
            format!("it is not known whether this cluster would come back from {unknown}"),
        )
    } else {
        let count = counted(
            each_alone
                .iter()
                .map(|scenario| scenario.down.len())
                .sum::<usize>(),
            "webhook",
        );
        (
            Tone::Good,
            "recovers",
            format!("of {count}, none stops a cold start or its own return"),
        )
    };
    format!(
        "{}: {}.\n",
        style.paint(tone.colour(), word),
        printable(&rest)
    )
}

fn heading(scenario: &Scenario, style: Style) -> String {
    let title = match &scenario.target {
        Some(target) => format!("With {target} down"),
        None => "In a cold start".into(),
    };
    format!(
        "{}: {}\n",
        style.paint(BOLD, &printable(&title)),
        scenario.result
    )
}

fn cycles(scenario: &Scenario, style: Style) -> String {
    let mut out = heading(scenario, style);
    for story in scenario.stories.iter().take(MOST_STORIES) {
        out += &format!("  {}.\n", printable(story));
    }
    if scenario.stories.len() > MOST_STORIES {
        out += &format!("  And {} more.\n", scenario.stories.len() - MOST_STORIES);
    }
    if let Some(fix) = &scenario.fix {
        out += &format!(
            "  {} {}\n    {}\n",
            style.paint(DIM, "fix:"),
            printable(&fix.message),
            printable(&fix.command)
        );
        if let Some(bypass) = &fix.bypass {
            out += &format!(
                "  {} {}\n",
                style.paint(DIM, "if it has happened:"),
                printable(bypass)
            );
        }
    }
    out
}

/// All that a loss does to requests.
fn meanwhile(scenario: &Scenario, style: Style) -> String {
    let mut out = heading(scenario, style);
    for requests in &scenario.refused {
        out += &format!(
            "  {} refuses {}\n",
            printable(&requests.by),
            printable(&requests.what)
        );
    }
    for AffectedRequests {
        what, by, seconds, ..
    } in &scenario.delayed
    {
        let seconds = seconds.unwrap_or_default();
        out += &format!(
            "  {} admits unchecked, after up to {seconds} s, {}\n",
            printable(by),
            printable(what)
        );
    }
    out
}

fn row(scenario: &Scenario) -> Vec<String> {
    let resources = |all: &[AffectedRequests]| {
        let names: BTreeSet<_> = all
            .iter()
            .flat_map(|requests| &requests.resources)
            .collect();
        some_of(&names.into_iter().collect::<Vec<_>>(), 3)
    };
    let mut parts = Vec::new();
    if !scenario.refused.is_empty() {
        parts.push(format!("refused: {}", resources(&scenario.refused)));
    }
    if let Some(seconds) = scenario
        .delayed
        .iter()
        .filter_map(|requests| requests.seconds)
        .max()
    {
        parts.push(format!(
            "unchecked after up to {seconds} s: {}",
            resources(&scenario.delayed)
        ));
    }
    let meanwhile = parts.join("; ");
    vec![
        scenario.target.clone().unwrap_or_default(),
        scenario.result.to_string(),
        meanwhile,
    ]
}
