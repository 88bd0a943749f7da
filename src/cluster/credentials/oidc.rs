//! A kubeconfig's `auth-provider: oidc`, by the rules of client-go.
//!
//! A refresh token may work only once. So it is spent only when the ID token has expired, by one
//! of our processes at a time, and only if its successor can be saved for kubectl.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, CONTENT_TYPE, LOCATION};
use http::{HeaderValue, Request, Response, Uri};
use jiff::Timestamp;
use kube::config::AuthInfo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::credential::{Credential, CredentialSource, jwt_expiry};
use super::plugin::ObtainReason;
use crate::cluster::kubeconfig::{SelectedContext, server_config};
use crate::cluster::transport::{self, Pooling};
use crate::util::json::Fields;
use crate::util::sync::lock;

const ID_TOKEN: &str = "id-token";
const REFRESH_TOKEN: &str = "refresh-token";
/// How long before its end an ID token counts as expired, as in client-go.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);
/// The limit on one request to the identity provider.
const PROVIDER_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_REDIRECTS: usize = 10;
/// How long kubectl gets to save its tokens, if it has spent the refresh token just before us.
const KUBECTL_SAVE_TIME: Duration = Duration::from_secs(1);
/// The characters that are escaped in a form.
const FORM_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// Held from when a refresh token is sent until its successor is saved.
static SPENDING: Mutex<()> = Mutex::new(());

/// Waits until new tokens are saved, and lets no other refresh begin. It is the last step before
/// the process ends.
pub fn finish_token_refresh() {
    std::mem::forget(lock(&SPENDING));
}

/// The `config` of a user's `auth-provider`.
struct OidcSettings(HashMap<String, String>);

impl OidcSettings {
    fn of(user: &AuthInfo) -> Option<Self> {
        let provider = user.auth_provider.as_ref()?;
        (provider.name == "oidc").then(|| Self(provider.config.clone()))
    }

    fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    fn required(&self, key: &str) -> Result<&str> {
        let value = self.get(key);
        ensure!(!value.is_empty(), "the user's auth-provider has no {key}");
        Ok(value)
    }

    fn expires(&self) -> Option<Timestamp> {
        jwt_expiry(self.get(ID_TOKEN))
    }

    fn needs_refresh(&self) -> bool {
        let is_over = |end: Timestamp| end <= Timestamp::now() + EXPIRY_MARGIN;
        let lacks_token = self.get(ID_TOKEN).is_empty() || self.expires().is_some_and(is_over);
        lacks_token && !self.get(REFRESH_TOKEN).is_empty()
    }

    fn credential(&self, mut credential: Credential) -> Result<Credential> {
        credential.set_token(self.required(ID_TOKEN).context("log in again")?)?;
        if !self.get(REFRESH_TOKEN).is_empty() {
            credential.source = CredentialSource::RefreshToken;
            credential.expire_by(
                self.expires()
                    .and_then(|end| end.checked_sub(EXPIRY_MARGIN).ok()),
            );
        }
        Ok(credential)
    }
}

/// The saved user entry, unless ours has later tokens because they could not be saved.
pub fn with_latest_tokens(saved: AuthInfo, ours: &AuthInfo) -> AuthInfo {
    let both = OidcSettings::of(&saved).zip(OidcSettings::of(ours));
    let is_stale = |(saved, ours): (OidcSettings, OidcSettings)| {
        saved.needs_refresh() && saved.expires().is_some() && saved.expires() < ours.expires()
    };
    if both.is_some_and(is_stale) {
        ours.clone()
    } else {
        saved
    }
}

/// Adds the user's ID token to `stored`. If that takes a refresh, this blocks, and `user` gets the
/// new tokens.
pub fn obtain(
    selected: &SelectedContext,
    user: &mut AuthInfo,
    stored: Credential,
    reason: ObtainReason,
) -> Result<Credential> {
    let mut settings = OidcSettings::of(user).context(
        "the user's auth-provider is not oidc, the only one that kubectl still has; use the \
         cloud's exec plugin",
    )?;
    if settings.needs_refresh() {
        let _turn = selected.wait_for_turn_to_refresh();
        let newer = |than: &OidcSettings| {
            let saved = OidcSettings::of(&selected.reread_user()?)?;
            (saved.expires() > than.expires()).then_some(saved)
        };
        settings = newer(&settings).unwrap_or(settings);
        if settings.needs_refresh()
            && let Err(error) = refresh(selected, &mut settings, reason)
        {
            std::thread::sleep(KUBECTL_SAVE_TIME);
            settings = newer(&settings).ok_or(error.context("cannot refresh the OIDC id-token"))?;
        }
        if let Some(provider) = &mut user.auth_provider {
            provider.config.clone_from(&settings.0);
        }
    }
    settings.credential(stored)
}

/// Trades the refresh token for new tokens, and saves those.
fn refresh(
    selected: &SelectedContext,
    settings: &mut OidcSettings,
    reason: ObtainReason,
) -> Result<()> {
    let spent = settings.get(REFRESH_TOKEN).to_owned();
    // The janitor goes on regardless, since a change would otherwise stay in the cluster.
    if reason != ObtainReason::UnattendedRenewal {
        selected.require_place_for_tokens(&spent).context(
            "its refresh token may work only once, and the next could not be saved for kubectl",
        )?;
    }
    // The command's own runtime may be shut down while the answer is on its way.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let endpoint = runtime.block_on(token_endpoint(settings))?;

    let _spending = lock(&SPENDING);
    let answer = runtime.block_on(request_tokens(settings, &endpoint))?;
    let mut tokens = vec![
        (ID_TOKEN, answer.text("/id_token")),
        (REFRESH_TOKEN, answer.text("/refresh_token")),
    ];
    tokens.retain(|(_, token)| !token.is_empty());
    if let Err(error) = selected.save_tokens(&spent, &tokens) {
        tracing::warn!(
            "cannot save the new OIDC tokens, so you may have to log in again: {error:#}"
        );
    }
    ensure!(
        !answer.text("/id_token").is_empty(),
        "the identity provider gave no id_token; log in again, with the scope openid"
    );
    settings.0.extend(
        tokens
            .into_iter()
            .map(|(key, token)| (key.into(), token.into())),
    );
    Ok(())
}

