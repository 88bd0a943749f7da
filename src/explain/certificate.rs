//! What an error tells of a certificate: above all, whose it is.

use super::explanation::{Explanation, explanation};
use super::pasted_text::PastedText;
use super::scan::ParsedError;
use super::{pattern, transport};
use crate::record::Cause::*;
use crate::record::finding_code::Fault::*;
use crate::util::text::capped;

/// How the errors that this module reads start, as a pattern for normalized text.
pub const ERROR_START: &str = "tlshandshakeerrorfrom|x509:certificateis(?:not)?validfor";

/// Words in a name that do not tell one server from another.
const COMMON_WORDS: &str = "webhook webhooks service svc server admission controller manager \
                            operator system cluster local localhost localdomain default com org \
                            net io";

/// Explains a reason at `at` that lists a certificate's names.
pub fn explain_name_mismatch(paste: &PastedText, at: usize) -> Option<Explanation> {
    const WORDS: &str = "x509:certificateisvalidfor";
    let text = paste.ahead(at, 3000).strip_prefix(WORDS)?;
    let list = pattern!(r"^[a-z0-9.,*_-]+").find(text)?.as_str();
    // A name can start with "not" too.
    let mut ends = list.match_indices(",not");
    let end = ends.find(|(end, word)| !paste.gap(at + WORDS.len() + end + word.len()).is_empty());
    let (names, rest) = end.map_or((list, ""), |(end, word)| {
        (&list[..end], &list[end + word.len()..])
    });
    let wanted = pattern!(r"^[a-z0-9-]+\.[a-z0-9-]+\.svc").find(rest);
    Some(explain_served_names(
        &names.split(',').collect::<Vec<_>>(),
        wanted.map(|name| name.as_str()),
    ))
}

/// Explains whose certificate has these names. `wanted` is the name that was dialled, if that is a
/// Service's.
fn explain_served_names(names: &[&str], wanted: Option<&str>) -> Explanation {
    let shown = capped(&names.join(", "), 200);
    let any = |kind: &regex::Regex| names.iter().any(|name| kind.is_match(name));
    let first_label = |name: &str| name.split('.').next().map(String::from);
    let has_the_service = wanted.is_some_and(|wanted| {
        names
            .iter()
            .any(|name| first_label(name) == first_label(wanted))
    });
    let is_node = any(pattern!(concat!(
        r"^(?:fargate-)?ip-[0-9]+-[0-9]+-|\.(?:compute|ec2)\.internal$|^(?:gke|gk3",
        r"|aks)-[^.]*(?:pool|vmss)",
    )));
    let other_server = if any(pattern!(r"^kubernetes\.default(?:\.|$)")) {
        Some("the apiserver")
    } else if any(pattern!(r"^ingress\.local$|\.traefik\.default$")) {
        Some("an ingress controller")
    } else {
        None
    };
    let dialled = wanted.unwrap_or("the name that the apiserver dialled");
    let reissue = format!(
        "Issue the certificate for {dialled}, or make `clientConfig` name the Service that it is \
         for."
    );
    let mismatch = format!("The certificate that was served is for {shown}, and lacks {dialled}.");
    if has_the_service {
        explanation!([CertNameMismatch], Check, mismatch).fix(reissue)
    } else if is_node && wanted.is_some() {
        explanation!(
            [WrongServer, CertNameMismatch],
            Check,
            format!(
                "The certificate is for the node {shown}: its kubelet answered, not the webhook."
            )
        )
        .conclusive()
        .fix(
            "Move the webhook off port 10250, which the kubelet holds on the pod's own address \
             on Fargate and with `hostNetwork`. If it has another port, see why the Service \
             leads to a node. A new certificate will not help.",
        )
    } else if let Some(server) = other_server {
        explanation!(
            [WrongServer, CertNameMismatch],
            Check,
            format!("The certificate is for {shown}: {server} answered, not the webhook.")
        )
        .conclusive()
        .fix(
            "See where the webhook's address and port lead, and whether that server holds the \
             same port on the node. A new certificate will not help.",
        )
    } else if wanted.is_some_and(|wanted| is_unrelated(names, wanted)) {
        explanation!(
            [WrongServer, CertNameMismatch, MixedEndpoints],
            Check,
            format!("{mismatch} The names have nothing in common, so it may be another server's.")
        )
        .fix(
            "If that is a node, its kubelet answered: move the webhook off port 10250. If it is \
             another program, mend the Service's selector and port. Reissue the certificate only \
             if it is the webhook's own.",
        )
    } else {
        explanation!(
            [CertNameMismatch, WrongServer, MixedEndpoints],
            Check,
            mismatch
        )
        .fix(format!(
            "{reissue} If it belongs to another program, mend the Service's selector and port \
             instead."
        ))
    }
}

