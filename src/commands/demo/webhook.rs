//! A webhook that misbehaves when told to.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::cases::WebhookBehaviour;
use crate::tls::{self, Reloadable, TlsIdentity};
use crate::util::sync::lock;

/// A webhook server that treats each call as it was last told to.
pub struct UnreliableWebhook {
    behaviour: Mutex<WebhookBehaviour>,
    acceptor: TlsAcceptor,
}

impl UnreliableWebhook {
    pub fn start(listener: TcpListener, identity: Reloadable<TlsIdentity>) -> Result<Arc<Self>> {
        let webhook = Arc::new(Self {
            behaviour: Mutex::default(),
            acceptor: tls::server_config(identity, None, None, rustls::ALL_VERSIONS)?.into(),
        });
        let server = webhook.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(server.clone().serve(socket));
            }
        });
        Ok(webhook)
    }

    pub fn behave(&self, behaviour: WebhookBehaviour) {
        *lock(&self.behaviour) = behaviour;
    }

    async fn serve(self: Arc<Self>, mut socket: TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        if *lock(&self.behaviour) == WebhookBehaviour::SpeakPlainHttp {
            let _hello = socket.read(&mut [0; 4096]).await?;
            return socket
                .write_all(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n")
                .await;
        }
        let stream = TokioIo::new(self.acceptor.accept(socket).await?);
        http1::Builder::new()
            .serve_connection(stream, service_fn(|request| self.answer(request)))
            .await
            .map_err(io::Error::other)
    }

    /// An error makes hyper close the connection without a word.
    async fn answer(&self, request: Request<Incoming>) -> io::Result<Response<String>> {
        let body = Limited::new(request.into_body(), 1 << 20)
            .collect()
            .await
            .map_err(io::Error::other)?;
        let review: Value = serde_json::from_slice(&body.to_bytes())?;
        let behaviour = *lock(&self.behaviour);
        let (delay_ms, response) = match behaviour {
            WebhookBehaviour::Allow => (2..8, Some(json!({"allowed": true}))),
            WebhookBehaviour::AnswerLate => (1250..1350, Some(json!({"allowed": true}))),
            WebhookBehaviour::Deny => {
                let status =
                    json!({"code": 403, "message": "container app must not be privileged"});
                (3..12, Some(json!({"allowed": false, "status": status})))
            }
            WebhookBehaviour::Patch => {
                let patch = json!([{
                    "op": "add",
                    "path": "/spec/containers/0/resources/limits",
                    "value": {"memory": "256Mi"},
                }]);
                let patch = BASE64_STANDARD.encode(patch.to_string());
                let response = json!({"allowed": true, "patchType": "JSONPatch", "patch": patch});
                (8..30, Some(response))
            }
            WebhookBehaviour::Crash | WebhookBehaviour::SpeakPlainHttp => (150..250, None),
        };
        tokio::time::sleep(Duration::from_millis(fastrand::u64(delay_ms))).await;
        let mut response = response.ok_or(io::ErrorKind::OutOfMemory)?;
        response["uid"] = review["request"]["uid"].clone();
        let answer = json!({
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        });
        Response::builder()
            .header(header::CONTENT_TYPE, "application/json")
            .body(answer.to_string())
            .map_err(io::Error::other)
    }
}
