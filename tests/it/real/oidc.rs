//! `auth-provider: oidc` with refresh tokens that work once, shared with the real kubectl.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use crate::support::apiserver::Apiserver;
use crate::support::http::{Message, with_length};
use crate::support::pki::CA;
use crate::support::process::{Process, run};
use crate::support::registered_webhook::{at_once, by_own_url};
use crate::support::relay::{Outage, Relay};
use crate::support::webhook::{Act, OK_JSON, Webhook};
use crate::support::{assert_contains, wait_until};

fn id_token(serial: usize, lifetime: i64) -> String {
    let claims = json!({"exp": jiff::Timestamp::now().as_second() + lifetime, "jti": serial});
    format!(
        "e30.{}.c2ln",
        BASE64_URL_SAFE_NO_PAD.encode(claims.to_string())
    )
}

/// A user whose ID token has expired, with a provider that takes each refresh token once.
struct Login {
    relay: Arc<Relay>,
    refreshes: Arc<AtomicUsize>,
    _provider: Webhook,
}

impl Login {
    /// A client with a secret must give it in the header, and one without must name itself in the
    /// form. New ID tokens last `lifetime` seconds.
    fn new(apiserver: &Apiserver, secret: Option<&'static str>, lifetime: i64) -> Self {
        let relay = Arc::new(Relay::start(apiserver));
        let refreshes = Arc::new(AtomicUsize::new(0));
        let (accepting, count) = (relay.clone(), refreshes.clone());
        let provider = Webhook::start(move |request: &Message| {
            let reply =
                |head, body: Value| vec![Act::Send(with_length(head, body.to_string().as_bytes()))];
            if request.second_word() == "/dex/.well-known/openid-configuration" {
                let endpoint = format!("https://{}/dex/token", request.header("host").unwrap());
                return reply(OK_JSON, json!({"token_endpoint": endpoint}));
            }
            let form = request.text();
            let has = |pair: &str| form.split('&').any(|given| given == pair);
            let is_client = match (secret, request.header("authorization")) {
                (Some(secret), Some(header)) => {
                    header.ends_with(&BASE64_STANDARD.encode(format!("cli:{secret}")))
                }
                (None, None) => has("client_id=cli") && !form.contains("client_secret"),
                _ => false,
            };
            let serial = count.load(SeqCst);
            let is_granted = is_client
                && has("grant_type=refresh_token")
                && has(&format!("refresh_token=once%2B{serial}"))
                && count
                    .compare_exchange(serial, serial + 1, SeqCst, SeqCst)
                    .is_ok();
            if !is_granted {
                let head = "HTTP/1.1 400 Bad Request\r\nContent-Type: application/json";
                return reply(
                    head,
                    json!({"error": "invalid_grant", "error_description": form}),
                );
            }
            let token = id_token(serial, lifetime);
            accepting.accept_token(&token);
            let next = format!("once+{}", serial + 1);
            reply(
                OK_JSON,
                json!({"access_token": "a", "id_token": token, "refresh_token": next}),
            )
        });
        let ca = relay.kubeconfig().with_file_name("idp.pem");
        std::fs::write(&ca, &CA.chain).unwrap();
        let mut config = json!({
            "idp-issuer-url": format!("{}/dex/", provider.url()),
            "client-id": "cli",
            "id-token": id_token(0, -60),
            "refresh-token": "once+0",
        });
        if let Some(secret) = secret {
            config["client-secret"] = secret.into();
            config["idp-certificate-authority"] = json!(ca);
        } else {
            config["idp-certificate-authority-data"] = BASE64_STANDARD.encode(&CA.chain).into();
        }
        relay.set_user(json!({"auth-provider": {"name": "oidc", "config": config}}));
        Self {
            relay,
            refreshes,
            _provider: provider,
        }
    }

    #[track_caller]
    fn kubectl(&self, arguments: &str) {
        let mut kubectl = Command::new("kubectl");
        kubectl.env("KUBECONFIG", self.relay.kubeconfig());
        kubectl.env("HOME", self.relay.kubeconfig().with_file_name(""));
        run(kubectl.args(arguments.split(' ')));
    }

    /// Makes kubectl use the refresh token that is saved.
    #[track_caller]
    fn assert_kubectl_can_refresh(&self) {
        let before = self.refreshes.load(SeqCst);
        self.kubectl("config set-credentials relayed --auth-provider-arg=id-token-");
        self.kubectl("get --raw /version");
        assert_eq!(self.refreshes.load(SeqCst), before + 1);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn no_command_logs_the_user_out_of_kubectl() {
    let apiserver = Apiserver::start(&[]);
    at_once(&[
        &|| {
            let login = Login::new(&apiserver, Some("hush"), 3600);
            let start = |_| Process::start(&mut login.relay.webhook_tap("status"));
            for mut process in [(); 4].map(start) {
                assert_eq!(process.exit_code(), Some(0), "{}", process.stderr.text());
            }
            assert_eq!(login.refreshes.load(SeqCst), 1);
            login.assert_kubectl_can_refresh();
        },
        &|| {
            // Each token is too short to keep, and kubectl turns the file into its own YAML.
            let login = Login::new(&apiserver, None, 5);
            login.kubectl("get --raw /version");
            let path = login.relay.kubeconfig();
            let read = || std::fs::read_to_string(&path).unwrap();
            let before = format!("# mine\n{}", read());
            std::fs::write(&path, &before).unwrap();
            run(&mut login.relay.webhook_tap("status"));
            let after = read();
            let changed = before
                .lines()
                .zip(after.lines())
                .filter(|(old, new)| old != new);
            assert_eq!(changed.count(), 2, "{after}");
            login.assert_kubectl_can_refresh();
        },
        &|| {
            let login = Login::new(&apiserver, None, 3600);
            let mut cat = Command::new("cat");
            let cat = cat
                .arg(login.relay.kubeconfig())
                .stdout(std::process::Stdio::piped());
            let mut cat = cat.spawn().unwrap();
            let mut command = login.relay.webhook_tap("status --kubeconfig /dev/stdin");
            let mut piped = Process::start_with(command.stdin(cat.stdout.take().unwrap()));
            assert_eq!(piped.exit_code(), Some(2));
            assert_contains(piped.stderr.text(), &["came through a pipe"]);
            cat.wait().unwrap();
            assert_eq!(login.refreshes.load(SeqCst), 0);

            login.refreshes.store(7, SeqCst);
            let mut refused = Process::start(&mut login.relay.webhook_tap("status -vv"));
            assert_eq!(refused.exit_code(), Some(2));
            let stderr = refused.stderr.text();
            assert!(
                stderr.contains("invalid_grant") && !stderr.contains("once%2B"),
                "{stderr}"
            );
        },
        &|| {
            let (login, hooked) = (
                Login::new(&apiserver, None, 25),
                by_own_url(&apiserver, "killed"),
            );
            let mut command = login
                .relay
                .webhook_tap("bypass killed.example.com -- sh -c");
            let process =
                Process::start(command.arg("echo started; exec sleep 40 >/dev/null 2>&1"));
            process.stdout.wait_for("started");
            login.relay.go_away(Outage::Refusing);
            drop(process);
            let before = login.refreshes.load(SeqCst);
            wait_until("the janitor has refreshed", || {
                login.refreshes.load(SeqCst) > before
            });
            assert_ne!(hooked.entry(), hooked.original);
            login.relay.come_back();
            hooked.wait_until_restored();
            login.assert_kubectl_can_refresh();
        },
    ]);
}
