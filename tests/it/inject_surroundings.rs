//! `inject` among policies, meshes and platforms, and on webhooks that set themselves up at run time.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::inject::{NEW_PORT, fixture, inject, injected, pod, try_inject, words};
use crate::support::http::post;
use crate::support::proxy::Proxy;
use crate::support::webhook::{Webhook, respond};
use crate::support::{assert_contains, in_repository, sample};

const NATIVE: &[&str] = &["--kube-version", "1.34", NEW_PORT];
pub const STORAGE: &str = "--workload DaemonSet/storage --webhook-port 9502 --tls-secret \
 storage-webhook-tls --port=18443";

#[track_caller]
fn assert_restored(input: &str, flags: &[&str]) {
    let once = inject(input, flags);
    assert_ne!(once, input);
    assert_eq!(inject(&once, flags), once);
    assert_eq!(inject(&once, &["--remove"]), input);
}

fn advice(input: &str, flags: &[&str]) -> String {
    try_inject(input, flags).unwrap().1
}

#[test]
fn a_policy_that_admits_the_port_by_name_admits_the_sidecar_by_number() {
    let input = fixture("policy-by-name.yaml");
    let admitted = |input: &str, flags: &[&str]| {
        let mut rules = injected(input, flags, "NetworkPolicy")["spec"]["ingress"].take();
        assert_eq!(
            rules[0]["from"],
            json!([{"ipBlock": {"cidr": "192.0.2.0/24"}}])
        );
        let ports = rules[0]["ports"].as_array_mut().unwrap().iter_mut();
        ports.map(|entry| entry["port"].take()).collect::<Value>()
    };
    assert_eq!(admitted(&input, NATIVE), json!(["https", 18443]));
    let moved = "--move-listener=--port=9444";
    // The name stays on the webhook's container, where every network plugin resolves it.
    assert_eq!(admitted(&input, &[moved]), json!(["https"]));
    assert_eq!(
        admitted(&input, &[moved, "--kube-version=1.34"]),
        json!(["https"])
    );
    let also_by_number = input.replace(
        "targetPort: https}",
        "targetPort: https}\n    - {name: ui, port: 9443}",
    );
    assert_eq!(
        admitted(&also_by_number, NATIVE),
        json!(["https", 18443, 9443])
    );
    let other_port = input.replace("{port: https,", "{port: metrics,");
    assert_eq!(admitted(&other_port, NATIVE), json!(["metrics"]));
}

#[test]
fn a_mesh_treats_the_sidecars_port_as_it_does_the_webhooks() {
    let (sample, istio) = (
        fixture("mesh-istio.yaml"),
        "traffic.sidecar.istio.io/excludeInboundPorts",
    );
    let with = |key: &str, list: &str| sample.replace(istio, key).replace("\"8080,9443\"", list);
    let linkerd = "config.linkerd.io/skip-inbound-ports";
    for (key, list, expected) in [
        (istio, "8080,9443", "8080,9443,18443"),
        (istio, "'9443, 8080'", "9443, 8080,18443"),
        (istio, "\"8080,19443\"", "8080,19443"),
        (
            "traffic.sidecar.istio.io/includeInboundPorts",
            "\"9443\"",
            "9443,18443",
        ),
        ("traffic.sidecar.istio.io/includeInboundPorts", "'*'", "*"),
        (
            "traffic.sidecar.istio.io/excludeOutboundPorts",
            "'9443'",
            "9443",
        ),
        (linkerd, "9440-9449", "9440-9449,18443"),
        (linkerd, "9000-20000", "9000-20000"),
        (
            "traffic.kuma.io/exclude-inbound-ports",
            "'9443'",
            "9443,18443",
        ),
        (
            "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports",
            "'9443'",
            "9443,18443",
        ),
    ] {
        let input = with(key, list);
        let template = &injected(&input, NATIVE, "Deployment")["spec"]["template"];
        assert_eq!(template["metadata"]["annotations"][key], expected);
        assert_restored(&input, NATIVE);
    }
    assert_contains(
        advice(&with(linkerd, "10000-20000"), &[NEW_PORT]),
        &[linkerd, "only one"],
    );
    let namespace = json!({"kind": "Namespace", "metadata": {"name": "hooks", "annotations": {linkerd: "9443"}}});
    assert_contains(
        advice(&format!("{sample}---\n{namespace}"), &[NEW_PORT]),
        &[linkerd, "Namespace hooks"],
    );
}

#[test]
fn the_sidecar_names_a_user_only_where_the_pod_does() {
    let user = |setting: &str, flags: &[&str]| {
        let input = fixture("no-user.yaml").replace("runAsNonRoot: true", setting);
        let mut pod = pod(&input, &[flags, &[NEW_PORT]].concat(), "Deployment");
        pod["containers"][1]["securityContext"]["runAsUser"].take()
    };
    assert_eq!(user("runAsNonRoot: true", &[]), Value::Null);
    assert_eq!(user("runAsUser: 1000", &[]), 1000);
    assert_eq!(user("runAsUser: 0", &[]), 65532);
    assert_eq!(user("runAsUser: 0", &["--run-as-user=0"]), 65532);
    assert_eq!(user("runAsNonRoot: true", &["--run-as-user=7"]), 7);
    // With no runAsUser, the kubelet starts a runAsNonRoot container only if this is a number.
    let image = std::fs::read_to_string(in_repository("Containerfile")).unwrap();
    assert_contains(image, &["\nUSER 65532:"]);
}

