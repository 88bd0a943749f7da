//! `attach` with pods, by the usual redirect methods, and every way in which it ends.

use std::process::Command;
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::deployed_webhook::DeployedWebhook;
use crate::support::node::Namespace;
use crate::support::process::{Process, run};
use crate::support::{assert_contains, in_repository, wait_until};

/// As when the laptop is closed: the command and the janitor beside it stop at once.
pub fn vanish(attach: &Process) {
    let janitor =
        run(Command::new("pgrep").args(["-P", &attach.pid().as_raw_nonzero().to_string()]));
    attach.signal(Signal::STOP);
    kill_process(
        Pid::from_raw(janitor.trim().parse().unwrap()).unwrap(),
        Signal::KILL,
    )
    .unwrap();
    attach.signal(Signal::KILL);
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn every_redirect_method_fails_no_call_and_leaves_the_cluster_as_it_was() {
    let deployed = DeployedWebhook::new("ways");
    let namespace = &deployed.namespace;
    namespace.kubectl("label namespace ways pod-security.kubernetes.io/enforce=restricted");
    run(namespace
        .command("kubectl")
        .args(["apply", "-f"])
        .arg(in_repository("manifests/rbac")));
    for role in ["read", "redirect", "pods"] {
        namespace.kubectl(&format!(
            "create clusterrolebinding on-call-{role} --clusterrole webhook-tap-{role} --user on-call"
        ));
    }
    namespace.with_no_failed_call(|| {
        for flags in [
            "--via client-config --replicas 2",
            "--via service",
            "--local 127.0.0.1:0",
        ] {
            let start = Instant::now();
            let mut attach = deployed.attach(&format!("{flags} --as on-call"));
            assert_contains(
                attach.stdout.wait_for("{\"schema\""),
                &["\"webhook\":\"ways.example.com\"", "\"outcome\":\"denied\""],
            );
            println!(
                "{flags}: the first call was on screen after {:?}",
                start.elapsed()
            );
            for pod in namespace
                .pods()
                .iter()
                .filter(|pod| pod["metadata"]["labels"]["webhook-tap/session"].is_string())
            {
                assert!(
                    !pod["spec"].to_string().contains("serviceAccountToken")
                        && pod["spec"]["containers"][0]["ports"][0]["containerPort"] == 8443
                );
            }
            attach.signal(Signal::INT);
            assert_eq!(attach.exit_code(), Some(0), "{}", attach.stderr.text());
            deployed.wait_until_as_before(&attach);
        }
    });
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_ca_bundle_that_is_filled_in_later_is_learnt_and_the_webhooks_network_policy_is_mirrored() {
    let deployed = DeployedWebhook::new("unfilled");
    let namespace = &deployed.namespace;
    let set_bundle = |bundle: &str| {
        let entry = json!({"name": "unfilled.example.com", "clientConfig": {"caBundle": bundle}});
        let patch = json!({"webhooks": [entry]});
        namespace.kubectl(&format!(
            "patch validatingwebhookconfiguration unfilled -p {patch}"
        ));
    };
    let peers = json!([{"ipBlock": {"cidr": "192.0.2.0/28"}}]);
    let policy = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"name": "theirs", "namespace": "unfilled"},
        "spec": {"podSelector": {"matchLabels": {"app": "policy"}}, "ingress": [{"from": peers}]},
    });
    namespace.kubectl("delete networkpolicy policy");
    namespace.apply(&policy.to_string());
    set_bundle("");

    let mut attach = deployed.attach("--via copy --label team=a");
    let admitted = namespace.kubectl(
        "get networkpolicies -l app.kubernetes.io/managed-by=webhook-tap \
         -o jsonpath={.items[0].spec.ingress[0].from}",
    );
    assert_eq!(admitted, peers.to_string());
    set_bundle(
        deployed.before[3][0]["clientConfig"]["caBundle"]
            .as_str()
            .unwrap(),
    );
    wait_until("calls pass", || namespace.check_call().is_ok());
    assert!(attach.is_running(), "{}", attach.stderr.text());
    attach.signal(Signal::INT);
    assert_eq!(attach.exit_code(), Some(0), "{}", attach.stderr.text());
    deployed.wait_until_as_before(&attach);
    assert_eq!(
        namespace
            .kubectl("get networkpolicies -o name")
            .lines()
            .count(),
        1
    );
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn sigkill_after_each_step_ends_restored() {
    let deployed = DeployedWebhook::new("killed");
    for step in [
        "wrote the undo record",
        "appended our CA",
        "created the pods",
        "janitor are running",
        "\nthe apiserver reaches and trusts",
        "attached until",
    ] {
        let attach = deployed.start("");
        attach.stderr.wait_for(step);
        attach.signal(Signal::KILL);
        deployed.wait_until_as_before(&attach);
    }
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn the_janitor_pod_restores_when_the_laptop_vanishes() {
    let deployed = DeployedWebhook::new("vanished");
    for (flags, kill_proxy, reason) in [
        ("--via service", false, "fallen silent"),
        ("--via client-config", true, "proxy has died"),
        ("--ttl 5s", false, "time is up"),
    ] {
        let attach = deployed.attach(flags);
        let mut logs = deployed.namespace.command("kubectl");
        let janitor = deployed.janitor_pod();
        let log = Process::start(logs.args(["logs", "--follow"]).args(janitor.split(' ')));
        vanish(&attach);
        let start = Instant::now();
        if kill_proxy {
            deployed.delete_pod("-0");
        }
        assert_contains(log.stdout.wait_for("restoring, since"), &[reason]);
        println!("{reason}: restoring after {:?}", start.elapsed());
        deployed.wait_until_as_before(&attach);
    }
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn a_lost_pod_or_a_reverted_service_ends_the_session_with_the_reason() {
    let deployed = DeployedWebhook::new("faults");
    let revert = || {
        let patch = r#"{"spec":{"selector":{"app":"policy"}}}"#;
        deployed.namespace.kubectl(&format!(
            "patch service policy --field-manager gitops -p {patch}"
        ));
    };
    let cases: [(&str, &dyn Fn(), &str); 2] = [
        ("", &|| deployed.delete_pod("-0"), "the proxy has died"),
        (
            "--via service",
            &revert,
            "\"gitops\" wrote Service faults/policy",
        ),
    ];
    for (flags, fault, reason) in cases {
        let mut attach = deployed.attach(flags);
        fault();
        assert_eq!(attach.exit_code(), Some(1));
        assert_contains(attach.stderr.text(), &[reason]);
        deployed.wait_until_as_before(&attach);
    }
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn the_method_and_the_namespace_follow_from_what_is_in_the_cluster() {
    let namespace = Namespace::create("choices");
    let manifests = namespace.manifests().replace("replicas: 2", "replicas: 1");
    namespace.install(&manifests);
    let plan = || {
        let output = namespace
            .webhook_tap("attach choices --dry-run")
            .output()
            .unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert_contains(plan(), &["append our CA", "can borrow that right"]);
    namespace.kubectl("label validatingwebhookconfiguration choices gatekeeper.sh/system=yes");
    assert_contains(plan(), &["point the selector of Service choices/policy"]);
    namespace.apply(&manifests.replace(
        "    - port: 443\n",
        "    - {name: metrics, port: 9090}\n    - port: 443\n      name: https\n",
    ));
    assert_contains(plan(), &["add the port 14443 to Service choices/policy"]);

    let gating = |operation, resource| {
        let rule =
            format!("[{operation}], apiGroups: [\"\"], apiVersions: [v1], resources: [{resource}]");
        let manifests = manifests.replace(
            "[CREATE], apiGroups: [\"\"], apiVersions: [v1], resources: [configmaps]",
            &rule,
        );
        manifests.replace(
            "objectSelector:\n      matchLabels: {webhook:",
            "namespaceSelector:\n      matchLabels: {kubernetes.io/metadata.name:",
        )
    };
    namespace.apply(&gating("UPDATE", "services"));
    assert_contains(plan(), &["could block the restoring write"]);

    namespace.kubectl("label validatingwebhookconfiguration choices gatekeeper.sh/system-");
    namespace.apply(
        &gating("CREATE", "pods").replace("service: {name: policy,", "service: {name: absent,"),
    );
    wait_until("an exempt namespace is named", || {
        plan().contains("give --namespace kube-system")
    });
    let asked = run(&mut namespace.webhook_tap("attach choices --dry-run -n kube-system"));
    assert_contains(asked, &["in the namespace kube-system"]);
}
