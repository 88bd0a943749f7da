//! Planning as a table: from the objects in a cluster to the changes, or the refusal.

use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::cluster_state::ClusterState;
use super::method::{MethodCandidates, Redirect};
use super::objects::{self, UPSTREAM_CA_KEY};
use super::options::{AttachOptions, LocalProxyOptions, RedirectMethod};
use super::plan::{AttachPlan, PlanChoices};
use super::refusal::{
    CorruptCaBundle, MethodRefusal, NoMethodLeft, RedirectObstacle, RestoreBlocker, RuledOut,
    ServiceProblem,
};
use crate::cluster::{ServiceFields, kinds};
use crate::net::Origin;
use crate::tls::generate::GeneratedCertificates;
use crate::util::json::{Fields, typed};
use crate::webhooks::{ServiceBackend, WebhookConfiguration};

/// The CA in the webhook's `caBundle`.
static CA: LazyLock<String> =
    LazyLock::new(|| GeneratedCertificates::for_names(&["a".into()]).unwrap().ca);

/// Changes the objects in the cluster or the options, away from a plain webhook behind a Service.
pub type Edit = fn(&mut Value, &mut AttachOptions);

fn read(edits: &[Edit]) -> anyhow::Result<(ClusterState, AttachOptions)> {
    let webhook = |name: &str| {
        json!({
            "name": name,
            "clientConfig": {
                "service": {"namespace": "hooks", "name": "policy", "port": 443, "path": "/a"},
                "caBundle": BASE64_STANDARD.encode(&*CA),
            },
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
            "spec": {
                "selector": {"app": "policy"},
                "ports": [{"name": "https", "port": 443, "targetPort": 9443}],
            },
        },
    });
    let mut options = AttachOptions::default();
    options.pods.replicas = 1;
    edits
        .iter()
        .for_each(|edit| edit(&mut objects, &mut options));
    let configurations = vec![WebhookConfiguration::read(&objects["configuration"]).unwrap()];
    let mut state = ClusterState::new(configurations, &"a.example.com".parse().unwrap())?;
    let service: Option<k8s_openapi::api::core::v1::Service> = typed(&objects["service"]);
    let port = service
        .as_ref()
        .and_then(|service| service.tcp_port(443))
        .cloned();
    state.backend = ServiceBackend {
        service,
        port,
        pods: Vec::new(),
    };
    state.network_policies = typed(&objects["policies"]);
    Ok((state, options))
}

/// Plans as `prepare` does in a cluster that allows everything.
pub fn plan(edits: &[Edit]) -> anyhow::Result<AttachPlan> {
    let (state, options) = read(edits)?;
    let mut candidates = MethodCandidates::of(&state, &options);
    let mut last_refusal = None;
    while let Some(method) = candidates.take_next(false) {
        match Redirect::new(method, &state, &options) {
            Ok(redirect) => {
                let choices = PlanChoices {
                    redirect,
                    session: "0a1b2c3d".into(),
                    own_certificate: None,
                };
                return AttachPlan::new(Arc::new(state), options, choices, "hooks");
            }
            Err(refusal) => last_refusal = Some(refusal.into()),
        }
    }
    Err(candidates.into_error(last_refusal))
}

fn tried(method: RedirectMethod) -> Vec<RuledOut> {
    vec![RuledOut::new(
        method,
        RedirectObstacle::NoCredentialsOnNewPort,
    )]
}

pub const GATEKEEPER: Edit = |objects, _| {
    objects["configuration"]["metadata"]["labels"] = json!({"gatekeeper.sh/system": "yes"})
};
const KYVERNO: Edit = |objects, _| {
    objects["configuration"]["metadata"]["managedFields"] = json!([{"manager": "kyverno"}])
};
const ARGO: Edit = |objects, _| {
    objects["configuration"]["metadata"]["labels"] = json!({"argocd.argoproj.io/instance": "a"})
};
const CERT_MANAGER: Edit = |objects, _| {
    let annotations = json!({"cert-manager.io/inject-ca-from": "a/b"});
    objects["configuration"]["metadata"]["annotations"] = annotations;
};
const MUTATING: Edit = |objects, _| objects["configuration"]["kind"] = kinds::MUTATING.kind.into();
pub const BY_URL: Edit = |objects, _| {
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
const CA_WAS_REMOVED: Edit = |_, options| options.ruled_out = tried(RedirectMethod::ClientConfig);
const PORT_WAS_TRIED: Edit = |_, options| options.ruled_out = tried(RedirectMethod::Port);
pub const VIA_SERVICE: Edit = |_, options| options.method = Some(RedirectMethod::Service);
const VIA_CLIENT_CONFIG: Edit = |_, options| options.method = Some(RedirectMethod::ClientConfig);
const VIA_COPY: Edit = |_, options| options.method = Some(RedirectMethod::Copy);
const ELSEWHERE: Edit = |_, options| options.pods.placement.namespace = Some("other".into());
pub const LOCAL: Edit = |_, options| {
    let (advertised, _) = Origin::parse_url("https://laptop:9443").unwrap();
    options.local = Some(LocalProxyOptions {
        advertised,
        upstream: None,
    });
};

pub const IN_DEBUGGER: Edit = |_, options| {
    let (upstream, _) = Origin::parse_url("http://127.0.0.1:9444").unwrap();
    let bound = "127.0.0.1:9443".parse().unwrap();
    options.local = LocalProxyOptions::new(bound, None, Some(upstream)).ok();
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
            &[GATEKEEPER, PORT_WAS_TRIED],
            &["selector", "webhook_path"],
            2,
        ),
        (&[KYVERNO, SECOND_PORT], &["selector"], 2),
        (&[KYVERNO], &["selector"], 2),
        (&[VIA_SERVICE], &["selector"], 2),
        (&[VIA_COPY, LOCAL], &["copy"], 1),
        (&[VIA_COPY, MUTATING], &["copy"], 1),
        (&[VIA_COPY, GATEKEEPER], &["match_condition"], 1),
        (&[CERT_MANAGER], &["webhook_port", "service_port"], 1),
        (&[CERT_MANAGER, LOCAL], &["client_config"], 1),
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
            (&changes[..], plan.redirect.routed.len()),
            (*expected, *routed),
            "row {row}"
        );
    }
}