#[test]
fn a_path_that_is_set_at_run_time_is_recorded_under_its_webhook() {
    let pod = pod(&fixture("no-path.yaml"), &[NEW_PORT], "Deployment");
    let arguments = pod["containers"][1]["args"].as_array().unwrap().iter();
    let flags = arguments
        .filter_map(Value::as_str)
        .filter(|flag| flag.starts_with("--webhook="));
    let webhook = Webhook::start(|request| {
        let patch = BASE64_STANDARD.encode(r#"[{"op":"add","path":"/data","value":{}}]"#);
        vec![respond(
            request,
            json!({"allowed": true, "patchType": "JSONPatch", "patch": patch}),
        )]
    });
    let mut proxy = Proxy::to(&webhook.url())
        .args(&flags.collect::<Vec<_>>())
        .start();
    proxy
        .client()
        .exchange(&post("/defaulting", "", &sample("configmap-create")));
    let record = &proxy.finish()[0];
    assert_eq!(
        record["webhook"],
        "defaulting.example.com,validation.example.com"
    );
    assert_eq!(record["outcome"], "patched");
}

#[test]
fn a_workload_with_no_service_is_named_by_the_user() {
    let input = fixture("workload-only.yaml");
    let storage = words(STORAGE);
    let refusal = |input: &str, flags: &[&str]| try_inject(input, flags).unwrap_err();
    assert_contains(
        refusal(&input, &[]),
        &["--workload KIND/NAME", "DaemonSet/storage"],
    );
    let pod = pod(&input, &storage, "DaemonSet");
    assert_eq!(
        pod["containers"][0]["readinessProbe"]["httpGet"]["port"],
        9502
    );
    assert_eq!(pod["containers"][1]["ports"][0]["name"], "admission");
    assert_eq!(
        injected(&input, &storage, "RoleBinding")["subjects"][0]["name"],
        "storage"
    );
    assert_contains(
        advice(&input, &storage),
        &["targetPort is the name admission"],
    );
    assert_eq!(
        inject(
            &inject(&input, &storage),
            &[&storage[..], &["--remove"]].concat()
        ),
        input
    );

    let unnamed = input.replace("name: admission, ", "");
    assert_contains(
        refusal(&unnamed, &storage),
        &["has no name", "--move-listener"],
    );
    assert_restored(
        &unnamed,
        &[&storage[..6], &["--move-listener=--port=9600"]].concat(),
    );
    assert_contains(
        refusal(
            &input,
            &["--workload=deploy/storage", "--webhook-port=9502"],
        ),
        &["no deployment storage", "DaemonSet/storage"],
    );
    let bare = input.replace("  namespace: hooks\n", "");
    assert_eq!(
        injected(&bare, &[&storage[..], &["-n", "disks"]].concat(), "Role")["metadata"]["namespace"],
        "disks"
    );
}

#[test]
fn a_webhook_whose_service_has_no_selector_keeps_its_name_and_gets_a_warning() {
    let endpoints = json!({
        "apiVersion": "v1",
        "kind": "Endpoints",
        "metadata": {"name": "ranged"},
        "subsets": [{"ports": [{"port": 9443}]}],
    });
    let with_selector = format!("{}---\n{endpoints}", fixture("no-user.yaml"));
    assert!(!advice(&with_selector, &[NEW_PORT]).contains("Endpoints"));
    let input = with_selector.replace("  selector: {app: ranged}\n", "");
    assert_contains(try_inject(&input, &[]).unwrap_err(), &["--workload"]);
    let (output, advice) = try_inject(
        &input,
        &["--workload=deploy/ranged", "--webhook-port=9443", NEW_PORT],
    )
    .unwrap();
    assert_contains(
        output,
        &["--webhook=name=ranged.example.com", "ranged.hooks.svc"],
    );
    assert_contains(advice, &["Endpoints ranged", "18443"]);
}

#[test]
fn a_policy_that_cannot_be_edited_is_named_if_it_may_block_the_new_port() {
    let ours = json!({"matchLabels": {"app": "ranged"}});
    let cilium = |selector: Value, ports: Value| {
        json!({
            "endpointSelector": selector,
            "ingress": [{"toPorts": [{"ports": ports}]}],
        })
    };
    let calico = |ports: Value| json!({"selector": "app == 'ranged'", "ingress": [{"destination": {"ports": ports}}]});
    let (cnp, calico_kind) = (
        "cilium.io/v2 CiliumNetworkPolicy",
        "projectcalico.org/v3 NetworkPolicy",
    );
    let istio = |kind| format!("security.istio.io/v1 {kind}");
    let (peers, authorization) = (istio("PeerAuthentication"), istio("AuthorizationPolicy"));
    let labelled = |labels: Value| json!({"matchLabels": labels});
    let ingress = |ports: Value| json!({"ingress": [{"ports": ports}]});
    let egress = json!([{"toPorts": [{"ports": [{"port": "9443"}]}]}]);
    let condition = json!({"key": "destination.port", "values": ["9443"]});
    let sidecar = json!({
        "workloadSelector": {"labels": {"app": "ranged"}},
        "ingress": [{"port": {"number": 9443}}],
    });
    let cases = [
        (cnp, cilium(ours.clone(), json!([{"port": "9443"}])), true),
        (
            cnp,
            cilium(
                labelled(json!({"k8s:app": "ranged"})),
                json!([{"port": "https"}]),
            ),
            true,
        ),
        (
            cnp,
            cilium(labelled(json!({"app": "other"})), json!([{"port": "9443"}])),
            false,
        ),
        (
            cnp,
            cilium(ours.clone(), json!([{"port": "9443"}, {"port": "18443"}])),
            false,
        ),
        (
            cnp,
            json!({"endpointSelector": {}, "egress": egress}),
            false,
        ),
        (
            "cilium.io/v2 CiliumClusterwideNetworkPolicy",
            cilium(json!({}), json!([{"port": "9000", "endPort": 9999}])),
            true,
        ),
        (calico_kind, calico(json!(["9000:9999"])), true),
        (calico_kind, calico(json!([80])), false),
        (
            "crd.projectcalico.org/v1 GlobalNetworkPolicy",
            calico(json!([9443])),
            true,
        ),
        (
            "policy.networking.k8s.io/v1alpha1 AdminNetworkPolicy",
            ingress(json!([{"portRange": {"start": 10000, "end": 20000}}])),
            true,
        ),
        (
            &peers,
            json!({"selector": ours, "portLevelMtls": {"9443": {"mode": "DISABLE"}}}),
            true,
        ),
        (&peers, json!({"mtls": {"mode": "STRICT"}}), false),
        (
            &authorization,
            json!({"rules": [{"to": [{"operation": {"notPorts": ["9443"]}}]}]}),
            true,
        ),
        (
            &authorization,
            json!({"rules": [{"when": [condition]}]}),
            true,
        ),
        ("networking.istio.io/v1 Sidecar", sidecar, true),
        (
            "policy.linkerd.io/v1beta3 Server",
            json!({"podSelector": ours, "port": "https"}),
            true,
        ),
        (
            "vpcresources.k8s.aws/v1beta1 SecurityGroupPolicy",
            json!({"podSelector": ours}),
            true,
        ),
        (
            "networking.k8s.io/v1 NetworkPolicy",
            json!({"egress": [{"to": [{"podSelector": ours}], "ports": [{"port": 9443}]}]}),
            true,
        ),
    ];
    for (type_name, spec, is_named) in cases {
        let (version, kind) = type_name.split_once(' ').unwrap();
        let policy = json!({"apiVersion": version, "kind": kind, "metadata": {"name": "fence"}, "spec": spec});
        let input = format!("{}---\n{policy}\n", fixture("no-user.yaml"));
        let (output, advice) = try_inject(input, NATIVE).unwrap();
        assert_eq!(
            advice.contains(&format!("{kind} fence")),
            is_named,
            "{policy}: {advice}"
        );
        assert!(output.ends_with(&format!("{policy}\n")));
    }
}

/// Forms that go-yaml or kubectl's own splitting allow, and YAML 1.2 does not.
pub fn dialects() -> Vec<String> {
    let sample = fixture("policy-by-name.yaml");
    let forms = [
        ("tls.key]", "tls.key, -f, -]"),
        ("tls.key]", "tls.key,\n\t-, \"it\\'s\"]# note"),
        ("---\n", "---\n\u{feff}"),
        ("---\n", "---\n\u{feff}# note\n"),
        ("---\n", "---\n\u{feff}---\n"),
        ("---\n", "---# note\n"),
        (
            "      labels: {app: guarded}",
            "      labels: {&key app: guarded}\n      annotations: {*key: x}",
        ),
    ];
    forms.map(|(from, to)| sample.replace(from, to)).into()
}

#[test]
fn what_kubectl_reads_is_injected_and_restored() {
    for input in dialects() {
        assert_restored(&input, NATIVE);
        assert_restored(
            &input.replace('\n', "\r\n"),
            &["--move-listener=--port=9444"],
        );
    }
}

#[test]
fn a_policy_for_labels_that_the_pods_give_themselves_is_opened() {
    let by_late_label = "
---
apiVersion: v1
kind: Service
metadata: {name: storage-webhook}
spec:
  selector: {serves: admission}
  ports: [{port: 9502, targetPort: admission}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: storage-webhook}
spec:
  podSelector: {matchLabels: {serves: admission}}
  ingress: [{ports: [{port: 9502}]}]
";
    let input = fixture("workload-only.yaml") + by_late_label;
    let storage = words(STORAGE);
    let policy = injected(&input, &storage, "NetworkPolicy");
    assert_eq!(policy["spec"]["ingress"][0]["ports"][1]["port"], 18443);
    assert_eq!(inject(&inject(&input, &storage), &["--remove"]), input);
}
