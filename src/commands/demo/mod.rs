//! `webhook-tap demo`: the real proxy between a stand-in apiserver and an unreliable webhook, all
//! on loopback.

mod cases;
mod webhook;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::net::Origin;
use crate::net::listen::ListenAddress;
use crate::output::RecordFormat;
use crate::proxy::{Proxy, ProxySettings, Routes};
use crate::record::{Cause, WebhookFlag};
use crate::telemetry::{LogDestination, Telemetry};
use crate::tls::generate::GeneratedCertificates;
use crate::tls::{ClientTls, Reloadable, TrustRoots, Verification};
use crate::upstream::ReviewClient;
use crate::view::LiveView;
use cases::{CASES, DemoCall};
use webhook::UnreliableWebhook;

/// The name in the certificate that both the proxy and the webhook serve.
const SERVICE: &str = "policy.demo.svc";
/// The webhooks, as `--webhook` would name them.
const WEBHOOKS: [&str; 3] = [
    "name=policy.example.com,configuration=demo,path=/validate,type=validating,failure-policy=Fail",
    "name=defaults.example.com,configuration=demo,path=/mutate,type=mutating,failure-policy=Fail",
    "name=images.example.com,configuration=demo,path=/verify,type=validating,failure-policy=Ignore",
];
/// The webhooks' `timeoutSeconds`.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Plays the calls once, or else over and over until `interrupted` ends.
pub async fn run(
    once: bool,
    format: Option<RecordFormat>,
    telemetry: &mut Telemetry,
    interrupted: impl Future,
) -> Result<()> {
    let live_view = LiveView::on_free_port()?;
    let log = LogDestination::stdout(format)?;
    let recorder = telemetry.recorder(Some(log), TIMEOUT, live_view.listeners())?;

    let generated = GeneratedCertificates::for_names(&[SERVICE.into()])?;
    let identity = Reloadable::fixed(generated.identity()?);
    let bundle = TrustRoots::from_pem(generated.ca.as_bytes())?;
    let tls = ClientTls {
        server_name: SERVICE.try_into()?,
        verification: Verification::Enforce(Reloadable::fixed(bundle)),
        identity: None,
    };

    let (listener, upstream) = listen_on_loopback()?;
    let webhook = UnreliableWebhook::start(listener, identity.clone())?;
    let webhooks: Result<Vec<WebhookFlag>, _> = WEBHOOKS.into_iter().map(str::parse).collect();
    let routes = Routes::new(&webhooks.map_err(anyhow::Error::msg)?);
    let settings = ProxySettings {
        late_answer_grace: TIMEOUT,
        ..ProxySettings::new(identity, upstream, Some(tls.clone()), routes)
    };
    let proxy = Proxy::new(settings, telemetry, recorder)?;

    let (listener, target) = listen_on_loopback()?;
    let stop = CancellationToken::new();
    let serving = tokio::spawn(proxy.serve(listener, stop.clone().cancelled_owned()));
    tracing::info!(
        "a stand-in apiserver calls an unreliable webhook through the real proxy at {}",
        target.authority()
    );
    if !once {
        tracing::info!("press Ctrl-C to stop");
    }
    let apiserver = StandInApiserver {
        proxy: target,
        tls,
        webhook,
    };
    tokio::select! {
        result = apiserver.play(once) => result?,
        _ = interrupted => {}
    }
    stop.cancel();
    Ok(serving.await?)
}

fn listen_on_loopback() -> Result<(TcpListener, Origin)> {
    let listener = ListenAddress::LOOPBACK
        .reserve("the demo's address")?
        .listen()?;
    let address = listener.local_addr()?;
    let target = Origin {
        tls: true,
        host: address.ip().to_string(),
        port: address.port(),
    };
    Ok((listener, target))
}

/// The caller of the proxy. Before each call it tells the webhook how to behave.
struct StandInApiserver {
    proxy: Origin,
    tls: ClientTls,
    webhook: Arc<UnreliableWebhook>,
}

impl StandInApiserver {
    async fn play(&self, once: bool) -> Result<()> {
        let pause = Duration::from_millis(if once { 50 } else { 900 });
        loop {
            for call in &CASES {
                self.send(call).await?;
                tokio::time::sleep(pause).await;
            }
            if once {
                return Ok(());
            }
        }
    }

    async fn send(&self, call: &DemoCall) -> Result<()> {
        self.webhook.behave(call.behaviour);
        let host = format!("{SERVICE}:443");
        let tls = Some(self.tls.clone());
        let client = ReviewClient::new(self.proxy.clone(), tls, &host, call.path, TIMEOUT, None);
        match client.send(call.review().to_string().into()).await {
            Ok(_) => Ok(()),
            // Like the apiserver it has hung up, and the late answer is still to come.
            Err(failure) if failure.cause == Cause::Timeout => {
                tokio::time::sleep(TIMEOUT / 2).await;
                Ok(())
            }
            Err(failure) => Err(failure).context("the demo could not call its own proxy"),
        }
    }
}
