//! PEM as people save it: any line ending or encoding, indented, with text around the blocks.

use anyhow::{Result, anyhow, bail};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::util::text;

fn tidied(bytes: &[u8]) -> String {
    // `cat` joins files with no newline between them, and leaves the second one's BOM inside.
    let text = text::decode(bytes)
        .replace('\u{feff}', "")
        .replace("-----BEGIN", "\n-----BEGIN");
    let lines = text
        .split(['\r', '\n'])
        .map(str::trim)
        .filter(|line| !line.is_empty());
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// Each certificate block, or why it does not decode.
fn blocks(bytes: &[u8]) -> Vec<Result<CertificateDer<'static>>> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    let text = tidied(bytes);
    let decode = |(at, _)| {
        CertificateDer::from_pem_slice(&text.as_bytes()[at..]).map_err(|_| {
            anyhow!("a CERTIFICATE block is cut short or is not base64; copy the file again")
        })
    };
    text.match_indices(BEGIN).map(decode).collect()
}

/// A chain, in which every block counts.
pub fn chain(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let chain = blocks(bytes).into_iter().collect::<Result<Vec<_>>>()?;
    if chain.is_empty() {
        bail!("it holds no CERTIFICATE block: {}", hint(bytes));
    }
    Ok(chain)
}

/// A CA bundle. As in Go, damaged blocks are passed over if a good one is left.
pub fn bundle(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let good: Vec<_> = blocks(bytes).into_iter().flatten().collect();
    if good.is_empty() {
        chain(bytes)
    } else {
        Ok(good)
    }
}

pub fn private_key(bytes: &[u8]) -> Result<PrivateKeyDer<'static>> {
    let text = tidied(bytes);
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        bail!("the key is encrypted; decrypt it with `openssl pkey -in FILE -out plain.key`");
    }
    if !text.contains("PRIVATE KEY-----") || text.contains("OPENSSH PRIVATE KEY") {
        bail!(
            "it holds no PKCS#1, PKCS#8 or SEC1 PRIVATE KEY block: {}",
            hint(bytes)
        );
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|_| anyhow!("a block in it is cut short or is not base64; copy the file again"))
}

fn hint(bytes: &[u8]) -> &'static str {
    match text::decode(bytes).trim() {
        "" => "it is empty; check that whatever issues it has run",
        text if text.starts_with("LS0tLS1") => {
            "it is base64 of PEM, as a Secret or caBundle shows it; decode it with `base64 -d`"
        }
        text if text.contains("-----BEGIN") => {
            "it holds other PEM blocks; check that the certificate and key are not swapped"
        }
        _ if bytes.starts_with(&[0x30]) && bytes.get(1).is_some_and(|length| *length > 0x70) => {
            "it looks like DER or PKCS#12; convert it to PEM with openssl"
        }
        _ => "give a PEM file, whose blocks start with -----BEGIN",
    }
}
