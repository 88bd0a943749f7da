//! The records in one run of one sidecar's log.

use std::time::Duration;

use futures_util::{AsyncBufReadExt, AsyncReadExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, LogParams};
use tokio::sync::mpsc;

use crate::k8s::pod_spec::CONTAINER;
use crate::record::{Record, SCHEMA};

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
            // A line without its end was cut off, and comes again after reconnecting.
            let stamped = text
                .strip_suffix('\n')
                .and_then(|text| text.split_once(' '))
                .and_then(|(time, rest)| Some((time.parse().ok()?, rest)));
            if let Some((time, rest)) =
                stamped.filter(|(time, _): &(Timestamp, _)| *time > already_seen)
            {
                self.seen = self.seen.max(time);
                match serde_json::from_str::<Record>(rest) {
                    Ok(record) if record.schema == SCHEMA => drop(
                        self.records
                            .send(Record {
                                pod: Some(self.pod.clone()),
                                ..record
                            })
                            .await,
                    ),
                    _ if rest.starts_with("{\"schema\"")
                        && !std::mem::replace(&mut complained, true) =>
                    {
                        tracing::warn!(
                            "{} writes records that this version cannot read; upgrade webhook-tap",
                            self.pod
                        );
                    }
                    _ => rest
                        .strip_prefix("warning: ")
                        .into_iter()
                        .for_each(|warning| tracing::warn!("{}: {warning}", self.pod)),
                }
            }
            line.clear();
        }
        Ok(())
    }
}