#[test]
fn what_cannot_be_done_safely_is_refused_with_the_reason() {
    let missing = ServiceProblem::Missing {
        service: "hooks/policy".parse().unwrap(),
        port: 443,
    };
    let gated = ServiceProblem::WriteIsGated(RestoreBlocker {
        webhook: read(&[]).unwrap().0.all[1].to_string(),
        resource: "services",
    });
    let cases: [(&[Edit], ServiceProblem, &str); 7] = [
        (
            &[GATEKEEPER, LOCAL],
            ServiceProblem::ProxyIsLocal,
            "Gatekeeper rewrites caBundle",
        ),
        (
            &[KYVERNO, BY_URL],
            ServiceProblem::CalledAtUrl,
            "called at a URL",
        ),
        (&[VIA_SERVICE, NO_SERVICE], missing, "does not exist"),
        (
            &[VIA_SERVICE, ELSEWHERE],
            ServiceProblem::OtherNamespace("hooks".into()),
            "leave out --namespace",
        ),
        (
            &[VIA_SERVICE, SECOND_PORT, UDP],
            ServiceProblem::NotTcp(9090),
            "also has the port 9090",
        ),
        (
            &[VIA_SERVICE, OTHER_POD_PORT],
            ServiceProblem::NumberedTargetPort,
            "leave out --port",
        ),
        (
            &[KYVERNO, NEIGHBOUR_GATES_SERVICES],
            gated,
            "could block the restoring write",
        ),
    ];
    for (edits, expected, words) in cases {
        let error = plan(edits).err().expect(words);
        assert!(format!("{error:#}").contains(words), "{words}: {error:#}");
        let last = error
            .downcast_ref::<NoMethodLeft>()
            .map_or(&error, |none| &none.last_refusal);
        let Some(MethodRefusal::Service(_, problem)) = last.downcast_ref() else {
            panic!("{error:#}")
        };
        assert_eq!(*problem, expected);
    }
}

#[test]
fn a_copy_is_the_last_resort_and_only_for_want_of_a_certificate() {
    use RedirectMethod::{ClientConfig, Copy, Port, Service};
    let cases: [(&[Edit], bool, &[RedirectMethod]); 5] = [
        (&[], true, &[ClientConfig]),
        (&[GATEKEEPER], false, &[Port, Service]),
        (&[GATEKEEPER], true, &[Port, Service, Copy]),
        (&[KYVERNO], true, &[Service]),
        (&[KYVERNO, VIA_COPY], false, &[Copy]),
    ];
    for (edits, lacks_certificate, expected) in cases {
        let (state, options) = read(edits).unwrap();
        let mut candidates = MethodCandidates::of(&state, &options);
        let tried: Vec<_> =
            std::iter::from_fn(|| candidates.take_next(lacks_certificate)).collect();
        assert_eq!(tried, expected);
    }
}

#[test]
fn a_corrupt_ca_bundle_is_refused_and_only_an_absent_one_means_the_systems_roots() {
    fn set_bundle(objects: &mut Value, pem: &str) {
        let config = &mut objects["configuration"]["webhooks"][0]["clientConfig"];
        config["caBundle"] = BASE64_STANDARD.encode(pem).into();
    }
    let corruptions: [Edit; 3] = [
        |objects, _| set_bundle(objects, "placeholder"),
        |objects, _| set_bundle(objects, "\n"),
        |objects, _| set_bundle(objects, &textwrap::indent(&CA, "  ")),
    ];
    for corrupt in corruptions {
        for method in [VIA_CLIENT_CONFIG, VIA_SERVICE, VIA_COPY, LOCAL] {
            assert!(
                plan(&[corrupt, method])
                    .err()
                    .unwrap()
                    .is::<CorruptCaBundle>()
            );
        }
    }
    assert_eq!(plan(&[]).unwrap().upstream_ca, *CA);
    // With none, the pod still reads the file to which a later one is delivered.
    let without: Edit = |objects, _| set_bundle(objects, "");
    assert!(!plan(&[without]).unwrap().upstream_ca.contains(&*CA));
    let arguments = objects_of(&[without], kinds::PODS)[0]
        .at("/spec/containers/0/args")
        .to_string();
    assert!(arguments.contains(UPSTREAM_CA_KEY));
}

