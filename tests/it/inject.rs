//! `inject` on files.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::node::IMAGE;
use crate::support::process::webhook_tap;
use crate::support::{assert_contains, in_repository};

pub const CASES: [(&str, &[&str]); 12] = [
    ("named-port.yaml", &[]),
    (
        "named-port.yaml",
        &[
            "--kube-version",
            "v1.33.1-gke.5",
            "--otlp-endpoint",
            "https://c:4318",
            "--otlp-ca",
            "secret/ca",
            "--otlp-headers-secret",
            "h",
        ],
    ),
    ("named-port.yaml", &["--move-listener", "--addr=:{port}"]),
    (
        "shared-pod.yaml",
        &["--stage", "pods", "--pull-secret", "registry"],
    ),
    ("shared-pod.yaml", &["--stage", "service"]),
    ("shared-pod.yaml", &["--move-listener=--webhook-port=9444"]),
    (
        "self-registering.json",
        &["--service", "hooks/engine", "--kube-version", "1.34"],
    ),
    ("policy-by-name.yaml", &["--kube-version", "1.34"]),
    ("mesh-istio.yaml", &["--kube-version", "1.34"]),
    ("no-user.yaml", &["--kube-version", "1.34"]),
    ("no-path.yaml", &["--kube-version", "1.34"]),
    ("workload-only.yaml", crate::inject_surroundings::STORAGE),
];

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
        let plain = fixture(name);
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
fn the_sidecar_takes_the_ports_name_and_probes_keep_the_number() {
    let input = fixture("named-port.yaml");
    let pod = pod(&input, &[], "Deployment");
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
    let rules = &injected(&input, &[], "NetworkPolicy")["spec"]["ingress"];
    assert_eq!(
        rules,
        &json!([{"ports": [{"port": 8443}, {"port": 18443, "protocol": "TCP"}]}, {"ports": [{"port": 9090}]}])
    );

    let (output, advice) = try_inject(&input, &["--port", "10250"]).unwrap();
    assert_contains(advice, &["POD PORT 10250", "To verify", "--move-listener"]);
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
        try_inject(&input, &[]).unwrap_err(),
        &["--stage pods", "--stage service"],
    );
    let target_port = |input: &str, flags| {
        injected(input, flags, "Service")["spec"]["ports"][1]["targetPort"].take()
    };
    assert_eq!(target_port(&input, &["--stage", "pods"]), 8443);
    let first = inject(&input, &["--stage", "pods"]);
    let second = inject(&first, &["--stage", "service"]);
    assert_eq!(target_port(&second, &[]), "webhook-tap");
    assert_eq!(inject(&second, &["--remove", "--stage", "service"]), first);
    assert_eq!(inject(&first, &["--remove", "--stage", "pods"]), input);

    let sidecar = &pod(&second, &[], "DaemonSet")["containers"][1];
    assert_contains(
        sidecar["args"].to_string(),
        &[
            "tls/cert\"",
            "tls/key\"",
            "path=/routes,type=mutating,failure-policy=Ignore",
        ],
    );
    let seen = json!([
        sidecar["volumeMounts"][0]["name"],
        sidecar["readinessProbe"]["httpGet"]["path"],
        sidecar["securityContext"]["runAsUser"]
    ]);
    assert_eq!(seen, json!(["admission", "/healthz", 101]));
}

#[test]
fn a_network_policy_stays_open_until_the_sidecars_have_gone() {
    let once = inject(&fixture("named-port.yaml"), &[]);
    assert_contains(
        try_inject(&once, &["--remove"]).unwrap().1,
        &["FAILS CALLS", "--remove --stage pods"],
    );
    let halfway = inject(&once, &["--remove", "--stage", "pods"]);
    assert!(!halfway.contains(IMAGE) && halfway.contains("18443"));
    assert_eq!(inject(&halfway, &["--remove"]), fixture("named-port.yaml"));
}

#[test]
fn moving_the_listener_keeps_the_old_port_and_leaves_the_service_alone() {
    let (input, flags) = (
        fixture("shared-pod.yaml"),
        ["--move-listener=--webhook-port=9444"],
    );
    let pod = pod(&input, &flags, "DaemonSet");
    let (webhook, sidecar) = (&pod["containers"][0], &pod["containers"][1]);
    let seen = json!([
        webhook["args"][2],
        webhook["ports"][1],
        webhook["livenessProbe"]["tcpSocket"]["port"],
        sidecar["ports"][0]["containerPort"]
    ]);
    assert_eq!(seen, json!(["9444", {"containerPort": 9444}, 9444, 8443]));
    let (output, advice) = try_inject(&input, &flags).unwrap();
    assert!(output.ends_with(&input[input.find("---").unwrap()..]) && !advice.contains("POD PORT"));
}

#[test]
fn an_unmounted_certificate_gets_a_role_for_that_one_secret() {
    let (input, flags) = (
        fixture("self-registering.json"),
        ["--service", "hooks/engine"],
    );
    let rules = json!([{"apiGroups": [""], "resources": ["secrets"], "resourceNames": ["engine-pair"], "verbs": ["get", "list", "watch"]}]);
    assert_eq!(injected(&input, &flags, "Role")["rules"], rules);
    assert_contains(
        pod(&input, &flags, "Deployment")["containers"][1].to_string(),
        &[
            "--tls-secret=hooks/engine-pair",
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
    let aggregated = "---\n{kind: APIService, metadata: {name: v1.x.example.com}, spec: {service: {name: policy, namespace: hooks}}}\n";
    let cases: [(String, &[&str], &[&str]); 12] = [
        (String::new(), &[], &["registers no webhook"]),
        (engine.clone(), &[], &["--service NS/NAME", "hooks/engine"]),
        (
            engine.replace("--tlsSecretName", "--other"),
            &service,
            &["found no serving certificate", "--tls-secret"],
        ),
        (
            engine.replace("--tlsSecretName", "--dynamic-serving-ca-secret-name"),
            &service,
            &["in memory"],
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
            named.replace("policy-tls}", "policy-tls, defaultMode: 0400}"),
            &[],
            &["mode 0400", "fsGroup"],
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
