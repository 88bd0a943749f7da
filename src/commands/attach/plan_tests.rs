//! Planning as a table: from the objects in a cluster to the changes, or the refusal.

use std::sync::Arc;

use serde_json::{Value, json};

use super::options::{Closed, Local, Options, Via};
use super::plan::{Choices, Plan};
use super::cluster_state::Situation;
use super::method::{Candidates, Way};
use crate::cluster::ServiceFields;
use crate::net::target::Target;
use crate::util::json::{Fields, typed};
use crate::webhooks::{Backend, Configuration};

type Edit = fn(&mut Value, &mut Options);

fn plan(edits: &[Edit]) -> anyhow::Result<Plan> {
    let webhook = |name: &str| {
        json!({
            "name": name,
            "clientConfig": {"service": {"namespace": "hooks", "name": "policy", "port": 443, "path": "/a"}, "caBundle": "Y2E="},
            "rules": [{"operations": ["*"], "apiGroups": [""], "resources": ["pods"]}],
        })
    };
    let mut objects = json!({
        "configuration": {
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "policy"},
            "webhooks": [webhook("a.example.com"), webhook("b.example.com")],
        },
        "service": {
            "metadata": {"namespace": "hooks", "name": "policy"},
            "spec": {"selector": {"app": "policy"}, "ports": [{"name": "https", "port": 443, "targetPort": 9443}]},
        },
    });
    let mut options = Options::default();
    options.pods.replicas = 1;
    edits
        .iter()
        .for_each(|edit| edit(&mut objects, &mut options));
    let configurations = Vec::from_iter(Configuration::read(&objects["configuration"]));
    let mut situation = Situation::new(configurations, &"a.example.com".parse().unwrap())?;
    let service: Option<k8s_openapi::api::core::v1::Service> = typed(&objects["service"]);
    let port = service
        .as_ref()
        .and_then(|service| service.tcp_port(443))
        .cloned();
    situation.backend = Backend {
        service,
        port,
        pods: Vec::new(),
    };
    let candidates = Candidates::of(&situation, &options);
    let is_tried = |via: &&Via| **via != Via::Copy || options.via.is_some();
    let ways = candidates
        .ways
        .iter()
        .filter(is_tried)
        .map(|via| Way::new(*via, &situation, &options));
    let way = ways.reduce(Result::or).unwrap();
    let choices = Choices {
        way: way.map_err(|why| candidates.refusal(why))?,
        session: "0a1b2c3d".into(),
        namespace: "hooks".into(),
        own_certificate: None,
    };
    Plan::new(Arc::new(situation), options, choices)
}

fn closed(via: Via) -> Vec<Closed> {
    vec![Closed {
        ways: vec![via],
        reason: "it was tried".into(),
    }]
}

const GATEKEEPER: Edit = |objects, _| {
    objects["configuration"]["metadata"]["labels"] = json!({"gatekeeper.sh/system": "yes"})
};
const KYVERNO: Edit = |objects, _| {
    objects["configuration"]["metadata"]["managedFields"] = json!([{"manager": "kyverno"}])
};
const ARGO: Edit = |objects, _| {
    objects["configuration"]["metadata"]["labels"] = json!({"argocd.argoproj.io/instance": "a"})
};
const BY_URL: Edit = |objects, _| {
    objects["configuration"]["webhooks"][0]["clientConfig"] =
        json!({"url": "https://example.com/a"})
};
const NO_SERVICE: Edit = |objects, _| objects["service"] = Value::Null;
const SECOND_PORT: Edit = |objects, _| {
    let ports = objects["service"]["spec"]["ports"].as_array_mut().unwrap();
    ports.push(json!({"name": "metrics", "port": 9090}));
};
const NEIGHBOUR_GATES_SERVICES: Edit = |objects, _| {
    objects["configuration"]["webhooks"][1]["rules"][0]["resources"] = json!(["services"])
};
const UDP: Edit = |objects, _| objects["service"]["spec"]["ports"][1]["protocol"] = "UDP".into();
const UNNAMED_PORT: Edit =
    |objects, _| objects["service"]["spec"]["ports"][0]["name"] = Value::Null;