/// Whether the names share neither a namespace nor a distinctive word with the wanted one.
fn is_unrelated(names: &[&str], wanted: &str) -> bool {
    let words = |name: &str| {
        name.split(['.', '-', '*'])
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let is_distinctive = |word: &String| {
        word.contains(char::is_alphabetic)
            && !COMMON_WORDS.split_whitespace().any(|common| common == word)
    };
    let distinctive: Vec<_> = names
        .iter()
        .flat_map(|name| words(name))
        .filter(is_distinctive)
        .collect();
    let shares_namespace = names
        .iter()
        .any(|name| name.split('.').nth(1) == wanted.split('.').nth(1));
    !shares_namespace
        && !distinctive.is_empty()
        && !words(wanted).iter().any(|word| distinctive.contains(word))
}

/// Reads the end of a certificate error, which people often paste alone. Other clients say the
/// same, so it must be about a Service.
pub fn without_its_call(paste: &PastedText, start: usize) -> Option<ParsedError> {
    let about_service =
        pattern!(r"^x509:[a-z0-9.,*_-]*?(?:,not|wantedtomatch)([a-z0-9-]+)\.[a-z0-9-]+\.svc");
    let text = paste.ahead(start, 1000);
    let words = about_service
        .captures(text)
        .filter(|words| &words[1] != "kubernetes")?;
    let explanation =
        explain_name_mismatch(paste, start).or_else(|| transport::PHRASES.read(text))?;
    Some(ParsedError::new(
        explanation.inconclusive(),
        start..start + words[0].len(),
    ))
}

/// Reads a TLS alert in the webhook's own log. Other handshake errors there come from probes and
/// spare connections.
pub fn refused_by_client(paste: &PastedText, start: usize) -> Option<ParsedError> {
    let alert = pattern!(concat!(
        r"^tlshandshakeerrorfrom[^ ]{1,60}?:remoteerror:tls:(?:badcertificate",
        r"|unknowncertificateauthority)",
    ));
    let words = alert.find(paste.ahead(start, 140))?;
    let explanation = explanation!(
        [
            CertUnknownAuthority,
            CertNameMismatch,
            CertExpired,
            StaleCertificate
        ],
        Check,
        "A client refused this server's certificate. If this is a webhook's log, that is most \
         likely the apiserver, whose alert is the same for every reason."
    );
    Some(ParsedError::new(explanation, start..start + words.end()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_known_server_is_blamed_with_certainty() {
        for (name, cause, conclusive) in [
            ("hook.old.svc", "cert_name_mismatch", true),
            ("hook-webhook.other.svc", "cert_name_mismatch", false),
            ("other.shop.svc", "cert_name_mismatch", false),
            ("localhost", "cert_name_mismatch", false),
            ("ip-192-0-2-1.ec2.internal", "wrong_server", true),
            ("kubernetes.default.svc", "wrong_server", true),
            ("worker-1", "wrong_server", false),
            ("scaler.metrics.svc", "wrong_server", false),
        ] {
            let explanation = explain_served_names(&[name], Some("hook.shop.svc"));
            assert_eq!(
                (explanation.causes[0].as_str(), explanation.conclusive),
                (cause, conclusive),
                "{name}"
            );
        }
    }
}
