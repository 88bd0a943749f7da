//! Certificates and TLS settings that only OpenSSL can make or serve.

use std::process::Command;

use tempfile::TempDir;

use super::{Behaviour, RunningWebhook};
use crate::support::apiserver::MINOR;
use crate::support::in_repository;
use crate::support::process::{Process, run};

const P224: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-224";
pub const P256: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";
const P521: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-521";
pub const RSA: &str = "-newkey rsa:2048";
pub const RSA_1024: &str = "-newkey rsa:1024";
const NAME: &str = "-addext subjectAltName=DNS:wh.default.svc";

/// A webhook whose TLS is OpenSSL's, for keys and versions that rustls cannot serve.
pub struct OpensslWebhook {
    pub port: u16,
    folder: TempDir,
    _process: Process,
}

impl OpensslWebhook {
    /// `script` makes `ca.crt`, `tls.crt`, `tls.key` and perhaps `server.cnf`; `options` go to the server.
    pub fn start(script: &str, options: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        run(Command::new("sh")
            .args(["-ec", script])
            .current_dir(folder.path()));
        let settings = Some(folder.path().join("server.cnf")).filter(|path| path.exists());
        let process = Process::start(
            Command::new("python3")
                .arg(in_repository("tests/backends/openssl_webhook.py"))
                .args(options)
                .envs(settings.map(|path| ("OPENSSL_CONF", path)))
                .current_dir(folder.path()),
        );
        Self {
            port: process.stdout.wait_for("port ").parse().unwrap(),
            folder,
            _process: process,
        }
    }

    pub fn file(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    /// A script to use in place of `root`.
    pub fn same_ca(&self) -> String {
        format!("cp '{}'/ca.* .", self.folder.path().display())
    }
}

fn served(
    id: &str,
    word: &'static str,
    script: String,
    options: &'static [&'static str],
) -> Behaviour {
    Behaviour::new(id, word, move || {
        let server = OpensslWebhook::start(&script, options);
        RunningWebhook {
            bundle: server.file("ca.crt"),
            ..RunningWebhook::new(server.port, server)
        }
    })
}

pub fn root(key: &str) -> String {
    format!("openssl req -x509 -nodes {key} -subj /CN=ca -keyout ca.key -out ca.crt")
}

fn issued(root: &str, leaf: &str) -> String {
    issued_for(crate::support::SERVICE, root, leaf)
}

pub fn issued_for(host: &str, root: &str, leaf: &str) -> String {
    format!(
        "{root}; openssl req -x509 -nodes {leaf} -subj /CN=wh \
         -addext subjectAltName=DNS:{host} -CA ca.crt -CAkey ca.key -keyout tls.key -out tls.crt"
    )
}

pub fn all() -> Vec<Behaviour> {
    let keys = |id, word, ca, leaf: &str| served(id, word, issued(&root(ca), leaf), &[]);
    let settings = |id, word, options| served(id, word, issued(&root(P256), RSA), options);
    let unsupported_by_proxy = |behaviour: Behaviour| Behaviour {
        unsupported_by_proxy: true,
        ..behaviour.showing(&["limit is ours"])
    };
    let request = |name, file| {
        format!(
            "openssl req -new -nodes {P256} -subj /CN={name} -keyout {file}.key -out csr; \
             openssl x509 -req -in csr -out {file}.crt"
        )
    };
    // From OpenSSL 3.2 on, version 1 must be asked for.
    let v1_root = format!(
        "{} -x509v1 -config /dev/null || {{ {} -key ca.key; }}",
        root(P256),
        request("ca", "ca")
    );
    let pss = "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen";
    vec![
        served(
            "req-x509",
            "allowed",
            format!(
                "openssl req -x509 -nodes {RSA} -subj /CN=wh {NAME} -keyout tls.key -out tls.crt; cp tls.crt ca.crt"
            ),
            &[],
        ),
        served(
            "v1-leaf",
            "cert_name_mismatch",
            format!(
                "{}; {} -CA ca.crt -CAkey ca.key",
                root(P256),
                request("wh.default.svc", "tls")
            ),
            &[],
        ),
        served(
            "v1-root",
            "allowed",
            issued(&v1_root, &format!("{P256} -config /dev/null")),
            &[],
        ),
        keys("sha1", "cert_invalid", RSA, &format!("{P256} -sha1")).showing(&["SHA-1"]),
        keys("sha224", "cert_invalid", RSA, &format!("{P256} -sha224")),
        keys("p256-sha512", "allowed", P256, &format!("{P256} -sha512")),
        keys("p521-sha256", "allowed", P521, P256),
        keys("rsa-pss", "allowed", RSA, &format!("{P256} {pss}:digest")),
        keys(
            "rsa-pss-long-salt",
            "cert_unknown_authority",
            RSA,
            &format!("{P256} {pss}:max"),
        ),
        keys(
            "negative-serial",
            if *MINOR < 32 {
                "allowed"
            } else {
                "cert_invalid"
            },
            P256,
            &format!("{P256} -set_serial -5"),
        ),
        unsupported_by_proxy(keys("rsa-1024", "tls_incompatible", P256, RSA_1024)),
        unsupported_by_proxy(keys("rsa-1024-ca", "tls_incompatible", RSA_1024, P256)),
        unsupported_by_proxy(keys("p224-ca", "tls_incompatible", P224, P256)),
        served(
            "p521-leaf-tls12",
            "allowed",
            issued(&root(P256), P521),
            &["--max", "TLSv1_2"],
        ),
        settings("tls12", "allowed", &["--max", "TLSv1_2"]),
        settings("tls11", "tls_incompatible", &["--max", "TLSv1_1"]),
        unsupported_by_proxy(settings(
            "cbc-sha1",
            "tls_incompatible",
            &["--max", "TLSv1_2", "--ciphers", "ECDHE-RSA-AES128-SHA"],
        )),
        settings(
            "cbc-sha256",
            "tls_incompatible",
            &["--max", "TLSv1_2", "--ciphers", "ECDHE-RSA-AES128-SHA256"],
        ),
        Behaviour {
            unsupported_by_proxy: *MINOR < 30,
            ..settings(
                "rsa-key-exchange",
                "tls_incompatible",
                &["--max", "TLSv1_2", "--ciphers", "AES128-GCM-SHA256"],
            )
        },
        settings("group-p521", "allowed", &["--curve", "secp521r1"]),
        settings(
            "openssl-mtls-13",
            "tls_client_cert_required",
            &["--client-ca", "ca.crt"],
        ),
        settings(
            "openssl-mtls-12",
            "tls_client_cert_required",
            &["--client-ca", "ca.crt", "--max", "TLSv1_2"],
        ),
    ]
}
