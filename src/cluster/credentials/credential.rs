//! What proves who we are, and reading it from where a kubeconfig's user keeps it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use http::HeaderValue;
use jiff::Timestamp;
use kube::config::AuthInfo;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::tls::TlsIdentity;
use crate::util::text::decode;

/// What the apiserver authenticates us by. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    /// The value of the `Authorization` header.
    pub authorization: Option<String>,
    pub certificate: ClientCertificate,
    pub expires: Option<Timestamp>,
    pub source: CredentialSource,
}

/// A chain and its key as PEM, if there is one. A new one needs new connections.
pub type ClientCertificate = Option<(String, String)>;

/// Where a credential came from, which decides when it is renewed.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum CredentialSource {
    #[default]
    Kubeconfig,
    File,
    /// An OIDC provider that gives a new ID token for a refresh token.
    RefreshToken,
    Plugin {
        had_terminal: bool,
    },
}

impl Credential {
    /// The credential that a user entry holds, or names the files of. Its plugin or provider is not
    /// asked. A pipe is read only if `is_first`, because a second read would block.
    pub fn stored(user: &AuthInfo, is_first: bool) -> Result<Self> {
        let user = json!(user);
        let field = |name: &str| user[name].as_str().filter(|text| !text.is_empty());
        let read = |path: &str| {
            ensure!(
                is_first || Path::new(path).is_file(),
                "{path} is gone, or is not a file"
            );
            let bytes = std::fs::read(path).with_context(|| format!("cannot read {path}"))?;
            Ok(decode(&bytes).trim().to_owned())
        };
        let pem = |name: &str| match field(&format!("{name}-data")) {
            Some(data) => {
                let bytes = BASE64_STANDARD.decode(data).ok();
                let bytes = bytes.with_context(|| format!("{name}-data is not base64"))?;
                Ok(Some(decode(&bytes).into_owned()))
            }
            None => field(name).map(read).transpose(),
        };

        let mut credential = Self::default();
        // kubectl does not look at a key that has no certificate.
        if let Some(chain) = pem("client-certificate")? {
            credential.set_certificate(Some(chain), pem("client-key")?)?;
        }
        if field("tokenFile").or(field("client-certificate")).is_some() {
            credential.source = CredentialSource::File;
        }
        let token = match (field("tokenFile").map(read), field("token")) {
            (Some(Err(_)) | None, Some(inline)) => Some(inline.to_owned()),
            (Some(Ok(saved)), Some(inline)) if saved.is_empty() => Some(inline.to_owned()),
            (from_file, _) => from_file.transpose()?,
        };
        if let Some((name, password)) = field("username").zip(field("password")) {
            let pair = BASE64_STANDARD.encode(format!("{name}:{password}"));
            credential.authorization = Some(format!("Basic {pair}"));
        } else if let Some(token) = token {
            credential.set_token(&token)?;
        }
        Ok(credential)
    }

    pub fn set_token(&mut self, token: &str) -> Result<()> {
        let token = token.trim();
        ensure!(!token.is_empty(), "the token is empty");
        ensure!(
            HeaderValue::from_str(token).is_ok(),
            "the token holds a line break or a control character"
        );
        self.authorization = Some(format!("Bearer {token}"));
        self.expire_by(jwt_expiry(token));
        Ok(())
    }

    pub fn set_certificate(&mut self, chain: Option<String>, key: Option<String>) -> Result<()> {
        ensure!(
            chain.is_some() == key.is_some(),
            "there is a client certificate or its key, but not both"
        );
        if let Some((chain, key)) = chain.zip(key) {
            // This fails for a key that does not fit. The two files are not replaced in one step,
            // and half a renewal must not displace a whole pair.
            self.expire_by(Some(client_identity(&chain, &key)?.expires));
            self.certificate = Some((chain, key));
        }
        Ok(())
    }

    /// Moves the expiry to `time`, if that is earlier.
    pub fn expire_by(&mut self, time: Option<Timestamp>) {
        self.expires = self.expires.into_iter().chain(time).min();
    }

    /// The time until it expires: zero once it has, and `None` if it names no end.
    pub fn time_left(&self) -> Option<Duration> {
        let left = self.expires?.duration_since(Timestamp::now());
        Some(left.try_into().unwrap_or_default())
    }
}

pub fn client_identity(chain: &str, key: &str) -> Result<TlsIdentity> {
    TlsIdentity::from_pem_ignoring_dates(
        ("the client certificate", chain.as_bytes()),
        ("the client key", key.as_bytes()),
    )
}

/// The `exp` claim, if the token is a JWT. The signature is not checked.
pub fn jwt_expiry(token: &str) -> Option<Timestamp> {
    let claims = BASE64_URL_SAFE_NO_PAD
        .decode(token.split('.').nth(1)?)
        .ok()?;
    let claims: Value = serde_json::from_slice(&claims).ok()?;
    Timestamp::from_second(claims["exp"].as_f64()? as i64).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_jwt_says_when_it_expires() {
        let jwt = |claims: &str| format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(claims));
        assert_eq!(
            jwt_expiry(&jwt(r#"{"exp":60}"#)),
            Timestamp::from_second(60).ok()
        );
        for token in [
            &jwt("{}"),
            "k8s-aws-v1.aHR0cHM",
            "abcdef.0123456789abcdef",
            "",
        ] {
            assert_eq!(jwt_expiry(token), None);
        }
    }

    #[test]
    fn a_token_file_is_read_as_editors_save_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let user =
            serde_json::from_value(json!({"tokenFile": file.path(), "token": "old"})).unwrap();
        for saved in [
            &b"abc"[..],
            b"abc\r\n",
            b"\xef\xbb\xbfabc\n",
            b"\xff\xfea\0b\0c\0",
        ] {
            std::fs::write(&file, saved).unwrap();
            let credential = Credential::stored(&user, false).unwrap();
            assert_eq!(credential.authorization.unwrap(), "Bearer abc");
        }
    }
}
