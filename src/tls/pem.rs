//! Reading PEM. Files are read as people save them, in any encoding and with any indentation. A
//! `caBundle` is read as strictly as Go reads it.

use anyhow::{Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::util::text;

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

/// The text with each marker at the start of a line. rustls finds none elsewhere, and indentation
/// or `cat` may leave one there.
fn unindented(bytes: &[u8]) -> String {
    let text = text::decode(bytes).replace("-----BEGIN", "\n-----BEGIN");
    let lines = text.split(['\r', '\n']);
    lines.flat_map(|line| [line.trim(), "\n"]).collect()
}

/// Each certificate block, or why it does not decode. As in Go, one that is cut short does not
/// take the next with it.
fn blocks(bytes: &[u8]) -> Vec<Result<CertificateDer<'static>>> {
    let text = unindented(bytes);
    let decode = |(at, _)| {
        CertificateDer::from_pem_slice(&text.as_bytes()[at..]).map_err(|_| {
            anyhow!("a CERTIFICATE block is cut short or is not base64; copy the file again")
        })
    };
    text.match_indices(BEGIN).map(decode).collect()
}

/// The certificates of a chain, in which every block must decode.
pub fn chain(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let chain = blocks(bytes).into_iter().collect::<Result<Vec<_>>>()?;
    if chain.is_empty() {
        bail!("it holds no CERTIFICATE block: {}", hint(bytes));
    }
    Ok(chain)
}

/// The certificates of a CA file. As in Go, damaged blocks are skipped if a good one is left.
pub fn bundle(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let good: Vec<_> = blocks(bytes).into_iter().flatten().collect();
    if good.is_empty() {
        chain(bytes)
    } else {
        Ok(good)
    }
}

/// The certificates that Go's `AppendCertsFromPEM` finds. Each marker must be alone on its line,
/// with no indentation. A block that is damaged, cut short or has headers is skipped.
pub(super) fn certificates_as_go(bytes: &[u8]) -> Vec<CertificateDer<'static>> {
    let mut certificates = Vec::new();
    let mut open_block: Option<Vec<u8>> = None;
    for line in bytes.split(|byte| *byte == b'\n') {
        let line = line.trim_ascii_end();
        if line == BEGIN.as_bytes() {
            open_block = Some(Vec::new());
        } else if line == END.as_bytes() {
            let der = open_block
                .take()
                .and_then(|body| BASE64_STANDARD.decode(body).ok());
            certificates.extend(der.map(CertificateDer::from));
        } else if let Some(body) = &mut open_block {
            body.extend(line.iter().filter(|byte| !b" \t\r".contains(byte)));
        }
    }
    certificates
}

/// One certificate as a PEM block.
pub(super) fn encode_certificate(der: &[u8]) -> String {
    // 48 bytes make a line of 64 characters.
    let lines = der
        .chunks(48)
        .map(|chunk| BASE64_STANDARD.encode(chunk) + "\n");
    format!("{BEGIN}\n{}{END}\n", lines.collect::<String>())
}

/// The first private key.
pub fn private_key(bytes: &[u8]) -> Result<PrivateKeyDer<'static>> {
    let text = unindented(bytes);
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|_| {
        if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
            anyhow!("the key is encrypted; decrypt it with `openssl pkey -in FILE -out plain.key`")
        } else if text.contains("PRIVATE KEY-----") && !text.contains("OPENSSH PRIVATE KEY") {
            anyhow!("a block in it is cut short or is not base64; copy the file again")
        } else {
            let hint = hint(bytes);
            anyhow!("it holds no PKCS#1, PKCS#8 or SEC1 PRIVATE KEY block: {hint}")
        }
    })
}

/// What a file that lacks the expected block seems to be instead, and what to do about it.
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
