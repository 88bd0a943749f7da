//! `inject` on files.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::node::IMAGE;
use crate::support::process::webhook_tap;
use crate::support::{assert_contains, in_repository};

/// The flag that gives the sidecar a new port.
pub const NEW_PORT: &str = "--port=18443";

/// A sample, and flags with which it is injected.
pub const CASES: [(&str, &str); 18] = [
    ("named-port.yaml", ""),
    ("named-port.yaml", "--port=18443"),
    (
        "named-port.yaml",
        "--kube-version v1.33.1-gke.5 --otlp-endpoint https://c:4318 --otlp-ca secret/ca \
         --otlp-headers-secret h",
    ),
    ("named-port.yaml", "--move-listener --addr=:{port}"),
    ("named-port.yaml", "--move-listener LISTEN=:9444"),
    ("shared-pod.yaml", ""),
    (
        "shared-pod.yaml",
        "--port=18443 --stage pods --pull-secret registry",
    ),
    ("shared-pod.yaml", "--port=18443 --stage service"),
    ("shared-pod.yaml", "--move-listener=--webhook-port=9444"),
    (
        "self-registering.json",
        "--service hooks/engine --kube-version 1.34 --port=18443",
    ),
    ("policy-by-name.yaml", "--kube-version 1.34 --port=18443"),
    ("mesh-istio.yaml", "--kube-version 1.34 --port=18443"),
    ("no-user.yaml", "--kube-version 1.34 --port=18443"),
    ("no-path.yaml", "--kube-version 1.34 --port=18443"),
    (
        "unnamed-keys.yaml",
        "--kube-version 1.34 --move-listener=--port={port}",
    ),
    ("low-port.yaml", "--kube-version 1.34"),
    ("low-port.yaml", "--port=444 --stage all"),
    ("workload-only.yaml", crate::inject_surroundings::STORAGE),
];

pub fn words(flags: &str) -> Vec<&str> {
    flags.split_whitespace().collect()
}

pub fn fixture(name: &str) -> String {
    std::fs::read_to_string(in_repository(&format!("tests/samples/manifests/{name}"))).unwrap()
}

/// Stdout and stderr, or the message of a refusal.
pub fn try_inject(input: impl AsRef<[u8]>, flags: &[&str]) -> Result<(String, String), String> {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("input"), input).unwrap();
    let input = std::fs::File::open(folder.path().join("input")).unwrap();
    let output = webhook_tap()
        .args(["inject", "-f", "-", "--image", IMAGE])
        .args(flags)
        .stdin(input)
        .output()
        .unwrap();
    let (stdout, stderr) = (
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    );
    match output.status.code() {
        Some(0) => Ok((stdout, stderr)),
        Some(2) if stdout.is_empty() => Err(stderr),
        other => panic!("{other:?}: {stderr}"),
    }
}

#[track_caller]
pub fn inject(input: &str, flags: &[&str]) -> String {
    let (stdout, stderr) = try_inject(input, flags).unwrap();
    assert!(!stderr.contains("afresh"), "{stderr}");
    stdout
}

pub fn injected(input: &str, flags: &[&str], kind: &str) -> Value {
    let list: Value =
        serde_json::from_str(&inject(input, &[flags, &["-o", "json"]].concat())).unwrap();
    list["items"]
        .as_array()
        .unwrap()
        .iter()
        .find(|object| object["kind"] == kind)
        .unwrap()
        .clone()
}

pub fn pod(input: &str, flags: &[&str], kind: &str) -> Value {
    injected(input, flags, kind)["spec"]["template"]["spec"].take()
}

#[test]
fn a_second_run_changes_nothing_and_remove_gives_back_every_byte() {
    for (name, flags) in CASES {
        let (plain, flags) = (fixture(name), &words(flags));
        for original in [
            plain.clone(),
            format!("\u{feff}{}", plain.replace('\n', "\r\n")),
            plain.trim_end().to_owned(),
        ] {
            let once = inject(&original, flags);
            assert!(once.contains(IMAGE) && once != original);
            assert_eq!(
                once.contains('\r'),
                once.replace("\r\n", "").find('\n').is_none(),
                "mixed line endings"
            );
            assert_eq!(inject(&once, flags), once, "{name} {flags:?}");
            assert_eq!(inject(&once, &["--remove"]), original, "{name} {flags:?}");
        }
    }
}

