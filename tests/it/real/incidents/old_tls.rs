//! Webhooks whose TLS the proxy cannot speak. Whether the apiserver can is asked of the apiserver, so
//! these hold on every version.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::cluster::{IncidentCluster, check};
use super::network::{RouteBehaviour, StandInNetwork};
use crate::behaviours::openssl::{OpensslWebhook, P256, RSA, RSA_1024, issued_for, root};
use crate::support::apiserver::config_map;
use crate::support::node::IMAGE;
use crate::support::process::{Process, run};
use crate::support::registered_webhook::CONFIGURATIONS;
use crate::support::{assert_contains, wait_until};

/// The options of a server that has only a CBC cipher.
const CBC: &[&str] = &["--max", "TLSv1_2", "--ciphers", "ECDHE-RSA-AES128-SHA"];
/// The options of a server without TLS 1.3.
const TLS_12: &[&str] = &["--max", "TLSv1_2"];
/// A script that has the server sign only with SHA-1.
const ONLY_SHA_1: &str = "printf \
     'openssl_conf=a\n[a]\nssl_conf=b\n[b]\nsystem_default=c\n[c]\nSignatureAlgorithms=RSA+SHA1\n' \
     >server.cnf";

/// A cluster whose apiserver reaches OpenSSL servers through a stand-in network.
struct OldTlsCluster {
    cluster: IncidentCluster,
    network: StandInNetwork,
}

/// The webhook `NAME.example.com`, whose pods and Service all lead to one server.
struct OldTlsWebhook<'a> {
    old_tls: &'a OldTlsCluster,
    name: &'a str,
    server: OpensslWebhook,
}

impl OldTlsCluster {
    fn start() -> Self {
        let (network, apiserver) = StandInNetwork::with_apiserver();
        let cluster = IncidentCluster::on(apiserver);
        Self { cluster, network }
    }

    /// `ca` is the script that makes its CA, and `key` are OpenSSL's options for its own certificate.
    fn hook<'a>(
        &'a self,
        name: &'a str,
        ca: &str,
        key: &str,
        options: &[&str],
    ) -> OldTlsWebhook<'a> {
        let host = format!("hook.{name}.svc");
        let server = OpensslWebhook::start(&issued_for(&host, ca, key), options);
        let IncidentCluster { apiserver, kubelet } = &self.cluster;
        let mut pod = json!(null);
        self.cluster.install(name, &[], |install| {
            let bundle = BASE64_STANDARD.encode(server.file("ca.crt"));
            install.webhook["clientConfig"]["caBundle"] = bundle.into();
            install.service["spec"]["ports"][0]["name"] = "https".into();
            install.slice["ports"][0]["name"] = "https".into();
            for pod in &mut install.pods {
                pod["status"]["conditions"] = json!([{"type": "Ready", "status": "True"}]);
            }
            pod = install.pods[0]["spec"].clone();
        });
        let labels = json!({"app": "hook"});
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        apiserver.create(
            &format!("/apis/apps/v1/namespaces/{name}/deployments"),
            &json!({
                "metadata": {"name": "hook"},
                "spec": {"selector": {"matchLabels": labels}, "template": template},
            }),
        );
        for index in 0..2 {
            kubelet.route(&format!("{name}/hook-{index}"), server.port);
        }
        self.network
            .set(format!("{host}:443"), RouteBehaviour::LeadsTo(server.port));
        // Configurations come into force in their order.
        apiserver.register("validating", &format!("after-{name}"), Vec::new());
        OldTlsWebhook {
            old_tls: self,
            name,
            server,
        }
    }
}

impl OldTlsWebhook<'_> {
    fn is_answered(&self) -> bool {
        let path = format!("/api/v1/namespaces/{}/configmaps?dryRun=All", self.name);
        let object = config_map(self.name, json!({}));
        let answer = self
            .old_tls
            .cluster
            .apiserver
            .request("POST", &path, &object);
        answer.status() == 201
    }

    fn start(&self, command: &str, flags: &str) -> Process {
        let line = format!("{command} {}.example.com {flags}", self.name);
        Process::start(&mut self.old_tls.cluster.apiserver.webhook_tap(&line))
    }

    #[track_caller]
    fn refusal(&self, command: &str, flags: &str) -> String {
        let mut process = self.start(command, flags);
        let code = process.exit_code();
        let said = process.stderr.text();
        assert_eq!(code, Some(2), "{} {command} {flags}: {said}", self.name);
        assert_eq!(process.stdout.text(), "");
        said
    }

    /// What `inject` says beside its manifests.
    #[track_caller]
    fn injected(&self, flags: &str) -> String {
        let mut process = self.start("inject", &format!("--image {IMAGE} --port 18443 {flags}"));
        assert_eq!(process.exit_code(), Some(0), "{}", process.stderr.text());
        assert_contains(process.stdout.text(), &["name: webhook-tap"]);
        process.stderr.text()
    }

    /// With the version of each object, so that a write that was undone shows too.
    fn objects(&self) -> String {
        let apiserver = &self.old_tls.cluster.apiserver;
        let within = |plural| format!("/api/v1/namespaces/{}/{plural}", self.name);
        let paths = [CONFIGURATIONS.into(), within("services"), within("pods")];
        let items = paths.map(|path| apiserver.get(&path)["items"].to_string());
        items.concat()
    }

    fn store_certificate(&self) {
        let data =
            json!({"tls.crt": self.server.file("tls.crt"), "tls.key": self.server.file("tls.key")});
        self.old_tls.cluster.apiserver.create(
            &format!("/api/v1/namespaces/{}/secrets", self.name),
            &json!({"metadata": {"name": "tls"}, "stringData": data}),
        );
    }

    #[track_caller]
    fn assert_is_not_blamed(&self, flags: &str, reason: &str) {
        let name = self.name;
        let checked = check(
            &self.old_tls.cluster.apiserver,
            &format!("{name}.example.com {flags}"),
        );
        checked.assert_blames(name, &[], &[]);
        assert_eq!(checked.code, 0, "{:#}", checked.report);
        let found = checked.about(name);
        assert!(
            matches!(&found[..], [only] if only.ends_with(" proxy_incompatible")),
            "{:#}",
            checked.report
        );
        assert_contains(checked.text(name), &[reason, "top"]);
        assert!(!checked.text(name).contains("webhook-tap attach"));
    }
}

