//! `report`: what the records in logs add up to.

mod builder;
mod chunks;
mod duplicates;
pub mod html;
mod log;
mod result;
mod senders;
pub mod text;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::input;
use crate::util::text::{printable, some_of};
pub use builder::ReportBuilder;
use log::LogContent;
pub use log::read;
pub use result::CallReport;

/// The logs that have been read.
#[derive(Default)]
pub struct Logs {
    builder: ReportBuilder,
    /// The names of those that have text but no record.
    without_records: Vec<String>,
}

impl Logs {
    /// Reads each of these files to its end. `-` is stdin.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut logs = Self::default();
        for path in paths {
            let is_stdin = path == Path::new("-");
            let name = if is_stdin {
                "stdin".into()
            } else {
                path.display().to_string()
            };
            if is_stdin && io::stdin().is_terminal() {
                tracing::info!("reading records from stdin; end with Ctrl-D");
            }
            let problem = || format!("cannot read {name}");
            let file = input::open(path).with_context(problem)?;
            if read(file, &mut logs.builder).with_context(problem)? == LogContent::OnlyText {
                logs.without_records.push(name);
            }
        }
        Ok(logs)
    }

    /// What they add up to. Text with no record at all is an error, since it may be the wrong file.
    pub fn report(&self) -> Result<CallReport<'_>> {
        let mut report = self.builder.report();
        if !self.without_records.is_empty() {
            let names = some_of(&self.without_records, 6);
            ensure!(
                report.totals.calls > 0,
                "no line of {names} is a call record; give the JSON that `proxy`, `attach` or \
                 `tail` wrote. If this is that, no call has come yet"
            );
            let caveat = format!("No line of {} is a call record.", printable(&names));
            report.caveats.push(caveat);
        }
        Ok(report)
    }
}