/// The URL that gives tokens, by OpenID Connect discovery.
async fn token_endpoint(settings: &OidcSettings) -> Result<Uri> {
    let issuer = settings.required("idp-issuer-url")?.trim_end_matches('/');
    let url = format!("{issuer}/.well-known/openid-configuration").parse();
    let mut url: Uri = url.context("the idp-issuer-url is not a URL")?;
    for _ in 0..MAX_REDIRECTS {
        let answer = exchange(settings, Request::get(&url).body(String::new())?).await?;
        let status = answer.status();
        if let Some(location) = answer.headers().get(LOCATION)
            && status.is_redirection()
        {
            url = match location.to_str()? {
                path if path.starts_with('/') => format!("{}{path}", origin_of(&url)?).parse()?,
                whole => whole.parse()?,
            };
            continue;
        }
        ensure!(status.is_success(), "{url} answered {status}");
        let endpoint = answer.body().text("/token_endpoint").parse().ok();
        return endpoint.with_context(|| format!("{url} names no token_endpoint"));
    }
    bail!("{issuer} redirects too often")
}

/// Providers differ in where a client must name itself. As in Go, that is tried in the header, and
/// then in the form, where a client with no secret gives only its id.
async fn request_tokens(settings: &OidcSettings, endpoint: &Uri) -> Result<Value> {
    let escaped = |value| utf8_percent_encode(value, FORM_ESCAPES).to_string();
    let id = escaped(settings.required("client-id")?);
    let secret = escaped(settings.get("client-secret"));
    let token = escaped(settings.get(REFRESH_TOKEN));
    let mut form = format!("grant_type=refresh_token&refresh_token={token}");
    let post = || Request::post(endpoint).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
    let is_granted = |answer: &Response<Value>| {
        answer.status().is_success() && answer.body().text("/error").is_empty()
    };

    let pair = BASE64_STANDARD.encode(format!("{id}:{secret}"));
    let mut basic = HeaderValue::from_str(&format!("Basic {pair}"))?;
    basic.set_sensitive(true);
    let mut answer = exchange(
        settings,
        post().header(AUTHORIZATION, basic).body(form.clone())?,
    )
    .await?;
    if !is_granted(&answer) {
        form += &format!("&client_id={id}");
        if !secret.is_empty() {
            form += &format!("&client_secret={secret}");
        }
        answer = exchange(settings, post().body(form)?).await?;
    }
    if is_granted(&answer) {
        return Ok(answer.into_body());
    }
    // Only a code is shown, since a description may quote the token.
    let code = answer.body().text("/error");
    let is_code = !code.is_empty()
        && code
            .bytes()
            .all(|byte| byte == b'_' || byte.is_ascii_lowercase());
    let why = if is_code {
        code.into()
    } else {
        answer.status().to_string()
    };
    bail!("the identity provider refused ({why}); log in again")
}

/// Sends one request to the identity provider. A body that is not JSON is read as null.
async fn exchange(settings: &OidcSettings, request: Request<String>) -> Result<Response<Value>> {
    let origin = origin_of(request.uri())?;
    let provider = kube::config::Cluster {
        server: Some(origin.clone()),
        certificate_authority_data: provider_ca(settings)?,
        ..Default::default()
    };
    let config = server_config(&provider).context("cannot use the idp-certificate-authority")?;
    let client = transport::client(config, None, Pooling::Pooled)?;
    let exchange = async {
        let mut request = request.map(|form| form.into_bytes().into());
        // The client puts the origin back.
        if let Some(path) = request.uri().path_and_query().cloned() {
            *request.uri_mut() = path.into();
        }
        let (head, body) = client.send(request).await?.into_parts();
        let json = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
        Ok::<_, kube::Error>(Response::from_parts(head, json))
    };
    let why = match tokio::time::timeout(PROVIDER_TIMEOUT, exchange).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(error)) => crate::tls::root_cause(&error),
        Err(_) => crate::cluster::NO_ANSWER.into(),
    };
    Err(anyhow!(
        "cannot reach the identity provider at {origin}: {why}"
    ))
}

/// The provider's CA in base64, or `None` for the system's roots. The inline one wins.
fn provider_ca(settings: &OidcSettings) -> Result<Option<String>> {
    let inline = settings.get("idp-certificate-authority-data");
    match (inline, settings.get("idp-certificate-authority")) {
        ("", "") => Ok(None),
        ("", path) => {
            let pem = std::fs::read(path).with_context(|| format!("cannot read the CA {path}"))?;
            Ok(Some(BASE64_STANDARD.encode(pem)))
        }
        (data, _) => Ok(Some(data.split_whitespace().collect())),
    }
}

fn origin_of(url: &Uri) -> Result<String> {
    let parts = url.scheme().zip(url.authority());
    let (scheme, authority) = parts.with_context(|| format!("{url} is not a whole URL"))?;
    Ok(format!("{scheme}://{authority}"))
}
