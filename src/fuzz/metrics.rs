//! The apiserver's metrics page.

use std::time::Instant;

use crate::util::text::lossy;
use crate::webhooks::{CallCounts, MetricsSnapshot, samples};

pub fn metrics(data: &[u8]) {
    let (page, now) = (lossy(data), Instant::now());
    a_label_holds_any_text(&page);

    let counters = MetricsSnapshot::parse(&page, now);
    let mut start = MetricsSnapshot::parse("", now);
    start.apiserver.clone_from(&counters.apiserver);
    let all = counters.since(&start).expect("no counter is below zero");
    for activity in all.webhooks.values() {
        assert!(activity.failed_open <= activity.failed);
        assert!(activity.cancelled() <= activity.calls);
        assert_eq!(
            counts(&activity.plus(&CallCounts::default())),
            counts(activity)
        );
        let bounds = [50, 90, 99, 100].map(|percent| activity.latency.percentile(percent));
        let ends = bounds.iter().flatten().map(|bounds| bounds.at_most_ms);
        assert!(ends.map(|ms| ms.unwrap_or(f64::INFINITY)).is_sorted());
    }

    // A page that has not changed is of the same process, in which nothing happened.
    let Some(window) = counters.since(&counters) else {
        return assert!(page.to_ascii_lowercase().contains("nan"));
    };
    assert!(window.webhooks.values().all(|seen| counts(seen) == [0; 5]));
}

fn counts(seen: &CallCounts) -> [u64; 5] {
    [
        seen.calls,
        seen.denied,
        seen.failed,
        seen.condition_errors,
        seen.latency.count,
    ]
}

fn a_label_holds_any_text(text: &str) {
    let escaped = text.replace('\\', r"\\").replace('"', r#"\""#);
    let page = format!("up{{a=\"{}\",b=\"2\"}} 3\n", escaped.replace('\n', r"\n"));
    let found: Vec<_> = samples(&page, |_| true).collect();
    let read = (found.iter()).map(|sample| (sample.label("a"), sample.label("b"), sample.value));
    assert_eq!(read.collect::<Vec<_>>(), [(text, "2", 3.0)]);
}
