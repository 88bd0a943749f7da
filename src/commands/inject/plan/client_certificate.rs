//! Refusing a webhook that wants a client certificate, unless the sidecar is given that check too.
//!
//! The sidecar cannot pass the apiserver's certificate on, since it does not have its key.

use anyhow::{Result, bail};

use crate::util::json::Fields;
use crate::webhooks::workload::{Setting, WebhookWorkload};

/// `asked` is whether the webhook asked for one in a handshake. Without a handshake its flags must
/// tell, and a sidecar that finds out later never becomes ready.
pub fn require_no_weaker(
    workload: &WebhookWorkload,
    asked: Option<bool>,
    proxy_args: &[String],
) -> Result<()> {
    let has_flag = |flag: &str| proxy_args.iter().any(|argument| argument.starts_with(flag));
    if has_flag("--allow-any-caller")
        || (has_flag("--client-ca") && has_flag("--upstream-client-cert"))
    {
        return Ok(());
    }
    let evidence = match (asked, client_check(workload)) {
        (Some(true), _) => "asks its callers for a client certificate".to_owned(),
        (None, Some(setting)) => format!("has {}, and so checks client certificates", setting.name),
        (Some(false), _) | (None, None) => return Ok(()),
    };
    bail!(
        "{} {evidence}, which a sidecar cannot pass on. Give the sidecar the same check with \
         --proxy-arg=--client-ca=FILE, and a certificate of its own with \
         --proxy-arg=--upstream-client-cert=FILE. If the webhook also takes callers that have \
         none, give --proxy-arg=--allow-any-caller",
        workload.object.title()
    )
}

fn client_check(workload: &WebhookWorkload) -> Option<Setting<'_>> {
    let harmless = workload
        .known_program()
        .and_then(|program| program.not_a_client_check);
    workload.settings().into_iter().find(|setting| {
        let is_opa = setting.name == "--authentication" && setting.value == "tls";
        let names_client_ca = setting.name_has(&["clientca", "kubecapem"])
            && !setting.name_has(&["cache", "metrics", "etcd", "oidc", "requestheader"]);
        (is_opa || names_client_ca) && !setting.value.is_empty() && Some(setting.name) != harmless
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_handshake_decides_and_else_the_flags_do() {
        let is_refused = |argument: &str, asked, proxy_args: &str| {
            let workload = WebhookWorkload::sample(json!({"args": [argument]}));
            let proxy_args: Vec<_> = proxy_args.split(' ').map(String::from).collect();
            require_no_weaker(&workload, asked, &proxy_args).is_err()
        };
        assert!(is_refused("--client-ca-name=ca.crt", None, ""));
        assert!(is_refused("--authentication=tls", None, ""));
        assert!(is_refused("-v", Some(true), "--client-ca=a"));
        assert!(!is_refused(
            "-v",
            Some(true),
            "--client-ca=a --upstream-client-cert=b"
        ));
        assert!(!is_refused("--client-ca-name=ca.crt", Some(false), ""));
        assert!(!is_refused("--metrics-client-ca=ca.crt", None, ""));
        assert!(!is_refused("--client-cache-size=1", None, ""));
    }
}
