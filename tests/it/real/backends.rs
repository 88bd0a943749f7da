//! OPA and kopf behind the proxy, called by a real apiserver.

use std::net::TcpStream;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::support::apiserver::{Apiserver, by_service, by_url, webhook};
use crate::support::pki::{CA, SERVING};
use crate::support::process::Process;
use crate::support::proxy::{Proxy, word};
use crate::support::{assert_contains, free_ports, in_repository, loopback, wait_until};

pub struct Backend {
    pub port: u16,
    _process: Process,
    _folder: TempDir,
}

impl Backend {
    fn start(command: impl FnOnce(u16) -> Command) -> Self {
        let (port, folder) = (free_ports(1), TempDir::new().unwrap());
        SERVING.write(folder.path(), "tls");
        let mut process = Process::start(command(port).current_dir(folder.path()));
        wait_until("the webhook listens", || {
            assert!(process.is_running(), "{}", process.stderr.text());
            TcpStream::connect(loopback(port)).is_ok()
        });
        Self {
            port,
            _process: process,
            _folder: folder,
        }
    }

    pub fn opa() -> Self {
        Self::opa_with(include_str!("../../backends/policy.rego"))
    }

    pub fn opa_with(policy: &str) -> Self {
        let file = tempfile::NamedTempFile::with_suffix(".rego").unwrap();
        std::fs::write(&file, policy).unwrap();
        Self::start(|port| {
            let mut opa = Command::new("opa");
            opa.args([
                "run",
                "--server",
                "--skip-version-check",
                "--addr",
                &loopback(port).to_string(),
            ]);
            opa.args([
                "--tls-cert-file",
                "tls.crt",
                "--tls-private-key-file",
                "tls.key",
            ])
            .arg(file.path());
            opa
        })
    }

    pub fn kopf(apiserver: &Apiserver) -> Self {
        Self::start(|port| {
            let mut kopf = Command::new("kopf");
            kopf.args(["run", "--standalone", "-A"])
                .arg(in_repository("tests/backends/kopf_hook.py"));
            kopf.env("KUBECONFIG", apiserver.kubeconfig())
                .env("PORT", port.to_string());
            kopf.envs([
                ("CERT", "tls.crt"),
                ("KEY", "tls.key"),
                ("PYTHONDONTWRITEBYTECODE", "1"),
            ]);
            kopf
        })
    }

    pub fn url(&self) -> String {
        format!("https://{}", loopback(self.port))
    }
}

#[test]
#[ignore = "needs kube-apiserver, OPA and kopf: run scripts/test"]
fn verdicts_of_opa_and_kopf_arrive_unchanged_by_service_and_by_url() {
    let apiserver = Apiserver::start(&[]);
    let (opa, kopf) = (Backend::opa(), Backend::kopf(&apiserver));
    let (mut opa_proxy, mut kopf_proxy) = (
        Proxy::to(&opa.url()).start(),
        Proxy::to(&kopf.url()).start(),
    );
    for (route, config) in [("service", by_service as fn(_, _, _) -> _), ("url", by_url)] {
        let hook =
            |name, port, path| webhook(&format!("{name}-{route}"), config(port, path, &CA.chain));
        apiserver.register(
            "validating",
            route,
            vec![
                hook("opa", opa_proxy.port, "/"),
                hook("check", kopf_proxy.port, "/check"),
            ],
        );
        apiserver.register(
            "mutating",
            route,
            vec![hook("label", kopf_proxy.port, "/label")],
        );
        let create = |name, data| apiserver.dry_run(&format!("{name}-{route}"), data);

        assert_eq!(create("opa", json!({"fine": "x"})).status(), 201);
        let denied = create("opa", json!({"forbidden": "x"}));
        assert_eq!(denied.status(), 400);
        assert_contains(
            denied.text(),
            &["denied the request: key 'forbidden' is not allowed"],
        );

        // kopf handles a resource only once its own discovery has found it.
        let direct = hook("direct", kopf.port, "/check");
        apiserver.register("validating", &format!("direct-{route}"), vec![direct]);
        wait_until("kopf knows ConfigMaps", || {
            create("direct", json!({})).header("warning").is_some()
        });
        let warned = create("check", json!({"fine": "x"}));
        assert_eq!(
            (warned.status(), warned.header("warning")),
            (201, Some(r#"299 - "checked by kopf""#))
        );
        let denied = create("check", json!({"forbidden": "x"}));
        assert_eq!(denied.status(), 403);
        assert_contains(
            denied.text(),
            &["denied the request: key 'forbidden' is not allowed"],
        );
        assert_eq!(
            create("label", json!({})).json()["metadata"]["labels"]["mutated-by"],
            "kopf"
        );
    }

    let seen = |records: Vec<serde_json::Value>| -> Vec<String> {
        records
            .iter()
            .map(|record| {
                format!(
                    "{} {}",
                    word(record),
                    record["connection"]["http"].as_str().unwrap()
                )
            })
            .collect()
    };
    assert_eq!(
        seen(opa_proxy.finish()),
        ["allowed 1.1", "denied 1.1", "allowed 2", "denied 2"]
    );
    let records = kopf_proxy.finish();
    assert_eq!(
        records[0]["response"]["warnings"],
        json!(["checked by kopf"])
    );
    assert_eq!(
        records[2]["response"]["patch"],
        json!([{"op": "add", "path": "/metadata/labels/mutated-by"}])
    );
    assert_eq!(
        seen(records),
        [
            "allowed 1.1",
            "denied 1.1",
            "patched 1.1",
            "allowed 2",
            "denied 2",
            "patched 2"
        ]
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn an_apiserver_that_refuses_our_certificate_is_told_apart_by_reason() {
    use crate::support::pki::{Pair, days, for_names};
    use crate::support::proxy::{Builder, detail};
    let apiserver = Apiserver::start(&[]);
    for (name, served, reason) in [
        (
            "expired",
            CA.leaf(|params| params.not_after = days(-3)),
            "expired at",
        ),
        (
            "early",
            CA.leaf(|params| params.not_before = days(3)),
            "not yet valid",
        ),
        (
            "misnamed",
            CA.leaf(for_names(&["other.svc"])),
            "the certificate is for other.svc",
        ),
        (
            "untrusted",
            Pair::ca("stranger", None, |_| {}).leaf(|_| {}),
            "caBundle probably lacks our issuer \"CN=stranger\"",
        ),
    ] {
        let proxy = Builder::bare("http://127.0.0.1:1")
            .serving(&served)
            .args(&["--webhook", "name=w,path=/,failure-policy=Ignore"])
            .start();
        apiserver.register(
            "validating",
            name,
            vec![webhook(name, by_service(proxy.port, "/", &CA.chain))],
        );
        assert_contains(apiserver.dry_run(name, json!({})).text(), &["x509"]);
        let record = proxy.record(0);
        assert_eq!(
            (word(&record), &record["effect"]),
            ("caller_rejected_certificate", &json!("failed_open"))
        );
        assert_contains(detail(&record), &["bad_certificate (42)", reason]);
    }
}
