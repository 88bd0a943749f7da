//! Noticing an apiserver that cannot reach the proxy once calls have moved: one that lost its route,
//! was restarted, or was hidden from the proof by the balancer.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::plan::AttachPlan;
use super::probe;
use crate::cluster::ApiError;
use crate::session::guard::SessionGuard;
use crate::session::propagation::Coverage;

/// The pause between two looks at the apiservers, if the route was proven from all of them.
const USUAL_PAUSE: Duration = Duration::from_secs(3);
/// The pause if it was not.
const SHORT_PAUSE: Duration = Duration::from_secs(1);
/// A pause is at least this many times as long as the look before it, which reads `/metrics`.
const PAUSE_PER_LOOK: u32 = 4;

/// Ends when an apiserver fails to reach the proxy. The self-test counts as a failed call in the
/// apiserver's metrics, so where those can be read, it is repeated only after a sign of trouble.
pub async fn until_unreachable(
    guard: &SessionGuard,
    plan: &AttachPlan,
    mut coverage: Coverage,
) -> ApiError {
    let mut proven = Vec::new();
    if let Ok(mut apiservers) = guard.apiservers.lock(Duration::MAX).await {
        proven = apiservers.ids();
        apiservers.start_windows();
    }
    let mut took = Duration::ZERO;
    loop {
        let pause = if coverage.is_complete() {
            USUAL_PAUSE
        } else {
            SHORT_PAUSE
        };
        sleep(pause.max(took * PAUSE_PER_LOOK)).await;
        let start = Instant::now();
        let Ok(mut apiservers) = guard.apiservers.lock(Duration::ZERO).await else {
            continue;
        };
        took = start.elapsed().min(USUAL_PAUSE);
        let windows = apiservers.windows();
        apiservers.start_windows();
        let mut counts = windows.iter().map(|one| one.total(&plan.redirect.routed));
        let has_failures = counts.any(|counts| counts.failed > 0);
        let ids = apiservers.ids();
        let has_newcomer = ids.iter().any(|id| !proven.contains(id));
        let is_quiet = apiservers.has_metrics() && !has_failures && !has_newcomer;
        drop(apiservers);
        if is_quiet {
            continue;
        }
        let test = guard
            .apiservers
            .run(async |apiserver| probe::lost_route(apiserver, plan).await);
        if let Ok((results, now)) = test.await {
            if let Some(unreachable) = results.into_iter().flatten().next() {
                return unreachable;
            }
            coverage = now;
            proven = ids;
        }
    }
}