const LOAD_BALANCER: Edit = |objects, _| objects["service"]["spec"]["type"] = "LoadBalancer".into();
const OTHER_POD_PORT: Edit = |_, options| options.pods.port = Some(10250);
const CA_WAS_REMOVED: Edit = |_, options| options.closed = closed(Via::ClientConfig);
const PORT_WAS_CLOSED: Edit = |_, options| options.closed = closed(Via::Port);
const VIA_SERVICE: Edit = |_, options| options.via = Some(Via::Service);
const VIA_CLIENT_CONFIG: Edit = |_, options| options.via = Some(Via::ClientConfig);
const VIA_COPY: Edit = |_, options| options.via = Some(Via::Copy);
const ELSEWHERE: Edit = |_, options| options.pods.placement.namespace = Some("other".into());
const LOCAL: Edit = |_, options| {
    let (advertised, _) = Target::parse_url("https://laptop:9443").unwrap();
    options.local = Some(Local {
        advertised,
        upstream: None,
    });
};

#[test]
fn the_changes_follow_from_the_owner_and_the_flags() {
    let cases: &[(&[Edit], &[&str], usize)] = &[
        (&[], &["client_config"], 1),
        (&[BY_URL], &["client_config"], 1),
        (&[NO_SERVICE], &["client_config"], 1),
        (&[ARGO, LOCAL], &["client_config"], 1),
        (&[GATEKEEPER, VIA_CLIENT_CONFIG], &["client_config"], 1),
        (&[GATEKEEPER], &["webhook_port", "service_port"], 1),
        (
            &[GATEKEEPER, SECOND_PORT, NEIGHBOUR_GATES_SERVICES],
            &["webhook_port", "service_port"],
            1,
        ),
        (
            &[GATEKEEPER, UNNAMED_PORT],
            &["selector", "webhook_path"],
            2,
        ),
        (
            &[GATEKEEPER, LOAD_BALANCER],
            &["selector", "webhook_path"],
            2,
        ),
        (&[CA_WAS_REMOVED], &["webhook_port", "service_port"], 1),
        (
            &[GATEKEEPER, PORT_WAS_CLOSED],
            &["selector", "webhook_path"],
            2,
        ),
        (&[KYVERNO, SECOND_PORT], &["selector"], 2),
        (&[KYVERNO], &["selector"], 2),
        (&[VIA_SERVICE], &["selector"], 2),
        (&[VIA_COPY, LOCAL], &["match_condition"], 1),
    ];
    for (row, (edits, expected, routed)) in cases.iter().enumerate() {
        let plan = plan(edits).unwrap();
        let changes = json!(plan.undo.changes);
        let changes: Vec<&str> = changes
            .list("")
            .iter()
            .map(|change| change.text("/change"))
            .collect();
        assert_eq!(
            (&changes[..], plan.way.routed.len()),
            (*expected, *routed),
            "row {row}"
        );
    }
}

#[test]
fn what_cannot_be_done_safely_is_refused_with_the_reason() {
    let cases: &[(&[Edit], &str)] = &[
        (&[GATEKEEPER, LOCAL], "Gatekeeper rewrites caBundle"),
        (&[KYVERNO, BY_URL], "called at a URL"),
        (&[VIA_SERVICE, NO_SERVICE], "does not exist"),
        (&[VIA_SERVICE, ELSEWHERE], "leave out --namespace"),
        (&[VIA_SERVICE, SECOND_PORT, UDP], "also has the port 9090"),
        (&[VIA_SERVICE, OTHER_POD_PORT], "leave out --port"),
        (
            &[KYVERNO, NEIGHBOUR_GATES_SERVICES],
            "could block the restoring write",
        ),
    ];
    for (edits, reason) in cases {
        let refusal = plan(edits).err().expect(reason);
        let refusal = format!("{refusal:#}");
        assert!(refusal.contains(reason), "{reason}: {refusal}");
    }
}

#[test]
fn the_proxy_takes_the_webhooks_path_and_pod_port() {
    let ours = |edits| json!(plan(edits).unwrap().undo.changes)[0]["ours"].take();
    let service =
        json!({"namespace": "hooks", "name": "webhook-tap-0a1b2c3d", "port": 443, "path": "/a"});
    assert_eq!(ours(&[]), json!({"service": service}));
    assert_eq!(ours(&[LOCAL]), json!({"url": "https://laptop:9443/a"}));
    assert_eq!(plan(&[]).unwrap().pod_port(), 9443);
    assert!(plan(&[LOCAL]).unwrap().undo.proxies.is_empty());
    assert!(plan(&[ARGO]).unwrap().warnings[0].contains("argocd app set"));
}
