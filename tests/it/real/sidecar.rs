//! What `inject` prints, judged by a real apiserver and by Kustomize; and `--tls-secret`.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::inject::{CASES, NEW_PORT, fixture, inject, words};
use crate::reload::serves;
use crate::support::apiserver::Apiserver;
use crate::support::node::IMAGE;
use crate::support::pki::{CA, Pair, SERVING};
use crate::support::process::{run, webhook_tap};
use crate::support::proxy::Builder;
use crate::support::{assert_contains, wait_until};

fn kubectl(apiserver: &Apiserver, arguments: &str, input: &str) -> String {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("input"), input).unwrap();
    run(apiserver
        .kubectl(&format!("--namespace hooks {arguments}"))
        .current_dir(folder.path()))
}

pub fn with_namespace() -> Apiserver {
    let apiserver = Apiserver::start(&[]);
    apiserver.create(
        "/api/v1/namespaces",
        &json!({"metadata": {"name": "hooks"}}),
    );
    apiserver
}

#[test]
#[ignore = "needs kube-apiserver and kustomize: run scripts/test"]
fn every_output_passes_a_strict_dry_run_and_the_patch_builds_the_same() {
    let apiserver = with_namespace();
    let kustomized = |files: &[(&str, &str)], kustomization: Value| {
        let folder = TempDir::new().unwrap();
        for (name, text) in files
            .iter()
            .chain([&("kustomization.yaml", kustomization.to_string().as_str())])
        {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        run(Command::new("kustomize").arg("build").arg(folder.path()))
    };
    for (name, flags) in CASES {
        let (original, output) = (fixture(name), |format| {
            inject(&fixture(name), &words(&format!("{flags} -o {format}")))
        });
        kubectl(
            &apiserver,
            "apply --dry-run=server --validate=strict -f input",
            &output("yaml"),
        );
        let files = [
            ("base.yaml", original.as_str()),
            ("new.yaml", &output("resources")),
            ("patch.yaml", &output("patch")),
        ];
        let patched = kustomized(
            &files,
            json!({"resources": ["base.yaml", "new.yaml"], "patches": [{"path": "patch.yaml"}]}),
        );
        assert_eq!(
            patched,
            kustomized(
                &[("all.yaml", &output("yaml"))],
                json!({"resources": ["all.yaml"]})
            ),
            "{name} {flags:?}"
        );
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn outputs_in_kubectls_dialect_and_without_a_user_are_admitted_as_restricted() {
    let apiserver = with_namespace();
    let dry_run = "apply --dry-run=server --validate=strict --warnings-as-errors -f input";
    for input in crate::inject_surroundings::dialects() {
        kubectl(&apiserver, dry_run, &inject(&input, &[NEW_PORT]));
    }
    kubectl(
        &apiserver,
        "label namespace hooks pod-security.kubernetes.io/warn=restricted",
        "",
    );
    kubectl(
        &apiserver,
        dry_run,
        &inject(&fixture("no-user.yaml"), &["--kube-version=1.34", NEW_PORT]),
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_live_workload_is_injected_and_what_may_block_it_is_named() {
    let apiserver = with_namespace();
    let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let schema = json!({"openAPIV3Schema": anything});
    let version = json!({"name": "v2", "served": true, "storage": true, "schema": schema});
    let names = json!({"kind": "CiliumNetworkPolicy", "plural": "ciliumnetworkpolicies"});
    apiserver.create(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        &json!({
            "metadata": {"name": "ciliumnetworkpolicies.cilium.io"},
            "spec": {"group": "cilium.io", "scope": "Namespaced", "names": names, "versions": [version]},
        }),
    );
    wait_until("the kind is served", || {
        apiserver.get("/apis").to_string().contains("cilium.io")
    });
    let rules =
        json!({"endpointSelector": {}, "ingress": [{"toPorts": [{"ports": [{"port": "9502"}]}]}]});
    apiserver.create(
        "/apis/cilium.io/v2/namespaces/hooks/ciliumnetworkpolicies",
        &json!({
            "apiVersion": "cilium.io/v2",
            "kind": "CiliumNetworkPolicy",
            "metadata": {"name": "fence"},
            "spec": rules,
        }),
    );
    kubectl(&apiserver, "apply -f input", &fixture("workload-only.yaml"));
    let live = |flags: &str| {
        let mut command =
            apiserver.webhook_tap(&format!("inject -n hooks --image {IMAGE} {flags}"));
        let output = command
            .args(words(crate::inject_surroundings::STORAGE))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
    };
    let [output, advice] = live("");
    assert_contains(advice, &["CiliumNetworkPolicy hooks/fence"]);
    assert_contains(
        kubectl(&apiserver, "apply -f input", &output),
        &[
            "daemonset.apps/storage configured",
            "storage-webhook-tap created",
        ],
    );

    let read = "--verb=get,list --resource=services,deployments,daemonsets,statefulsets,\
        networkpolicies,mutatingwebhookconfigurations,validatingwebhookconfigurations";
    kubectl(&apiserver, &format!("create clusterrole reader {read}"), "");
    kubectl(
        &apiserver,
        "create clusterrolebinding reader --clusterrole=reader --user=reader",
        "",
    );
    assert_contains(
        &live("--as reader")[1],
        &["not checked", "ciliumnetworkpolicies.cilium.io"],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_live_webhook_is_injected_and_restored_through_kubectl_apply() {
    let apiserver = with_namespace();
    let live = |arguments: &[&str]| {
        webhook_tap()
            .args(arguments)
            .env("KUBECONFIG", apiserver.kubeconfig())
            .output()
            .unwrap()
    };
    let printed = |arguments: &[&str]| {
        let output = live(&[&["inject", "--image", IMAGE], arguments].concat());
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    };
    let specs = || {
        kubectl(
            &apiserver,
            "get deployments,daemonsets,services,networkpolicies -o jsonpath={.items[*].spec}",
            "",
        )
    };
    for (name, webhook, flags) in [
        ("named-port.yaml", "policy.example.com", &[][..]),
        ("low-port.yaml", "identity.example.com", &[]),
        (
            "named-port.yaml",
            "validating/policy",
            &["--move-listener=--addr=:9444"],
        ),
        (
            "shared-pod.yaml",
            "mutating/edge/routes.example.com",
            &[NEW_PORT, "--stage", "service"],
        ),
    ] {
        kubectl(&apiserver, "apply -f input", &fixture(name));
        let before = specs();
        let first = printed(&[&[webhook], flags].concat());
        assert_contains(&first, &["initContainers"]);
        assert_eq!(specs(), before, "inject itself changes nothing");
        kubectl(&apiserver, "apply -f input", &first);
        let injected = specs();
        kubectl(
            &apiserver,
            "apply -f input",
            &printed(&[&[webhook], flags].concat()),
        );
        assert_eq!(specs(), injected);
        kubectl(
            &apiserver,
            "apply -f input",
            &printed(&[webhook, "--remove"]),
        );
        assert!(
            specs() == before && injected != before,
            "{}\n{before}",
            specs()
        );
    }
    for (arguments, reason) in [
        (
            &["tail", "nobody"][..],
            "validating/policy/policy.example.com",
        ),
        (&["tail", "policy", "--no-follow"], "has no pods"),
        (
            &["tail", "policy", "--as", "nobody"],
            "grant the verb list on",
        ),
        (&["tail", "policy", "--context", "absent"], "--context"),
    ] {
        let output = live(arguments);
        assert_eq!(output.status.code(), Some(2));
        assert_contains(String::from_utf8_lossy(&output.stderr), &[reason]);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_printed_removal_restores_all_in_either_mode_or_is_not_printed() {
    let apiserver = with_namespace();
    let live = |flags: &str| {
        let arguments = format!("inject policy --image {IMAGE} {flags}");
        let output = apiserver.webhook_tap(&arguments).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        match output.status.code() {
            Some(0) => Ok(stdout),
            Some(2) if stdout.is_empty() => Err(stderr),
            other => panic!("{other:?}: {stderr}"),
        }
    };
    let specs = || {
        kubectl(
            &apiserver,
            "get deployments,services,networkpolicies -o jsonpath={.items[*].spec}",
            "",
        )
    };
    let (client_side, server_side) = (
        "apply -f input",
        "apply --server-side --force-conflicts -f input",
    );
    // As Helm makes objects: with no last-applied annotation.
    let install = || {
        kubectl(
            &apiserver,
            "delete --ignore-not-found -f input",
            &fixture("named-port.yaml"),
        );
        kubectl(
            &apiserver,
            "apply --server-side --field-manager helm -f input",
            &fixture("named-port.yaml"),
        );
        specs()
    };
    for way_out in [client_side, server_side] {
        let before = install();
        kubectl(&apiserver, client_side, &live("").unwrap());
        assert_contains(specs(), &["--addr=:19443"]);
        kubectl(&apiserver, way_out, &live("--remove").unwrap());
        assert_eq!(specs(), before, "{way_out}");
    }

    install();
    kubectl(&apiserver, server_side, &live("").unwrap());
    assert_contains(
        live("--remove").unwrap_err(),
        &["nothing is printed", "--apply"],
    );

    install();
    kubectl(&apiserver, client_side, &live(NEW_PORT).unwrap());
    assert_contains(
        live("--remove").unwrap_err(),
        &["nothing is printed", "NetworkPolicy"],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_secret_is_waited_for_and_followed_with_a_role_for_it_alone() {
    let apiserver = with_namespace();
    let builder = || {
        let flags = [
            "--tls-secret",
            "hooks/engine-pair",
            "--as",
            "system:serviceaccount:hooks:default",
        ];
        Builder::bare("https://127.0.0.1:1")
            .args(&flags)
            .env("KUBECONFIG", apiserver.kubeconfig().to_str().unwrap())
    };
    assert_contains(
        builder().refusal(),
        &[
            "--tls-secret hooks/engine-pair",
            "grant the verb get on secrets",
        ],
    );
    let proxy = builder().args(&["--wait-for-cert"]).start();
    let waits_for = |reason| wait_until(reason, || proxy.admin("/readyz").text().contains(reason));
    waits_for("needs the verbs list and watch");
    for arguments in [
        "create role pair --verb=list,watch --resource=secrets --resource-name=engine-pair",
        "create rolebinding pair --role=pair --serviceaccount=hooks:default",
    ] {
        kubectl(&apiserver, arguments, "");
    }
    waits_for("does not exist");
    let secrets = "/api/v1/namespaces/hooks/secrets";
    apiserver.create(secrets, &json!({"metadata": {"name": "engine-pair"}}));
    waits_for("has no tls.crt");

    let store = |certificate: &Pair, key: &Pair| {
        let data = json!({"stringData": {"tls.crt": certificate.chain, "tls.key": key.key}});
        assert_eq!(
            apiserver
                .request("PATCH", &format!("{secrets}/engine-pair"), &data)
                .status(),
            200
        );
    };
    store(&SERVING, &SERVING);
    waits_for("ready");
    let next = CA.leaf(|_| {});
    store(&next, &SERVING);
    proxy.process.stderr.wait_for("last good one stays");
    assert!(serves(&proxy, &SERVING));
    store(&next, &next);
    wait_until("the new certificate is served", || serves(&proxy, &next));
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_pair_in_a_secret_is_found_under_any_names_and_is_not_the_cas() {
    let apiserver = Apiserver::start(&[]);
    let entries = json!({
        "ca.pem": CA.chain,
        "ca-private.pem": CA.key,
        "public.pem": SERVING.chain,
        "private.pem": SERVING.key,
    });
    let secret = json!({"metadata": {"name": "odd"}, "stringData": entries});
    apiserver.create("/api/v1/namespaces/default/secrets", &secret);
    let proxy = Builder::bare("https://127.0.0.1:1")
        .args(&["--tls-secret", "default/odd"])
        .env("KUBECONFIG", apiserver.kubeconfig().to_str().unwrap())
        .start();
    assert!(serves(&proxy, &SERVING));
}
