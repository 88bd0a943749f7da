//! The records in one run of one sidecar's log.

use std::time::Duration;

use futures_util::{AsyncBufReadExt, AsyncReadExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, LogParams};
use tokio::sync::mpsc;

use super::line::{self, LogLine};
use crate::pods::spec::CONTAINER;
use crate::record::Record;
use crate::util::text::lossy;

/// The pause before a log that has ended is opened again.
const RECONNECT_DELAY: Duration = Duration::from_secs(1);
/// The longest line that is read. It is far above the largest record.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// Reads the log of the proxy in one pod, and sends on its records.
pub struct LogReader {
    pub pods: Api<Pod>,
    pub pod: String,
    pub records: mpsc::Sender<Record>,
    /// The kubelet's time on the last line. A log that is opened again repeats its last second.
    pub seen: Timestamp,
}

impl LogReader {
    /// Reads what the container's previous run logged since `seen`.
    pub async fn read_previous(&mut self) {
        // There may be none left to read, and the current run matters more.
        let _ = self.read(true, false).await;
    }

    pub async fn read_current(&mut self) -> kube::Result<()> {
        self.read(false, false).await
    }

    /// Follows across dropped connections and restarts, until the task is dropped.
    pub async fn follow(mut self) {
        let mut has_warned = false;
        loop {
            match self.read(false, true).await {
                // 400 is a container that is waiting to run again, and 404 a pod that has gone.
                Err(kube::Error::Api(status)) if matches!(status.code, 400 | 404) => {}
                Err(error) if !has_warned => {
                    has_warned = true;
                    tracing::warn!(
                        "cannot read the log of {}, and will keep trying: {error}",
                        self.pod
                    )
                }
                Err(_) => {}
                Ok(()) => has_warned = false,
            }
            tokio::time::sleep(RECONNECT_DELAY).await;
            self.read_previous().await;
        }
    }

    async fn read(&mut self, previous: bool, follow: bool) -> kube::Result<()> {
        let since_time = Timestamp::from_second(self.seen.as_second()).ok();
        let params = LogParams {
            container: Some(CONTAINER.into()),
            follow,
            previous,
            since_time,
            timestamps: true,
            ..LogParams::default()
        };
        let mut log = std::pin::pin!(self.pods.log_stream(&self.pod, &params).await?);
        let already_seen = self.seen;
        let mut has_warned = false;
        loop {
            let mut line = Vec::new();
            let mut bounded = (&mut log).take(MAX_LINE_BYTES);
            let Ok(1..) = bounded.read_until(b'\n', &mut line).await else {
                return Ok(());
            };
            let text = lossy(&line);
            let Some((time, content)) = line::parse(&text) else {
                continue;
            };
            if time <= already_seen {
                continue;
            }
            self.seen = self.seen.max(time);
            match content {
                LogLine::Record(mut record) => {
                    record.pod = Some(self.pod.clone());
                    // Without a receiver, this task is about to be dropped.
                    let _ = self.records.send(*record).await;
                }
                LogLine::UnreadableRecord if !has_warned => {
                    has_warned = true;
                    tracing::warn!(
                        "{} writes records that this version cannot read; upgrade webhook-tap",
                        self.pod
                    );
                }
                LogLine::Warning(warning) => tracing::warn!("{}: {warning}", self.pod),
                LogLine::UnreadableRecord | LogLine::Other => {}
            }
        }
    }
}
