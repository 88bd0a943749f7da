//! Certificates and bundles, on both sides of each rule that Go has.

use rcgen::ExtendedKeyUsagePurpose::{Any, ClientAuth};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, CustomExtension, GeneralSubtree, IsCa,
    KeyPair, KeyUsagePurpose, NameConstraints,
};

use super::{Behaviour, RunningWebhook};
use crate::support::SERVICE;
use crate::support::pki::{CA, Pair, SERVING, as_ca, days, for_names};
use crate::support::webhook::{Webhook, allow};

fn case(id: &str, word: &'static str, served: Pair, bundle: &str) -> Behaviour {
    let bundle = bundle.to_owned();
    Behaviour::new(id, word, move || RunningWebhook {
        bundle: bundle.clone(),
        ..RunningWebhook::of(Webhook::on(0, Some(served.server()), allow))
    })
}

fn leaf(id: &str, word: &'static str, edit: impl FnOnce(&mut CertificateParams)) -> Behaviour {
    case(id, word, CA.leaf(edit), &CA.chain)
}

fn root(id: &str, word: &'static str, edit: impl FnOnce(&mut CertificateParams)) -> Behaviour {
    let root = Pair::ca(id, None, edit);
    case(id, word, root.leaf(|_| {}), &root.chain)
}

fn intermediate(
    id: &str,
    word: &'static str,
    root: &Pair,
    edit: impl FnOnce(&mut CertificateParams),
) -> Behaviour {
    let middle = Pair::ca(id, Some(root), edit);
    case(
        id,
        word,
        middle.leaf(|_| {}).followed_by(&middle),
        &root.chain,
    )
}

fn self_signed(id: &str, edit: impl FnOnce(&mut CertificateParams)) -> Behaviour {
    let pair = Pair::new(SERVICE, None, KeyPair::generate().unwrap(), edit);
    case(id, "allowed", pair.clone(), &pair.chain)
}

fn keyed(id: &str, algorithm: &'static rcgen::SignatureAlgorithm) -> Behaviour {
    let key = || KeyPair::generate_for(algorithm).unwrap();
    let root = Pair::new(id, None, key(), as_ca);
    case(
        id,
        "allowed",
        Pair::new(SERVICE, Some(&root), key(), |_| {}),
        &root.chain,
    )
}

fn critical(oid: &'static [u64], content: &'static [u8]) -> impl FnOnce(&mut CertificateParams) {
    |params| {
        let mut extension = CustomExtension::from_oid_content(oid, content.to_vec());
        extension.set_criticality(true);
        params.custom_extensions.push(extension);
    }
}

fn constrained(
    permitted: &[GeneralSubtree],
    excluded: &[GeneralSubtree],
) -> impl FnOnce(&mut CertificateParams) + use<> {
    let constraints = NameConstraints {
        permitted_subtrees: permitted.to_vec(),
        excluded_subtrees: excluded.to_vec(),
    };
    |params| params.name_constraints = Some(constraints)
}