#[test]
fn by_default_the_sidecar_takes_the_port_and_only_the_workload_changes() {
    let input = fixture("named-port.yaml");
    let pod = pod(&input, &[], "Deployment");
    let (webhook, sidecar) = (&pod["containers"][0], &pod["containers"][1]);
    assert_eq!(webhook["args"][4], "--addr=:19443");
    assert_eq!(webhook["readinessProbe"]["httpGet"]["port"], 19443);
    assert_eq!(
        webhook["ports"],
        json!([{"name": "https", "containerPort": 8443}])
    );
    assert_contains(
        sidecar["args"].to_string(),
        &["--listen=:8443", "--upstream=https://127.0.0.1:19443"],
    );
    assert_eq!(sidecar["readinessProbe"]["httpGet"]["path"], "/readyz");
    let patches = inject(&input, &["-o", "patch"]);
    assert!(
        patches.contains("kind: Deployment") && !patches.contains("---"),
        "{patches}"
    );
}

#[test]
fn a_webhook_that_cannot_be_moved_gets_no_new_port_unasked() {
    let refusal = try_inject(fixture("no-user.yaml"), &[]).unwrap_err();
    assert_contains(
        refusal,
        &[
            "cannot take over the port 9443",
            "--move-listener",
            "with --port",
        ],
    );
}

#[test]
fn a_low_port_a_cpu_limit_and_a_lone_replica_need_no_flag() {
    let spec = injected(&fixture("low-port.yaml"), &[], "Deployment")["spec"].take();
    let pod = &spec["template"]["spec"];
    let sysctl = json!([{"name": "net.ipv4.ip_unprivileged_port_start", "value": "443"}]);
    assert_eq!(pod["securityContext"]["sysctls"], sysctl);
    assert_eq!(pod["containers"][0]["env"][0]["value"], ":19443");
    assert_eq!(pod["containers"][1]["resources"]["limits"]["cpu"], "200m");
    assert_eq!(spec["strategy"]["rollingUpdate"]["maxUnavailable"], 0);
}

#[test]
fn a_rollout_that_would_stop_the_last_pod_first_needs_consent() {
    let input = fixture("named-port.yaml").replace("replicas: 2", "strategy: {type: Recreate}");
    assert_contains(
        try_inject(&input, &[]).unwrap_err(),
        &["Recreate", "--allow-downtime"],
    );
    assert_contains(inject(&input, &["--allow-downtime"]), &[IMAGE]);
}

#[test]
fn on_a_new_port_the_sidecar_takes_the_ports_name_and_probes_keep_the_number() {
    let input = fixture("named-port.yaml");
    let pod = pod(&input, &[NEW_PORT], "Deployment");
    let [webhook, sidecar] = &pod["containers"].as_array().unwrap()[..] else {
        panic!("{pod}")
    };
    assert_eq!(
        json!([
            webhook["ports"][0]["name"],
            webhook["readinessProbe"]["httpGet"]["port"]
        ]),
        json!(["tap-upstream", 8443])
    );
    assert_eq!(
        sidecar["ports"][0],
        json!({"name": "https", "containerPort": 18443, "protocol": "TCP"})
    );
    assert_contains(
        sidecar["args"].to_string(),
        &[
            "--upstream=https://127.0.0.1:8443",
            "--upstream-verify=report",
            "--shutdown-delay=10s",
            "--webhook=name=policy.example.com,path=/,type=validating,failure-policy=Fail,configuration=policy",
        ],
    );
    let rules = &injected(&input, &[NEW_PORT], "NetworkPolicy")["spec"]["ingress"];
    let opened = json!([{"port": 8443}, {"port": 18443, "protocol": "TCP"}]);
    assert_eq!(
        rules,
        &json!([{"ports": opened}, {"ports": [{"port": 9090}]}])
    );

    let (output, advice) = try_inject(&input, &["--port", "10250"]).unwrap();
    assert_contains(advice, &["new port 10250", "must be able to reach"]);
    assert_contains(
        output,
        &[
            input.split("kind: Deployment").next().unwrap(),
            "# The certificate.",
            "labels: *labels",
        ],
    );
}

#[test]
fn the_sidecar_is_told_only_a_version_that_an_upgrade_cannot_make_false() {
    for (flags, told) in [
        (&[][..], None),
        (&["--kube-version", "1.33"], None),
        (&["--kube-version", "v1.35.2-eks-1"], Some("1.35")),
    ] {
        let pod = pod(&fixture("named-port.yaml"), flags, "Deployment");
        let sidecar = pod
            .pointer("/initContainers/0")
            .unwrap_or(&pod["containers"][1]);
        let mut variables = sidecar["env"].as_array().unwrap().iter();
        let variable = variables.find(|variable| variable["name"] == "WEBHOOK_TAP_KUBE_VERSION");
        assert_eq!(variable.and_then(|found| found["value"].as_str()), told);
    }
}

