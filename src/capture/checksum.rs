//! The checksums by which a replay notices a change in a value that the capture does not hold.
//!
//! Whoever can test a guess against a checksum can find a PIN. So each is made with a key, which
//! stays out of the capture.

use std::sync::LazyLock;

use aws_lc_rs::{digest, hmac};
use jiff::Timestamp;
use regex::{Captures, Regex};

/// What stands for a checksum that could not be made.
pub const UNKNOWN_CHECKSUM: &str = "?";
/// The bytes of a keyed checksum, and of a key's id.
const CHECKSUM_BYTES: usize = 4;
/// The bytes of a digest.
const DIGEST_BYTES: usize = 16;
/// The modulus of version 2's checksum, which reads the bytes as digits.
const VERSION_2_MODULUS: u32 = 4093;
/// The base of those digits.
const VERSION_2_BASE: u32 = 131;

/// The secret with which a capture's checksums are made.
#[derive(Clone)]
pub struct CaptureKey(Box<hmac::Key>);

impl CaptureKey {
    pub fn new(secret: &str) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        Self(Box::new(key))
    }

    /// The name by which a call says which key it needs.
    pub fn id(&self) -> String {
        self.sign("id")
    }

    /// Replaces each digest in a redacted patch by its checksum, for the call at this time.
    pub fn sign_digests(&self, changes: &str, time: Timestamp) -> String {
        static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
            [r#"REDACTED:[^"\\]*"#, "[0-9a-f]{32}"]
                .map(|pattern| Regex::new(pattern).expect("the pattern is valid"))
        });
        let [placeholder, digest] = &*PATTERNS;
        let sign = |digest: &Captures<'_>| self.sign_digest(&digest[0], time);
        let sign_all = |found: &Captures<'_>| digest.replace_all(&found[0], &sign).into_owned();
        placeholder.replace_all(changes, sign_all).into_owned()
    }

    /// The call's time is signed too, so that equal values in two calls do not show as equal.
    fn sign_digest(&self, digest: &str, time: Timestamp) -> String {
        self.sign(&format!("{} {digest}", time.as_nanosecond()))
    }

    fn sign(&self, text: &str) -> String {
        hex(&hmac::sign(&self.0, text.as_bytes()).as_ref()[..CHECKSUM_BYTES])
    }
}

/// How the checksums of one call are made.
#[derive(Clone)]
pub enum Checksummer {
    /// With the key, for the call at this time.
    Keyed(CaptureKey, Timestamp),
    /// A digest with no key, which is never stored. `attach`'s pods send these, and `attach` signs
    /// them, so that the key stays on the user's machine.
    Digest,
    /// The call was captured with a key that is not here.
    KeyMissing,
    /// As in version 2 of the format, for comparing with it.
    Version2,
}

impl Checksummer {
    pub fn checksum(&self, text: &str) -> String {
        let digest = || {
            let digest = digest::digest(&digest::SHA256, text.as_bytes());
            hex(&digest.as_ref()[..DIGEST_BYTES])
        };
        match self {
            Self::Keyed(key, time) => key.sign_digest(&digest(), *time),
            Self::Digest => digest(),
            Self::KeyMissing => UNKNOWN_CHECKSUM.into(),
            Self::Version2 => {
                let add = |sum, byte| (sum * VERSION_2_BASE + u32::from(byte)) % VERSION_2_MODULUS;
                format!("{:03x}", text.bytes().fold(0, add))
            }
        }
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_depends_on_the_key_and_the_call_and_can_be_made_from_a_digest() {
        let (key, now) = (CaptureKey::new("one"), Timestamp::now());
        let checksum = |key: &CaptureKey, time| Checksummer::Keyed(key.clone(), time).checksum("1");
        let signed = checksum(&key, now);
        assert_ne!(signed, checksum(&CaptureKey::new("two"), now));
        assert_ne!(signed, checksum(&key, Timestamp::UNIX_EPOCH));

        let digest = Checksummer::Digest.checksum("1");
        let patch = |sum: &str| format!(r#"["REDACTED:{sum}+1={sum}","app@sha256:{digest}"]"#);
        assert_eq!(key.sign_digests(&patch(&digest), now), patch(&signed));
    }
}
