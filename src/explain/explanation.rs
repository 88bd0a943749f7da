//! What an error's wording means, and tables that lead from the one to the other.

use std::borrow::Cow;

use regex::RegexSet;

use super::pattern;
use crate::record::finding_code::Code;
use crate::util::text::shell_word;

/// The command that tells the possible causes of an error apart.
#[derive(Clone)]
pub enum NextCommand {
    Check,
    Probe,
    ProbeRepeatedly,
    CheckFile,
    Attach,
    Tail,
    Trace,
    /// A command that holds only safe characters.
    Run(String),
}

impl NextCommand {
    /// The command line, for this webhook if the error names one.
    pub fn command(&self, webhook: Option<&str>) -> String {
        match (self, webhook.map(shell_word)) {
            (Self::CheckFile, _) => "webhook-tap check -f FILE".into(),
            (Self::Trace, _) => "webhook-tap trace -f FILE".into(),
            (Self::Run(command), _) => command.clone(),
            (_, None) => "webhook-tap check".into(),
            (Self::Check, Some(name)) => format!("webhook-tap check {name}"),
            (Self::Probe, Some(name)) => format!("webhook-tap check {name} --probe"),
            (Self::ProbeRepeatedly, Some(name)) => {
                format!("webhook-tap check {name} --probe --count 20")
            }
            (Self::Attach, Some(name)) => format!("webhook-tap attach {name}"),
            (Self::Tail, Some(name)) => format!("webhook-tap tail {name}"),
        }
    }
}

/// What one wording of an error establishes, and what may have caused it.
#[derive(Clone)]
pub struct Explanation {
    pub causes: Vec<Code>,
    /// Whether the words alone decide the first cause.
    pub conclusive: bool,
    pub next: NextCommand,
    /// What the error shows for certain. Repeats are grouped by it, so it holds nothing that
    /// differs from call to call.
    pub established: Cow<'static, str>,
    pub fix: Option<Cow<'static, str>>,
}

impl Explanation {
    pub fn new(
        causes: Vec<Code>,
        next: NextCommand,
        established: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self {
            conclusive: causes.len() == 1,
            causes,
            next,
            established: established.into(),
            fix: None,
        }
    }

    /// Replaces the sentence that says what is established.
    pub fn establishing(self, established: impl Into<Cow<'static, str>>) -> Self {
        Self {
            established: established.into(),
            ..self
        }
    }

    pub fn fix(self, fix: impl Into<Cow<'static, str>>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }

    /// Marks the first cause as certain. The others may lie behind it, or are wider names for it.
    pub fn conclusive(self) -> Self {
        Self {
            conclusive: true,
            ..self
        }
    }

    /// Marks the first cause as only the likeliest.
    pub fn inconclusive(self) -> Self {
        Self {
            conclusive: false,
            ..self
        }
    }
}

/// An `Explanation` from its causes, its `NextCommand` and what it establishes.
macro_rules! explanation {
    ([$($cause:expr),*], $next:ident $(($command:expr))?, $established:expr) => {
        $crate::explain::explanation::Explanation::new(
            vec![$($cause.into()),*],
            $crate::explain::explanation::NextCommand::$next $(($command))?,
            $established,
        )
    };
}
pub(super) use explanation;

/// Phrases that mean the same, and what they mean.
pub type PhraseRow = (&'static [&'static str], Explanation);

/// A table from the start of an error to its explanation. Phrases are regular expressions in lower
/// case and without quotes. Their spaces do not count, and the first that matches wins.
pub struct PhraseTable {
    patterns: RegexSet,
    /// For each pattern, its literal start and its reading.
    rows: Vec<(String, Explanation)>,
}

impl PhraseTable {
    pub fn new(table: Vec<PhraseRow>) -> Self {
        let (mut patterns, mut rows) = (Vec::new(), Vec::new());
        for (wordings, explanation) in table {
            for wording in wordings.iter().map(|wording| wording.replace(' ', "")) {
                let literal = wording
                    .split(['\\', '.', '[', '(', '?'])
                    .next()
                    .unwrap_or_default();
                rows.push((literal.to_owned(), explanation.clone()));
                patterns.push(format!("^(?:{wording})"));
            }
        }
        Self {
            patterns: RegexSet::new(patterns).expect("the patterns are valid"),
            rows,
        }
    }

    /// The explanation of the first phrase that `reason` starts with.
    pub fn read(&self, reason: &str) -> Option<Explanation> {
        self.patterns
            .matches(reason)
            .iter()
            .next()
            .map(|row| self.rows[row].1.clone())
    }

    /// Explains a reason that is cut short, with the causes of every phrase that starts that way.
    pub fn read_truncated(&self, reason: &str) -> Option<Explanation> {
        let start = before_truncation(reason);
        let mut fitting: Vec<_> = self
            .rows
            .iter()
            .filter(|(literal, _)| start.len() >= 4 && literal.starts_with(start))
            .collect();
        // Of wordings that start alike, the last is the general one, and so the likeliest.
        fitting
            .chunk_by_mut(|one, other| one.0 == other.0)
            .for_each(<[_]>::reverse);
        let mut fitting = fitting.into_iter();
        let mut explanation = fitting.next()?.1.clone();
        for cause in fitting.flat_map(|(_, other)| &other.causes) {
            if !explanation.causes.contains(cause) {
                explanation.causes.push(*cause);
                explanation.next = NextCommand::Probe;
            }
        }
        explanation.fix = None;
        let established =
            "The call failed. The reason is cut short, so these causes fit only its first words.";
        Some(explanation.establishing(established).inconclusive())
    }
}

/// What comes before a mark of truncation.
pub fn before_truncation(reason: &str) -> &str {
    pattern!(r"[\[(<]?(?:\.\.\.|truncated)")
        .find(reason)
        .map_or(reason, |mark| &reason[..mark.start()])
}
