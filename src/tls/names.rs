//! Host names and name constraints, by Go's rules.

use std::net::IpAddr;

use x509_parser::prelude::{GeneralName, GeneralSubtree};

use super::certificate::{Certificate, unsupported_by_us};
use crate::record::{Cause, Failure};
use crate::util::text::{capped, some_of};

/// Whether Go reads alternative names of this type.
pub fn is_type_known_to_go(name: &GeneralName<'_>) -> bool {
    matches!(
        name,
        GeneralName::DNSName(_)
            | GeneralName::IPAddress(_)
            | GeneralName::RFC822Name(_)
            | GeneralName::URI(_)
    )
}

/// Whether Go parses a certificate that has this alternative name.
pub fn is_well_formed(name: &GeneralName<'_>) -> bool {
    match name {
        GeneralName::DNSName(text) | GeneralName::RFC822Name(text) | GeneralName::URI(text) => {
            text.is_ascii()
        }
        GeneralName::IPAddress(bytes) => address(bytes).is_some(),
        GeneralName::Invalid(..) => false,
        _ => true,
    }
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
        .map(|ip| ip.to_canonical())
}

fn shown(name: &GeneralName<'_>) -> Option<String> {
    match name {
        GeneralName::DNSName(text) => Some(capped(text, 253)),
        GeneralName::IPAddress(bytes) => address(bytes).map(|ip| ip.to_string()),
        _ => None,
    }
}

/// The host names and addresses that a certificate is for.
pub fn listed(certificate: &Certificate<'_>) -> Vec<String> {
    certificate
        .alternative_names()
        .iter()
        .filter_map(shown)
        .collect()
}

/// The names of `listed`, and also the URIs and the Common Name, which Go never matches against a
/// host.
pub fn identities(certificate: &Certificate<'_>) -> Vec<String> {
    let uris = certificate
        .alternative_names()
        .iter()
        .filter_map(|name| match name {
            GeneralName::URI(uri) => Some(*uri),
            _ => None,
        });
    let common = certificate
        .x509
        .subject()
        .iter_common_name()
        .filter_map(|name| name.as_str().ok());
    let mut names = listed(certificate);
    // Beside host names, a Common Name that looks like one is often only a template's default.
    let has_hosts = !names.is_empty();
    let common = common.filter(|name| !has_hosts || name.contains([':', '@', ' ']));
    names.extend(uris.chain(common).map(|name| capped(name, 253)));
    names
}

/// Whether a name in a certificate matches the host. A wildcard stands for the whole first label.
fn matches_host(pattern: &str, host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(parent), Some((_, host_parent))) => parent.eq_ignore_ascii_case(host_parent),
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

/// Checks that an alternative name matches the host. The Common Name never counts.
pub fn check_host(certificate: &Certificate<'_>, host: &str) -> Result<(), Failure> {
    let ip = host.parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
    let is_for_host = |name: &GeneralName<'_>| match (name, ip) {
        (GeneralName::IPAddress(bytes), Some(_)) => address(bytes) == ip,
        (GeneralName::DNSName(pattern), None) => matches_host(pattern, host),
        _ => false,
    };
    if certificate.alternative_names().iter().any(is_for_host) {
        return Ok(());
    }
    let names = listed(certificate);
    let found = if names.is_empty() {
        let subject = certificate.subject();
        format!("{subject} has no subject alternative names, and Go ignores the Common Name")
    } else {
        format!("is for {}", some_of(&names, 8))
    };
    let detail = format!("expected the name {host}, but the certificate {found}");
    Err(Cause::CertNameMismatch.because(detail))
}

/// Checks a CA's name constraints. They bind every name of a certificate below it, and not only the
/// one that was dialled.
pub fn check_constraints(ca: &Certificate<'_>, below: &Certificate<'_>) -> Result<(), Failure> {
    let Ok(Some(constraints)) = ca.x509.name_constraints() else {
        return Ok(());
    };
    for name in below
        .alternative_names()
        .iter()
        .filter(|name| is_type_known_to_go(name))
    {
        let matches_in =
            |subtrees: &Option<Vec<GeneralSubtree<'_>>>, excluding| -> Result<Vec<bool>, Failure> {
                let bases = subtrees.iter().flatten().map(|subtree| &subtree.base);
                let same_kind = bases
                    .filter(|base| std::mem::discriminant(*base) == std::mem::discriminant(name));
                same_kind
                    .map(|base| covers(base, name, excluding))
                    .collect()
            };
        let permitted = matches_in(&constraints.value.permitted_subtrees, false)?;
        let excluded = matches_in(&constraints.value.excluded_subtrees, true)?;
        if excluded.contains(&true) || !(permitted.is_empty() || permitted.contains(&true)) {
            return Err(ca.invalid_because(&format!(
                "has name constraints that rule out {}",
                shown(name).unwrap_or_default()
            )));
        }
    }
    Ok(())
}

/// Whether a name lies within a constraint. `excluding` says that the constraint is an excluded
/// subtree.
fn covers(
    constraint: &GeneralName<'_>,
    name: &GeneralName<'_>,
    excluding: bool,
) -> Result<bool, Failure> {
    match (constraint, name) {
        (GeneralName::DNSName(constraint), GeneralName::DNSName(name)) => {
            let (constraint, name) = (constraint.to_ascii_lowercase(), name.to_ascii_lowercase());
            let parent = constraint.strip_prefix('.').unwrap_or(&constraint);
            // A wildcard could stand for an excluded sibling.
            let may_be_excluded = excluding
                && name
                    .strip_prefix("*.")
                    .is_some_and(|rest| parent.split_once('.').is_some_and(|(_, own)| own == rest));
            Ok(constraint.is_empty()
                || name == constraint
                || name.ends_with(&format!(".{parent}"))
                || may_be_excluded)
        }
        (GeneralName::IPAddress(range), GeneralName::IPAddress(ip)) => {
            let (network, mask) = range.split_at(range.len() / 2);
            Ok(network.len() == ip.len()
                && ip
                    .iter()
                    .zip(network)
                    .zip(mask)
                    .all(|((a, b), mask)| a & mask == b & mask))
        }
        _ => Err(unsupported_by_us(
            "a CA constrains the e-mail or URI names in the certificate",
        )),
    }
}