#[test]
fn a_native_sidecar_is_used_only_from_1_33() {
    for (version, is_native) in [
        ("1.9", false),
        ("v1.32.9", false),
        ("1.33", true),
        ("2.0", true),
    ] {
        let pod = pod(
            &fixture("named-port.yaml"),
            &["--kube-version", version],
            "Deployment",
        );
        assert_eq!(
            (
                pod["initContainers"][0]["restartPolicy"] == "Always",
                pod["containers"][1].is_null()
            ),
            (is_native, is_native),
            "{version}"
        );
    }
}

#[test]
fn a_port_that_is_targeted_by_number_takes_two_stages_in_and_out() {
    let input = fixture("shared-pod.yaml");
    assert_contains(
        try_inject(&input, &[NEW_PORT]).unwrap_err(),
        &["--stage pods", "--stage service"],
    );
    let target_port = |input: &str, flags| {
        injected(input, flags, "Service")["spec"]["ports"][1]["targetPort"].take()
    };
    assert_eq!(target_port(&input, &[NEW_PORT, "--stage", "pods"]), 8443);
    let first = inject(&input, &[NEW_PORT, "--stage", "pods"]);
    let second = inject(&first, &[NEW_PORT, "--stage", "service"]);
    assert_eq!(target_port(&second, &[NEW_PORT]), "webhook-tap");
    // The switch changes the pod template too, so the old pods and their connections end.
    assert!(second.contains("service-switched") && !first.contains("service-switched"));
    let third = inject(&second, &["--remove", "--stage", "service"]);
    let documents = |text: &str| text.split("---").map(String::from).collect::<Vec<_>>();
    assert_eq!(documents(&third)[0], documents(&second)[0]);
    assert_eq!(documents(&third)[1..], documents(&input)[1..]);
    assert_eq!(inject(&third, &["--remove", "--stage", "pods"]), input);

    let sidecar = &pod(&second, &[NEW_PORT], "DaemonSet")["containers"][1];
    assert_contains(
        sidecar["args"].to_string(),
        &["path=/routes,type=mutating,failure-policy=Ignore"],
    );
    assert_eq!(sidecar["securityContext"]["runAsUser"], 101);
}

#[test]
fn a_network_policy_stays_open_until_the_sidecars_have_gone() {
    let once = inject(&fixture("named-port.yaml"), &[NEW_PORT]);
    assert_contains(
        try_inject(&once, &["--remove"]).unwrap().1,
        &["while pods still take calls", "--remove --stage pods"],
    );
    let halfway = inject(&once, &["--remove", "--stage", "pods"]);
    assert!(!halfway.contains(IMAGE) && halfway.contains("18443"));
    assert_eq!(inject(&halfway, &["--remove"]), fixture("named-port.yaml"));
}

#[test]
fn moving_the_listener_keeps_the_old_port_and_leaves_the_service_alone() {
    let input = fixture("shared-pod.yaml");
    let flags = ["--move-listener=--webhook-port=9444"];
    let pod = pod(&input, &flags, "DaemonSet");
    let (webhook, sidecar) = (&pod["containers"][0], &pod["containers"][1]);
    let seen = json!([
        webhook["args"][2],
        webhook["ports"][1],
        webhook["livenessProbe"]["tcpSocket"]["port"],
        sidecar["args"][1]
    ]);
    assert_eq!(
        seen,
        json!(["9444", {"containerPort": 8443}, 9444, "--listen=:8443"])
    );
    assert!(inject(&input, &flags).ends_with(&input[input.find("---").unwrap()..]));
}

#[test]
fn an_unmounted_certificate_gets_a_role_for_that_one_secret() {
    let input = fixture("self-registering.json");
    let flags = ["--service", "hooks/engine", NEW_PORT];
    let rules = json!([{
        "apiGroups": [""],
        "resources": ["secrets"],
        "resourceNames": ["engine-pair"],
        "verbs": ["get"],
    }]);
    assert_eq!(injected(&input, &flags, "Role")["rules"], rules);
    assert_contains(
        pod(&input, &flags, "Deployment")["containers"][1].to_string(),
        &[
            "--tls-search-secret=hooks/engine-pair",
            "serviceaccount",
            "/readyz",
        ],
    );
    assert!(serde_json::from_str::<Value>(&inject(&input, &flags)).is_ok());
    assert_contains(
        inject(&input, &[&flags[..], &["-o", "resources"]].concat()),
        &["kind: Role\n", "kind: RoleBinding\n"],
    );
}

#[test]
fn someone_elses_role_of_the_same_name_is_not_taken_over() {
    let role = "---\n{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, \
        metadata: {name: policy-webhook-tap, namespace: hooks}}\n";
    let input = fixture("named-port.yaml") + role;
    assert_contains(
        try_inject(input, &["--tls-secret", "other"]).unwrap_err(),
        &["Role hooks/policy-webhook-tap", "did not make"],
    );
}

