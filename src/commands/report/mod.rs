//! `report`: what the records in logs add up to.

mod advice;
mod builder;
mod export;
pub mod html;
mod log;
mod requests;
mod result;
mod senders;
pub mod text;

use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokio_util::sync::CancellationToken;

use crate::input;
use crate::logs::{AuditReader, EntryKind};
use crate::record::{Record, TextPolicy};
use crate::telemetry::PatientExporter;
use crate::util::text::{printable, some_of};
use builder::ReportBuilder;
use log::LogContent;
use requests::RequestCounter;
pub use result::CallReport;

/// The logs that have been read. A proxy's calls and an audit log's are kept apart, since they may be the same.
pub struct Logs {
    of_proxy: ReportBuilder,
    of_audit_log: ReportBuilder,
    audit: AuditReader,
    requests: RequestCounter,
    exporter: Option<PatientExporter>,
    /// The names of those that have text but no record.
    without_records: Vec<String>,
    /// The names of those that klog wrote.
    of_apiserver: Vec<String>,
}

impl Logs {
    pub fn new(policy: TextPolicy, exporter: Option<PatientExporter>) -> Self {
        Self {
            of_proxy: ReportBuilder::default(),
            of_audit_log: ReportBuilder::default(),
            audit: AuditReader::new(policy),
            requests: RequestCounter::default(),
            exporter,
            without_records: Vec::new(),
            of_apiserver: Vec::new(),
        }
    }

    /// Reads a file to its end. `-` is stdin. A pipe that is being exported ends at `stop`.
    pub fn read_file(&mut self, path: &Path, stop: &CancellationToken) -> Result<()> {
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
        let is_live = self.exporter.is_some() && !file.metadata()?.is_file();
        self.audit.may_wait = !is_live;
        if self.exporter.is_some() {
            self.read(input::until(file, stop.clone()), &name)
                .with_context(|| format!("cannot export {name}"))
        } else {
            self.read(file, &name).with_context(problem)
        }
    }

    pub fn read(&mut self, log: impl Read + 'static, name: &str) -> Result<()> {
        match log::read(log, self)? {
            LogContent::OnlyText => self.without_records.push(name.into()),
            LogContent::ApiserverLog => self.of_apiserver.push(name.into()),
            LogContent::Nothing | LogContent::Records => {}
        }
        Ok(())
    }

    /// Counts what was held back, and waits for the collector.
    pub fn finish(&mut self) -> Result<()> {
        self.audit.finish();
        self.add_requests()?;
        self.exporter.iter().try_for_each(PatientExporter::finish)
    }

    fn add_record(&mut self, record: Record) -> Result<()> {
        if !self.of_proxy.is_new(&record) {
            return Ok(());
        }
        if let Some(exporter) = &self.exporter {
            exporter.call(record.clone())?;
        }
        self.of_proxy.add(record);
        Ok(())
    }

    fn read_entry(&mut self, chunk: &str) -> Result<EntryKind> {
        let kind = self.audit.read(chunk);
        self.add_requests()?;
        Ok(kind)
    }

    fn add_requests(&mut self) -> Result<()> {
        while let Some(request) = self.audit.next_request() {
            if let Some(exporter) = &self.exporter {
                export::request(exporter, &request)?;
            }
            self.requests.add(&request);
            for call in request.calls {
                self.of_audit_log.add(call);
            }
        }
        Ok(())
    }

    /// What they add up to. Text with no record at all is an error, since it may be the wrong file.
    pub fn report(&self) -> Result<CallReport<'_>> {
        let mut report = self.of_proxy.report();
        let counts = self.audit.counts;
        let has_audit_log = counts.requests + counts.cut_lines > 0;
        if has_audit_log {
            let mut audit = self.of_audit_log.report();
            audit.requests = Some(self.requests.lists(counts));
            audit.duplicates = self.audit.duplicates.found;
            audit.caveats.extend(self.audit.duplicates.caveat());
            audit.caveats.extend(self.requests.caveats(counts));
            if self.of_proxy.has_calls() {
                report.audit_log = Some(Box::new(audit));
                report.caveats.push(
                    "The audit log's calls are counted apart, since a proxy's log may have \
                 them too."
                        .into(),
                );
            } else {
                audit.skipped_lines = report.skipped_lines;
                audit.caveats.extend(report.caveats);
                report = audit;
            }
        }
        let mut unused = self.without_records.clone();
        if !has_audit_log {
            ensure!(
                report.totals.calls > 0 || !self.audit.has_causes(),
                "{} is an apiserver's own log, which only adds causes to an audit log; give that too, \
                 or read this one with `webhook-tap explain`",
                some_of(&self.of_apiserver, 6)
            );
            unused.extend(self.of_apiserver.iter().cloned());
        }
        if !unused.is_empty() {
            let names = some_of(&unused, 6);
            ensure!(
                report.totals.calls > 0 || has_audit_log,
                "no line of {names} is a call record; give the JSON that `proxy`, `attach` or \
                 `tail` wrote, or an audit log. If this is that, no call has come yet"
            );
            report.caveats.push(format!(
                "No line of {} is a call record.",
                printable(&names)
            ));
        }
        Ok(report)
    }
}
