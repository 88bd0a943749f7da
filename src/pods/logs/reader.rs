//! The records in one run of one sidecar's log.

use std::time::Duration;

use futures_util::{AsyncBufReadExt, AsyncReadExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, LogParams};
use tokio::sync::mpsc;

use super::line::{self, Line};
use crate::pods::spec::CONTAINER;
use crate::record::Record;

const RECONNECT: Duration = Duration::from_secs(1);
const MAX_LINE: u64 = 1 << 20;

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
        let mut complained = false;
        loop {
            match self.read(false, true).await {
                // 400 is a container that is waiting to run again, and 404 a pod that has gone.
                Err(kube::Error::Api(status)) if matches!(status.code, 400 | 404) => {}
                Err(error) if !std::mem::replace(&mut complained, true) => {
                    tracing::warn!(
                        "cannot read the log of {}, and will keep trying: {error}",
                        self.pod
                    )
                }
                Err(_) => {}
                Ok(()) => complained = false,
            }
            tokio::time::sleep(RECONNECT).await;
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
        let (already_seen, mut line, mut complained) = (self.seen, Vec::new(), false);
        while (&mut log)
            .take(MAX_LINE)
            .read_until(b'\n', &mut line)
            .await
            .is_ok_and(|count| count > 0)
        {
            let text = String::from_utf8_lossy(&line);
            if let Some((time, said)) = line::parse(&text).filter(|(time, _)| *time > already_seen)
            {
                self.seen = self.seen.max(time);
                match said {
                    Line::Record(mut record) => {
                        record.pod = Some(self.pod.clone());
                        drop(self.records.send(*record).await);
                    }
                    Line::UnreadableRecord if !std::mem::replace(&mut complained, true) => {
                        tracing::warn!(
                            "{} writes records that this version cannot read; upgrade webhook-tap",
                            self.pod
                        );
                    }
                    Line::Warning(warning) => tracing::warn!("{}: {warning}", self.pod),
                    Line::UnreadableRecord | Line::Other => {}
                }
            }
            line.clear();
        }
        Ok(())
    }
}