#[test]
#[ignore = "needs kube-apiserver and OpenSSL: run scripts/test"]
fn no_command_puts_the_proxy_in_and_check_blames_only_what_the_apiserver_refuses() {
    let old_tls = OldTlsCluster::start();
    let (ca, sha_1) = (root(P256), format!("{ONLY_SHA_1}; {}", root(P256)));
    let key_exchange = ["--max", "TLSv1_2", "--ciphers", "AES128-GCM-SHA256"];
    let nobodys = ["--max", "TLSv1_2", "--ciphers", "ECDHE-RSA-AES128-SHA256"];
    let cases: [(&str, &str, &str, &[&str], &str); 6] = [
        ("rsa-1024", &ca, RSA_1024, &[], "only 1024 bits"),
        ("cbc", &ca, RSA, CBC, "ciphers are CBC"),
        ("rsa-kex", &ca, RSA, &key_exchange, "needs RSA key exchange"),
        ("sha-1", &sha_1, RSA, TLS_12, "only with SHA-1"),
        ("rsa-768", &ca, "-newkey rsa:768", TLS_12, "768 bits"),
        ("nobodys", &ca, RSA, &nobodys, "with the apiserver"),
    ];
    for (name, ca, key, options, reason) in cases {
        let hook = old_tls.hook(name, ca, key, options);
        let (before, works) = (hook.objects(), hook.is_answered());
        println!("{name}: the apiserver is answered: {works}");
        assert!(works || !["rsa-1024", "cbc"].contains(&name));

        let image = format!("--image {IMAGE}");
        let mut refusals = vec![
            hook.refusal("inject", &image),
            hook.refusal("attach", "--local 127.0.0.1:0"),
        ];
        if name == "cbc" {
            for via in ["client-config", "port", "service", "copy"] {
                refusals.push(hook.refusal("attach", &format!("{image} --via {via}")));
            }
        }
        for said in refusals {
            assert_contains(&said, &["pod hook-0", reason, "trace -f", "need no proxy"]);
            assert_eq!(said.contains("cannot call it either"), !works, "{said}");
        }
        assert_eq!(hook.objects(), before);
        assert_eq!(hook.is_answered(), works);

        for flags in ["", "--probe"] {
            if works {
                hook.assert_is_not_blamed(flags, reason);
                continue;
            }
            let arguments = format!("{name}.example.com {flags}");
            let checked = check(&old_tls.cluster.apiserver, &arguments);
            let cause = match name {
                "rsa-768" => "cert_invalid",
                _ => "tls_incompatible",
            };
            checked.assert_blames(name, &[cause], &[reason]);
            assert_eq!((checked.code, checked.hops("broken")), (1, "tls".into()));
            assert!(!checked.text(name).contains("webhook-tap attach"));
        }
    }
}

