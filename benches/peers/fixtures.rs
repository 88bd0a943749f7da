//! The certificates and reviews of a run.

use std::path::Path;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

pub const NAME: &str = "webhook.test";
/// Its uid is the sample's.
pub const ANSWER: &str = r#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":"9fe06158-ed2b-4c49-9912-4984e23a424f","allowed":true}}"#;

pub fn write(folder: &Path) -> Result<()> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
        .distinguished_name
        .push(DnType::CommonName, "benchmark CA");
    let new_key = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
    let (ca, key) = (
        CertifiedIssuer::self_signed(params, new_key()?)?,
        new_key()?,
    );
    let leaf = CertificateParams::new([NAME.to_owned()])?.signed_by(&key, &ca)?;
    std::fs::write(folder.join("ca.pem"), ca.pem())?;
    std::fs::write(folder.join("pair.pem"), leaf.pem() + &key.serialize_pem())?;
    for kilobytes in [8, 100, 1500] {
        std::fs::write(
            folder.join(format!("{kilobytes}k.json")),
            review(kilobytes << 10)?,
        )?;
    }
    Ok(())
}

/// A review that a real apiserver sent, with containers added until it has this size.
pub fn review(size: usize) -> Result<Vec<u8>> {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/samples/reviews/pod-create-generatename.json");
    let sample = std::fs::read(sample)?;
    let mut review: Value = serde_json::from_slice(&sample)?;
    let containers = &mut review["request"]["object"]["spec"]["containers"];
    let count = 1 + size
        .saturating_sub(sample.len())
        .div_ceil(containers[0].to_string().len() + 1);
    *containers = json!(vec![containers[0].clone(); count]);
    Ok(serde_json::to_vec(&review)?)
}
