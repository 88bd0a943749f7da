//! Where the records of an attach end up: stdout, the live view, the log file and the summary.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::output::RecordPrinter;
use crate::record::summary::CallSummary;
use crate::record::{Record, RecordFilter};
use crate::telemetry::LogWriter;
use crate::util::text::counted;
use crate::view::LiveView;

/// The most records that are printed in one write.
const BATCH_SIZE: usize = 1024;
/// How many records may wait for stdout. More are not printed.
const PRINT_QUEUE_LENGTH: usize = 16_384;
/// How long the last records are waited for while stdout takes none.
const PRINT_TIMEOUT: Duration = Duration::from_millis(500);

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
    /// Shows records until the channel closes, and returns their summary. It never waits for
    /// stdout, so a reader that stalls costs the log nothing. One that goes ends the session.
    pub(super) async fn show(
        mut self,
        mut records: mpsc::Receiver<Record>,
        interrupted: CancellationToken,
    ) -> CallSummary {
        let (to_stdout, queue) = mpsc::channel(PRINT_QUEUE_LENGTH);
        let printed = Arc::<AtomicUsize>::default();
        let mut printing = tokio::spawn(print(self.stdout, queue, printed.clone(), interrupted));
        let mut summary = CallSummary::default();
        let mut to_print = 0;
        let mut batch = Vec::new();
        while records.recv_many(&mut batch, BATCH_SIZE).await > 0 {
            for record in &batch {
                summary.add(record);
            }
            if let Some(log) = &mut self.log {
                for record in &batch {
                    log.add(record);
                }
                log.send();
            }
            batch.retain(|record| self.filter.admits(record));
            self.live_view.show(&batch);
            to_print += batch.len();
            for record in batch.drain(..) {
                // One that finds the queue full is counted below, as not printed.
                let _ = to_stdout.try_send(record);
            }
        }
        drop(to_stdout);
        loop {
            let before = printed.load(Relaxed);
            let has_ended = timeout(PRINT_TIMEOUT, &mut printing).await.is_ok();
            if has_ended || printed.load(Relaxed) == before {
                break;
            }
        }
        let lost = to_print - printed.load(Relaxed);
        if lost > 0 {
            let records = counted(lost, "record");
            tracing::warn!("stdout was not read, so it lacks up to {records}");
        }
        summary
    }
}

/// Prints the records in the queue and counts them, until the queue closes or the reader goes.
async fn print(
    mut stdout: RecordPrinter,
    mut queue: mpsc::Receiver<Record>,
    printed: Arc<AtomicUsize>,
    interrupted: CancellationToken,
) {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, BATCH_SIZE).await > 0 {
        if !stdout.print(&batch).await.unwrap_or(false) {
            return interrupted.cancel();
        }
        printed.fetch_add(batch.len(), Relaxed);
        batch.clear();
    }
}