#[test]
fn a_port_that_kubectl_apply_left_beside_its_renamed_twin_is_restored_once() {
    let at = |number: u16, key: &str| {
        let container = json!({"with": {"name": "a"}});
        let port = json!({"with": {"containerPort": number}});
        json!([
            "spec",
            "template",
            "spec",
            "containers",
            container,
            "ports",
            port,
            key
        ])
    };
    let record = json!({"version": 1, "changes": [
        {"at": at(8443, "name"), "was": ["https"]},
        {"at": at(9444, "containerPort"), "was": [8443]},
    ]});
    let original = json!({"name": "https", "containerPort": 8443});
    let moved = json!({"name": "tap-upstream", "containerPort": 9444});
    for ports in [json!([moved, original]), json!([original, moved])] {
        let input = json!({
            "kind": "Deployment",
            "metadata": {"name": "a", "annotations": {"webhook-tap/injected": record.to_string()}},
            "spec": {"template": {"spec": {"containers": [{"name": "a", "ports": ports}]}}},
        });
        let pod = pod(&input.to_string(), &["--remove"], "Deployment");
        assert_eq!(pod["containers"][0]["ports"], json!([original]));
    }
}

#[test]
fn edits_made_after_the_injection_survive_its_removal() {
    let edit = |text: &str| {
        text.replace("replicas: 2", "replicas: 5").replace(
            "            - run\n",
            "            - run\n            - --added\n",
        )
    };
    let original = fixture("named-port.yaml");
    let once = inject(&original, &["--move-listener", "--addr=:9444"]);
    assert_eq!(inject(&edit(&once), &["--remove"]), edit(&original));
}

#[test]
fn a_manifest_injected_with_record_version_1_is_restored() {
    let stored =
        std::fs::read_to_string(in_repository("tests/samples/formats/injected-v1.yaml")).unwrap();
    let original = std::fs::read_to_string(in_repository(
        "tests/samples/formats/injected-v1.original.yaml",
    ))
    .unwrap();
    assert_eq!(inject(&stored, &["--remove"]), original);
    assert_contains(
        try_inject(
            stored.replace(r#""version":1"#, r#""version":99"#),
            &["--remove"],
        )
        .unwrap_err(),
        &["newer webhook-tap"],
    );
}

#[test]
fn what_cannot_be_done_safely_is_refused_with_the_reason() {
    let (named, engine) = (fixture("named-port.yaml"), fixture("self-registering.json"));
    let service = ["--service", "hooks/engine"];
    let aggregated = "---\n{kind: APIService, metadata: {name: v1.x.example.com}, \
        spec: {service: {name: policy, namespace: hooks}}}\n";
    let cases: [(String, &[&str], &[&str]); 12] = [
        (String::new(), &[], &["registers no webhook"]),
        (engine.clone(), &[], &["--service NS/NAME", "hooks/engine"]),
        (
            engine.replace("SecretName", "Other"),
            &service,
            &["found no serving certificate", "--tls-secret"],
        ),
        (
            named.replace("- --server", "- --authentication=tls"),
            &[],
            &["checks client certificates", "--proxy-arg=--client-ca"],
        ),
        (
            named.replace("kind: Service", "kind: Other"),
            &[],
            &["Service hooks/policy is not in the input"],
        ),
        (
            named.replace("port: 443", "port: 8080"),
            &[],
            &["port 443", "does not offer"],
        ),
        (
            named.replace("selector: {app: policy}", "selector: {app: other}"),
            &[],
            &["selects no Deployment"],
        ),
        (
            named.replace(
                "  selector: {app: policy}",
                "  selector: {app: policy}\n  publishNotReadyAddresses: true",
            ),
            &[],
            &["pods that are not ready", "--allow-downtime"],
        ),
        (
            named.clone() + aggregated,
            &[],
            &["aggregated API v1.x.example.com"],
        ),
        (named.clone(), &["--port", "8443"], &["already use"]),
        (
            named.clone(),
            &["other.example.com"],
            &["validating/policy/policy.example.com"],
        ),
        (
            named.replace("  replicas: 2", "  replicas: [2"),
            &[],
            &["stdin: line 2", "not valid YAML"],
        ),
    ];
    for (input, flags, parts) in cases {
        assert_contains(try_inject(input, flags).unwrap_err(), parts);
    }
    assert_contains(
        try_inject(b"a: 1\n# caf\xe9\n", &[]).unwrap_err(),
        &["line 2 is not UTF-8"],
    );
}