/// The plan's objects of one kind. Of the pods, the janitor is the last.
fn objects_of(edits: &[Edit], wanted: kinds::Kind) -> Vec<Value> {
    let mut objects = objects::all(&plan(edits).unwrap(), "");
    objects.retain(|(kind, _)| *kind == wanted);
    objects.into_iter().map(|(_, object)| object).collect()
}

#[test]
fn a_mutating_webhook_is_not_copied_out_of_its_configuration() {
    for rewriter in [GATEKEEPER, CA_WAS_REMOVED] {
        let error = plan(&[VIA_COPY, MUTATING, rewriter]).err().unwrap();
        assert_eq!(
            error.downcast_ref(),
            Some(&MethodRefusal::CopyWouldMutateTwice)
        );
    }
}

#[test]
fn no_account_in_the_webhooks_namespace_gets_a_right_outside_it() {
    let in_its_own: Edit = |_, options| {
        options.pods.placement.namespace = Some("hooks".into());
        options.pods.placement.pull_secrets = vec!["registry".into()];
    };
    for method in [VIA_CLIENT_CONFIG, GATEKEEPER, VIA_SERVICE, VIA_COPY] {
        let edits = [method, in_its_own];
        let bindings = objects_of(&edits, kinds::CLUSTER_ROLE_BINDINGS);
        assert_eq!(bindings.len(), 1);
        assert_eq!(bindings[0].text("/subjects/0/namespace"), "kube-system");
        let janitor = objects_of(&edits, kinds::PODS).pop().unwrap();
        let pull_secret = objects_of(&edits, kinds::SECRETS).pop().unwrap();
        assert_eq!(
            [janitor.namespace(), pull_secret.namespace()],
            ["kube-system"; 2]
        );
        assert_eq!(
            janitor.text("/spec/imagePullSecrets/0/name"),
            pull_secret.name()
        );
    }
}

#[test]
fn the_pods_take_labels_but_none_that_would_put_them_behind_the_service() {
    let team: Edit = |_, options| options.pods.labels = [("team".into(), "a".into())].into();
    for pod in objects_of(&[team], kinds::PODS) {
        assert_eq!(pod.text("/metadata/labels/team"), "a");
    }
    let app: Edit = |_, options| options.pods.labels = [("app".into(), "policy".into())].into();
    let error = plan(&[app]).err().unwrap();
    assert_eq!(
        error.downcast_ref(),
        Some(&MethodRefusal::LabelsAreSelected)
    );
}

#[test]
fn the_proxy_admits_only_those_whom_the_webhooks_port_admits() {
    let isolated: Edit = |objects, _| {
        let policy = |app: &str, ingress: Value| {
            let selector = json!({"matchLabels": {"app": app}});
            json!({"spec": {"podSelector": selector, "ingress": ingress}})
        };
        let peers = json!([{"ipBlock": {"cidr": "192.0.2.0/28"}}, {"podSelector": {}}]);
        let rules =
            json!([{"from": peers, "ports": [{"port": 9443}]}, {"ports": [{"port": 9090}]}]);
        objects["policies"] = json!([policy("policy", rules), policy("other", json!([{}]))]);
    };
    assert!(objects_of(&[], kinds::NETWORK_POLICIES).is_empty());
    let ours = objects_of(&[isolated, OTHER_POD_PORT], kinds::NETWORK_POLICIES).remove(0);
    let [theirs, janitors] = ours.list("/spec/ingress") else {
        panic!("{ours}")
    };
    let in_hooks = json!({"matchLabels": {"kubernetes.io/metadata.name": "hooks"}});
    let peers = json!([
        {"ipBlock": {"cidr": "192.0.2.0/28"}},
        {"podSelector": {}, "namespaceSelector": in_hooks},
    ]);
    assert_eq!(*theirs, json!({"from": peers, "ports": [{"port": 10250}]}));
    assert!(janitors.to_string().contains("kube-system"));
}

#[test]
fn the_record_lists_every_object_and_each_rbac_rule_names_its_objects() {
    for method in [VIA_CLIENT_CONFIG, GATEKEEPER, VIA_SERVICE, VIA_COPY] {
        let plan = plan(&[method]).unwrap();
        let objects = objects::all(&plan, "");
        assert!(
            objects
                .iter()
                .any(|(kind, _)| *kind == kinds::CLUSTER_ROLES)
        );
        for (kind, object) in objects {
            let path = kind.path(object.namespace(), object.name());
            assert!(
                plan.undo.created.contains(&path) || plan.undo.proxies.contains(&path),
                "{path}"
            );
            for rule in object.list("/rules") {
                assert!(!rule.list("/resourceNames").is_empty(), "{rule}");
            }
        }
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
