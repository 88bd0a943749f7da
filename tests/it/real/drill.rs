//! `drill -f` on top of a cluster.

use crate::bench::TestFolder;
use crate::drill::ROLE_TO_REGISTER;
use crate::support::apiserver::Apiserver;
use crate::support::process::run;
use crate::support::registered_webhook::by_own_url;

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_clusters_sound_webhooks_do_not_vouch_for_a_chart_that_registers_its_own() {
    let apiserver = Apiserver::start(&[]);
    let installed = by_own_url(&apiserver, "other");
    // The marker's Service does not exist, which would make every result unknown.
    installed.edit(|configuration| {
        let webhooks = configuration["webhooks"].as_array_mut().unwrap();
        webhooks.truncate(1);
    });
    let drill = |chart: &str| {
        let folder = TestFolder::new().with("chart.yaml", chart);
        let mut command = apiserver.webhook_tap("drill -f chart.yaml");
        run(command.current_dir(folder.0.path()))
    };

    let registering = drill(ROLE_TO_REGISTER);
    assert!(registering.starts_with("unknown:"), "{registering}");
    let reading = drill(&ROLE_TO_REGISTER.replace("create", "list"));
    assert!(reading.starts_with("recovers:"), "{reading}");
}
