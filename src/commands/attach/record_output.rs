//! Where the records of an attach end up: stdout, the live view, the log file and the summary.

use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::output::RecordPrinter;
use crate::record::summary::CallSummary;
use crate::record::{Record, RecordFilter};
use crate::telemetry::LogWriter;
use crate::util::sync::lock;
use crate::view::LiveView;

/// The most records that are printed in one write.
const BATCH_SIZE: usize = 1024;

/// The places in which the user asked to see the records.
pub struct RecordOutput {
    /// Gets every record.
    pub log: Option<LogWriter>,
    /// Chooses the records for stdout and the live view.
    pub filter: RecordFilter,
    pub stdout: RecordPrinter,
    pub live_view: LiveView,
}

impl RecordOutput {
    /// Shows records until the channel closes. If stdout's reader goes, that ends the session.
    pub(super) async fn show(
        mut self,
        mut records: mpsc::Receiver<Record>,
        summary: Arc<Mutex<CallSummary>>,
        interrupted: CancellationToken,
    ) {
        let mut batch = Vec::new();
        while records.recv_many(&mut batch, BATCH_SIZE).await > 0 {
            for record in &batch {
                lock(&summary).add(record);
            }
            if let Some(log) = &mut self.log {
                for record in &batch {
                    log.add(record);
                }
                log.send();
            }
            batch.retain(|record| self.filter.admits(record));
            self.live_view.show(&batch);
            let has_reader = self.stdout.print(&batch).await.unwrap_or(false);
            if !has_reader {
                interrupted.cancel();
            }
            batch.clear();
        }
    }
}
