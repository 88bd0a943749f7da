//! Tables that lead from a wording to its causes.

use std::borrow::Cow;

use regex::RegexSet;

use super::pattern;
use crate::record::finding_code::Code;
use crate::util::text::shell_word;

#[derive(Clone)]
pub enum Next {
    Check,
    Probe,
    ProbeOften,
    Match,
    Attach,
    Tail,
    Trace,
    /// A command that holds only safe characters.
    Run(String),
}

impl Next {
    pub fn command(&self, webhook: Option<&str>) -> String {
        match (self, webhook.map(shell_word)) {
            (Self::Match, _) => "webhook-tap check -f FILE".into(),
            (Self::Trace, _) => "webhook-tap trace -f FILE".into(),
            (Self::Run(command), _) => command.clone(),
            (_, None) => "webhook-tap check".into(),
            (Self::Check, Some(name)) => format!("webhook-tap check {name}"),
            (Self::Probe, Some(name)) => format!("webhook-tap check {name} --probe"),
            (Self::ProbeOften, Some(name)) => {
                format!("webhook-tap check {name} --probe --count 20")
            }
            (Self::Attach, Some(name)) => format!("webhook-tap attach {name}"),
            (Self::Tail, Some(name)) => format!("webhook-tap tail {name}"),
        }
    }
}

/// What one wording says.
#[derive(Clone)]
pub struct Reading {
    pub causes: Vec<Code>,
    /// Whether the words alone decide the first cause.
    pub conclusive: bool,
    pub next: Next,
    /// Repeats fold by this, so it holds nothing that differs from call to call.
    pub established: Cow<'static, str>,
    pub fix: Option<Cow<'static, str>>,
}

impl Reading {
    pub fn new(causes: Vec<Code>, next: Next, established: impl Into<Cow<'static, str>>) -> Self {
        Self {
            conclusive: causes.len() == 1,
            causes,
            next,
            established: established.into(),
            fix: None,
        }
    }

    pub fn saying(self, established: impl Into<Cow<'static, str>>) -> Self {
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

    /// The first cause is certain. The others may lie behind it, or are wider names for it.
    pub fn decided(self) -> Self {
        Self {
            conclusive: true,
            ..self
        }
    }

    pub fn doubted(self) -> Self {
        Self {
            conclusive: false,
            ..self
        }
    }
}

macro_rules! reading {
    ([$($cause:expr),*], $next:ident $(($command:expr))?, $established:expr) => {
        $crate::explain::explanation::Reading::new(
            vec![$($cause.into()),*],
            $crate::explain::explanation::Next::$next $(($command))?,
            $established,
        )
    };
}
pub(super) use reading;

/// Wordings are patterns for the start of a reason, in lower case and without quotes. Their spaces do not
/// count, and the first that matches wins.
pub struct Rules {
    patterns: RegexSet,
    /// For each pattern, its literal start and its reading.
    rows: Vec<(String, Reading)>,
}

impl Rules {
    pub fn new(table: Vec<(&[&str], Reading)>) -> Self {
        let (mut patterns, mut rows) = (Vec::new(), Vec::new());
        for (wordings, reading) in table {
            for wording in wordings.iter().map(|wording| wording.replace(' ', "")) {
                let literal = wording
                    .split(['\\', '.', '[', '(', '?'])
                    .next()
                    .unwrap_or_default();
                rows.push((literal.to_owned(), reading.clone()));
                patterns.push(format!("^(?:{wording})"));
            }
        }
        Self {
            patterns: RegexSet::new(patterns).expect("the patterns are valid"),
            rows,
        }
    }

    pub fn read(&self, reason: &str) -> Option<Reading> {
        self.patterns
            .matches(reason)
            .iter()
            .next()
            .map(|row| self.rows[row].1.clone())
    }

    /// For a reason that is cut short: the causes of every wording that starts that way.
    pub fn complete(&self, reason: &str) -> Option<Reading> {
        let stump = stump(reason);
        let mut fitting: Vec<_> = self
            .rows
            .iter()
            .filter(|(literal, _)| stump.len() >= 4 && literal.starts_with(stump))
            .collect();
        // Of wordings that start alike, the last is the general one, and so the likeliest.
        fitting
            .chunk_by_mut(|one, other| one.0 == other.0)
            .for_each(<[_]>::reverse);
        let mut fitting = fitting.into_iter();
        let mut reading = fitting.next()?.1.clone();
        for cause in fitting.flat_map(|(_, other)| &other.causes) {
            if !reading.causes.contains(cause) {
                reading.causes.push(*cause);
                reading.next = Next::Probe;
            }
        }
        reading.fix = None;
        let established =
            "The call failed. The reason is cut short, so these causes fit only its first words.";
        Some(reading.saying(established).doubted())
    }
}

/// What comes before a mark of truncation.
pub fn stump(reason: &str) -> &str {
    pattern!(r"[\[(<]?(?:\.\.\.|truncated)")
        .find(reason)
        .map_or(reason, |mark| &reason[..mark.start()])
}