pub fn all() -> Vec<Behaviour> {
    let other = Pair::ca("another CA", None, |_| {});
    let middle = Pair::ca("middle", Some(&CA), |_| {});
    let expired_ca = Pair::ca("test CA", None, |params| params.not_after = days(-2));
    let renewed_ca = Pair::new(
        "test CA",
        None,
        KeyPair::from_pem(&expired_ca.key).unwrap(),
        as_ca,
    );
    let no_children = Pair::ca("last CA", None, |params| {
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0))
    });
    let dns = |name: &str| GeneralSubtree::DnsName(name.into());
    let range = |cidr: &str| GeneralSubtree::IpAddress(cidr.parse::<CidrSubnet>().unwrap());
    let damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    vec![
        leaf("ordinary", "allowed", |_| {}),
        case(
            "other-ca",
            "cert_unknown_authority",
            other.leaf(|_| {}),
            &CA.chain,
        )
        .showing(&["CN=another CA", "CN=test CA"]),
        case(
            "other-ca-served",
            "cert_unknown_authority",
            other.leaf(|_| {}).followed_by(&other),
            &CA.chain,
        ),
        case(
            "same-name-ca",
            "cert_unknown_authority",
            renewed_ca.leaf(|_| {}),
            &CA.chain,
        )
        .showing(&["same name"]),
        case("no-bundle", "cert_unknown_authority", SERVING.clone(), "")
            .showing(&["no CA bundle was given"]),
        case(
            "messy-bundle",
            "allowed",
            SERVING.clone(),
            &format!("note\n{damaged}{}{}", other.chain, CA.chain),
        ),
        case("leaf-as-bundle", "allowed", SERVING.clone(), &SERVING.chain),
        case(
            "sibling-as-bundle",
            "cert_unknown_authority",
            CA.leaf(|_| {}),
            &SERVING.chain,
        ),
        case(
            "intermediate-as-bundle",
            "allowed",
            middle.leaf(|_| {}),
            &middle.chain,
        ),
        case(
            "intermediate-missing",
            "cert_unknown_authority",
            middle.leaf(|_| {}),
            &CA.chain,
        ),
        case(
            "chain-out-of-order",
            "allowed",
            middle
                .leaf(|_| {})
                .followed_by(&other)
                .followed_by(&CA)
                .followed_by(&middle),
            &CA.chain,
        ),
        case(
            "expired-ca",
            "cert_expired",
            expired_ca.leaf(|_| {}),
            &expired_ca.chain,
        )
        .showing(&["the bundle's CA"]),
        case(
            "expired-and-renewed-ca",
            "allowed",
            expired_ca.leaf(|_| {}),
            &(expired_ca.chain.clone() + &renewed_ca.chain),
        ),
        leaf("expired", "cert_expired", |params| {
            params.not_after = days(-3)
        })
        .showing(&["3 days ago"]),
        leaf("not-yet-valid", "cert_not_yet_valid", |params| {
            params.not_before = days(3)
        }),
        leaf(
            "wrong-name",
            "cert_name_mismatch",
            for_names(&["wh.default.svc.cluster.local"]),
        )
        .showing(&["name wh.default.svc,", "for wh.default.svc.cluster.local"]),
        leaf("common-name-only", "cert_name_mismatch", for_names(&[])).showing(&["Common Name"]),
        leaf("upper-case-name", "allowed", for_names(&["WH.Default.svc"])),
        leaf("wildcard", "allowed", for_names(&["*.default.svc"])),
        leaf(
            "wildcard-too-high",
            "cert_name_mismatch",
            for_names(&["*.svc"]),
        ),
        leaf(
            "wildcard-in-label",
            "cert_name_mismatch",
            for_names(&["w*.default.svc"]),
        ),
        leaf(
            "name-with-final-dot",
            "cert_name_mismatch",
            for_names(&["wh.default.svc."]),
        ),
        leaf("leaf-is-ca", "allowed", as_ca),
        leaf("usage-any", "allowed", |params| {
            params.extended_key_usages = vec![Any]
        }),
        leaf("usage-client", "cert_invalid", |params| {
            params.extended_key_usages = vec![ClientAuth]
        }),
        leaf(
            "unknown-critical",
            "cert_invalid",
            critical(&[1, 3, 6, 1, 4, 1, 99999, 1], &[5, 0]),
        ),
        leaf(
            "critical-policies",
            "allowed",
            critical(
                &[2, 5, 29, 32],
                &[0x30, 8, 0x30, 6, 6, 4, 0x55, 0x1d, 0x20, 0],
            ),
        ),
        self_signed("self-signed-ca", as_ca),
        self_signed("self-signed-leaf", |params| {
            params.is_ca = IsCa::ExplicitNoCa
        }),
        root("root-not-yet-valid", "cert_not_yet_valid", |params| {
            params.not_before = days(3)
        }),
        root("root-not-ca", "cert_invalid", |params| {
            params.is_ca = IsCa::ExplicitNoCa
        }),
        root("root-cannot-sign", "cert_invalid", |params| {
            params.key_usages = vec![KeyUsagePurpose::DigitalSignature]
        }),
        root("root-usage-client", "cert_invalid", |params| {
            params.extended_key_usages = vec![ClientAuth]
        }),
        root(
            "root-unknown-critical",
            "cert_invalid",
            critical(&[1, 3, 6, 1, 4, 1, 99999, 1], &[5, 0]),
        ),
        root(
            "names-permitted",
            "allowed",
            constrained(&[dns(".svc"), dns("localhost"), range("127.0.0.0/8")], &[]),
        ),
        root(
            "other-name-not-permitted",
            "cert_invalid",
            constrained(&[dns("svc")], &[]),
        )
        .showing(&["rule out localhost"]),
        root(
            "name-excluded",
            "cert_invalid",
            constrained(&[], &[dns("default.svc")]),
        ),
        root(
            "address-excluded",
            "cert_invalid",
            constrained(&[], &[range("127.0.0.0/8")]),
        ),
        intermediate("chain", "allowed", &CA, |_| {}),
        intermediate("intermediate-expired", "cert_expired", &CA, |params| {
            params.not_after = days(-1)
        }),
        intermediate("intermediate-not-ca", "cert_invalid", &CA, |params| {
            params.is_ca = IsCa::NoCa
        }),
        intermediate("path-too-long", "cert_invalid", &no_children, |_| {}),
        keyed("p384", &rcgen::PKCS_ECDSA_P384_SHA384),
        keyed("p521", &rcgen::PKCS_ECDSA_P521_SHA512),
        keyed("ed25519", &rcgen::PKCS_ED25519),
        keyed("rsa", &rcgen::PKCS_RSA_SHA256),
    ]
}
