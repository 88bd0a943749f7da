//! Several real apiservers behind one balancer.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::apiserver::{by_service, by_url, webhook};
use crate::support::control_plane::ControlPlane;
use crate::support::pki::CA;
use crate::support::webhook::{Webhook, allow};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_staged_faults_are_real() {
    let (plane, hook) = (ControlPlane::start(2, &[]), Webhook::start(allow));
    let (healthy, faulty) = (&plane.members[0], &plane.members[1]);
    let entries = vec![
        webhook("url", by_url(hook.port, "/", &CA.chain)),
        webhook("service", by_service(hook.port, "/", &CA.chain)),
    ];
    let lag = Duration::from_secs(3);
    faulty.set_lag(lag);
    let start = Instant::now();
    healthy.register("validating", "a", entries);
    faulty.wait_until_in_force("validating", "a");
    assert!(start.elapsed() >= lag);

    let statuses = || {
        [(healthy, "url"), (faulty, "url"), (faulty, "service")]
            .map(|(member, name)| member.dry_run(name, json!({})).status())
    };
    assert_eq!(statuses(), [201, 201, 201]);
    faulty.cut_off(true);
    crate::support::wait_until("its connection is cut", || statuses() == [201, 500, 201]);
    faulty.cut_off(false);
    faulty.set_lag(Duration::ZERO);
    faulty.restart(|| assert!(faulty.try_request("GET", "/api", &json!(null)).is_none()));
    assert_eq!(statuses(), [201, 201, 201]);
}
