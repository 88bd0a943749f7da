//! Keys as OpenSSL writes them.

use std::process::Command;

use crate::support::http::Client;
use crate::support::pki::{self, CA};
use crate::support::process::run;
use crate::support::proxy::Builder;
use crate::support::{SERVICE, assert_contains};

fn with_key(generate: &str) -> Builder {
    let builder = Builder::bare("http://127.0.0.1:1").args(&[
        "--tls-cert",
        "tls.crt",
        "--tls-key",
        "tls.key",
    ]);
    CA.write(builder.folder(), "ca");
    let issue = format!(
        "openssl req -x509 -key tls.key -passin pass:word -subj /CN=wh -CA ca.crt -CAkey ca.key \
         -text -out tls.crt -addext subjectAltName=DNS:{SERVICE} \
         -addext basicConstraints=CA:FALSE"
    );
    run(Command::new("sh")
        .args(["-ec", &format!("openssl {generate} >tls.key; {issue}")])
        .current_dir(builder.folder()));
    builder
}

#[test]
#[ignore = "needs OpenSSL: run scripts/test"]
fn pkcs1_pkcs8_and_sec1_keys_are_served() {
    for generate in [
        "genrsa -traditional 2048",
        "genrsa 3072",
        "ecparam -genkey -name prime256v1",
        "ecparam -genkey -name secp521r1",
        "genpkey -algorithm ed25519",
    ] {
        let proxy = with_key(generate).start();
        assert!(
            Client::open(proxy.port, SERVICE, pki::client(&CA.chain, None)).is_ok(),
            "{generate}"
        );
    }
}

#[test]
#[ignore = "needs OpenSSL: run scripts/test"]
fn encrypted_and_weak_keys_are_refused_with_advice() {
    for (generate, advice) in [
        ("genrsa -aes128 -passout pass:word 2048", "openssl pkey"),
        (
            "genrsa -traditional -aes128 -passout pass:word 2048",
            "openssl pkey",
        ),
        ("genrsa 1024", "at least 2048 bits"),
    ] {
        assert_contains(with_key(generate).refusal(), &["--tls-key tls.key", advice]);
    }
}

#[test]
#[ignore = "needs OpenSSL: run scripts/test"]
fn inject_refuses_a_secret_in_the_manifests_that_the_sidecar_could_not_serve() {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use crate::behaviours::openssl::{OpensslWebhook, P256, RSA, RSA_1024, issued_for, root};
    use crate::inject::{fixture, try_inject};

    for (key, is_refused) in [(RSA, false), (RSA_1024, true)] {
        let made = OpensslWebhook::start(&issued_for("policy.hooks.svc", &root(P256), key), &[]);
        let secret = serde_json::json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "policy-tls"},
            "data": {"tls.crt": BASE64_STANDARD.encode(made.file("tls.crt"))},
            "stringData": {"tls.key": made.file("tls.key")},
        });
        let input = format!("{}\n---\n{secret}\n", fixture("named-port.yaml"));
        for flags in [&[][..], &["--tls-secret", "policy-tls"]] {
            let refusal = try_inject(&input, flags).err();
            assert_eq!(refusal.is_some(), is_refused, "{refusal:?}");
            if let Some(said) = refusal {
                assert_contains(said, &["policy-tls", "only 1024 bits", "2048"]);
            }
        }
        assert!(try_inject(&input, &["--remove"]).is_ok());
    }
}
