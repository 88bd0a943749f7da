//! The real proxy between a stand-in apiserver and an unreliable webhook, all on loopback.

mod cases;
mod webhook;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::net::listen::Address;
use crate::net::target::Target;
use crate::proxy::{Proxy, Routes, Settings};
use crate::record::Cause;
use crate::record::Webhook;
use crate::telemetry::{Recorder, Telemetry};
use crate::tls::generate::Generated;
use crate::tls::{Bundle, ClientTls, Current, Verification};
use crate::upstream::ReviewClient;
use cases::CASES;
use webhook::Unreliable;

const SERVICE: &str = "policy.demo.svc";
const WEBHOOKS: [&str; 3] = [
    "name=policy.example.com,configuration=demo,path=/validate,type=validating,failure-policy=Fail",
    "name=defaults.example.com,configuration=demo,path=/mutate,type=mutating,failure-policy=Fail",
    "name=images.example.com,configuration=demo,path=/verify,type=validating,failure-policy=Ignore",
];
const TIMEOUT: Duration = Duration::from_secs(1);

pub struct Demo {
    pub address: SocketAddr,
    proxy_address: (Target, ClientTls),
    webhook: Arc<Unreliable>,
    stop: CancellationToken,
    proxy: JoinHandle<()>,
}

impl Demo {
    pub fn start(telemetry: &Telemetry, recorder: Recorder) -> Result<Self> {
        let generated = Generated::for_names(&[SERVICE.into()])?;
        let identity = Current::fixed(generated.identity()?);
        let verification =
            Verification::Enforce(Current::fixed(Bundle::from_pem(generated.ca.as_bytes())?));
        let client_tls = ClientTls {
            server_name: SERVICE.try_into()?,
            verification,
            identity: None,
        };
        let listen = || -> Result<_> {
            let listener = Address::LOOPBACK.reserve("the demo's address")?.listen()?;
            let address = listener.local_addr()?;
            Ok((
                listener,
                address,
                Target {
                    tls: true,
                    host: address.ip().to_string(),
                    port: address.port(),
                },
            ))
        };

        let (listener, _, target) = listen()?;
        let webhook = Unreliable::start(listener, identity.clone())?;
        let webhooks = WEBHOOKS
            .iter()
            .map(|flag| flag.parse())
            .collect::<Result<Vec<Webhook>, _>>()
            .map_err(anyhow::Error::msg)?;
        let settings = Settings::new(
            identity,
            target,
            Some(client_tls.clone()),
            Routes::new(&webhooks),
        );
        let proxy = Proxy::new(
            Settings {
                late_answer_grace: TIMEOUT,
                ..settings
            },
            telemetry,
            recorder,
        )?;

        let (listener, address, target) = listen()?;
        let stop = CancellationToken::new();
        let proxy = tokio::spawn(proxy.serve(listener, stop.clone().cancelled_owned()));
        Ok(Self {
            address,
            proxy_address: (target, client_tls),
            webhook,
            stop,
            proxy,
        })
    }

    pub async fn play(&self, once: bool) -> Result<()> {
        let pause = Duration::from_millis(if once { 50 } else { 900 });
        for case in CASES
            .iter()
            .cycle()
            .take(if once { CASES.len() } else { usize::MAX })
        {
            self.webhook.behave(case.behaviour);
            let (target, tls) = self.proxy_address.clone();
            let apiserver = ReviewClient::new(
                target,
                Some(tls),
                &format!("{SERVICE}:443"),
                case.path,
                TIMEOUT,
                None,
            );
            match apiserver.send(case.review().to_string().into()).await {
                // Like the apiserver it has hung up, and the late answer is still to come.
                Err(failure) if failure.cause == Cause::Timeout => {
                    tokio::time::sleep(TIMEOUT / 2).await
                }
                result => drop(result.context("the demo could not call its own proxy")?),
            }
            tokio::time::sleep(pause).await;
        }
        Ok(())
    }

    pub async fn stop(self) {
        self.stop.cancel();
        let _ = self.proxy.await;
    }
}