#[test]
#[ignore = "needs kube-apiserver and OpenSSL: run scripts/test"]
fn each_command_refuses_only_what_would_stop_its_own_proxy() {
    let old_tls = OldTlsCluster::start();
    let (apiserver, ca) = (&old_tls.cluster.apiserver, root(P256));
    let image = format!("--image {IMAGE}");

    // It has CBC and RSA key exchange too, and prefers them.
    let ciphers = "AES128-SHA:ECDHE-RSA-AES128-SHA:ECDHE-RSA-AES128-GCM-SHA256";
    let sound = old_tls.hook(
        "sound",
        &ca,
        RSA,
        &["--max", "TLSv1_2", "--ciphers", ciphers],
    );
    sound.store_certificate();
    assert!(!sound.injected("").contains("not checked"));
    assert!(
        check(apiserver, "sound.example.com")
            .about("sound")
            .is_empty()
    );
    let mut attach = sound.start("attach", "--local 127.0.0.1:0");
    attach.stderr.wait_for("attached until");
    wait_until("a call passes through the proxy", || {
        sound.is_answered() && attach.stdout.text().contains("allowed")
    });
    attach.signal(rustix::process::Signal::INT);
    assert_eq!(attach.exit_code(), Some(0));

    // One old replica is enough, and the apiserver can call both.
    let old = issued_for("hook.sound.svc", &sound.server.same_ca(), RSA);
    let old = OpensslWebhook::start(&old, CBC);
    old_tls.cluster.kubelet.route("sound/hook-1", old.port);
    assert_contains(sound.refusal("inject", &image), &["pod hook-1", "CBC"]);
    sound.assert_is_not_blamed("--probe", "pod hook-1");

    let weak_ca = old_tls.hook("weak-ca", &root(RSA_1024), P256, &[]);
    assert_contains(
        weak_ca.refusal("attach", &image),
        &["cannot verify", "only 1024 bits", "webhook-tap inject"],
    );
    weak_ca.injected("");
    weak_ca.assert_is_not_blamed("", "`attach` cannot");
    assert!(weak_ca.is_answered());

    let primes = "-newkey rsa:2048 -pkeyopt rsa_keygen_primes:3";
    let odd_key = old_tls.hook("odd-key", &ca, primes, &[]);
    odd_key.store_certificate();
    for (command, flags) in [("inject", ""), ("attach", "--via service")] {
        let said = odd_key.refusal(command, &format!("{image} {flags}"));
        assert_contains(said, &["cannot serve", "the Secret"]);
    }
    assert!(odd_key.is_answered());

    // Our limit does not hide a fault of its own.
    let foreign = old_tls.hook("foreign", &ca, RSA, CBC);
    let other = issued_for("hook.foreign.svc", &ca, RSA);
    let other = OpensslWebhook::start(&other, CBC);
    for pod in ["foreign/hook-0", "foreign/hook-1"] {
        old_tls.cluster.kubelet.route(pod, other.port);
    }
    let checked = check(apiserver, "foreign.example.com");
    checked.assert_blames(foreign.name, &["cert_unknown_authority"], &[]);
}

#[test]
#[ignore = "needs kube-apiserver and OpenSSL: run scripts/test"]
fn with_no_handshake_attach_finds_out_by_its_probe_and_inject_by_the_secret() {
    let old_tls = OldTlsCluster::start();
    let (apiserver, ca) = (&old_tls.cluster.apiserver, root(P256));
    let resources = [
        "services",
        "pods",
        "secrets",
        "deployments",
        "daemonsets",
        "statefulsets",
        "networkpolicies",
        "mutatingwebhookconfigurations",
        "validatingwebhookconfigurations",
    ];
    let read = resources.join(",");
    run(&mut apiserver.kubectl(&format!(
        "create clusterrole reader --verb=get,list --resource={read}"
    )));
    run(&mut apiserver
        .kubectl("create clusterrolebinding reader --clusterrole=reader --user=reader"));

    let cbc = old_tls.hook("cbc", &ca, RSA, CBC);
    assert_contains(
        cbc.injected("--as reader"),
        &["not checked that the sidecar can speak", "pods/portforward"],
    );
    let entry = || apiserver.get(&format!("{CONFIGURATIONS}/cbc"))["webhooks"].take();
    let before = entry();
    let upstream = format!("--upstream https://127.0.0.1:{}", cbc.server.port);
    let said = cbc.refusal("attach", &format!("--local 127.0.0.1:0 {upstream}"));
    assert_contains(
        &said,
        &[
            "no traffic was moved",
            "CBC ciphers, RSA key exchange",
            "need no proxy",
        ],
    );
    assert!(!said.contains("inject"), "{said}");
    assert!(entry() == before && cbc.is_answered());
    assert_contains(
        cbc.refusal("test", "--yes"),
        &["CBC ciphers, RSA key exchange", "limit is ours"],
    );

    // A webhook that is out of the apiserver's reach for now would come back to a proxy that fails it.
    let cut_off = old_tls.hook("cut-off", &ca, RSA, CBC);
    old_tls.network.set(
        "hook.cut-off.svc:443".into(),
        RouteBehaviour::Refuses("503 Service Unavailable"),
    );
    let upstream = format!("--upstream https://127.0.0.1:{}", cut_off.server.port);
    assert_contains(
        cut_off.refusal("attach", &format!("--local 127.0.0.1:0 {upstream}")),
        &["was not put in", "CBC ciphers"],
    );

    let weak = old_tls.hook("weak", &ca, RSA_1024, &[]);
    weak.store_certificate();
    assert_contains(
        weak.refusal("inject", &format!("--image {IMAGE} --as reader")),
        &["the Secret weak/tls", "only 1024 bits"],
    );

    run(&mut apiserver.kubectl("-n cbc delete pods --all --force"));
    assert_contains(cbc.injected(""), &["not checked", "no pod is ready"]);
}
