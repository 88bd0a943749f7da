//! Asking a server whether it accepts the TLS 1.2 features that apiservers have and rustls lacks.
//!
//! A server that shares nothing with us only says `handshake_failure`. Its first answer to a wider
//! ClientHello is in the clear, so we can read that without being able to finish the handshake.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::certificate::{refused_from, unsupported_by_us};
use super::signature::SIGNATURE_SCHEMES;
use crate::record::{Cause, Failure, KubeVersion};

/// All these features in words, for a message that cannot say which one a server needs.
pub const LEGACY_TLS_FEATURES: &str =
    "CBC ciphers, RSA key exchange (up to Kubernetes 1.29), 3DES or SHA-1 signatures";

// Record types.
const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
// Handshake message types.
const CLIENT_HELLO: u8 = 1;
const SERVER_HELLO: u8 = 2;
const CERTIFICATE: u8 = 11;
const SERVER_HELLO_DONE: u8 = 14;
/// The version as it is sent.
const TLS_1_2: [u8; 2] = [3, 3];
/// The key exchange groups that are offered: X25519, P-256, P-384 and P-521.
const GROUPS: [u16; 4] = [29, 23, 24, 25];
/// The most that is read of an answer. It is Go's bound on a Certificate message.
const MAX_ANSWER_SIZE: usize = 256 << 10;

/// The cipher suites and signature schemes that one ClientHello adds to those before it.
struct HelloFeatures {
    suites: &'static [u16],
    schemes: &'static [u16],
    /// The failure to report for a server that accepts no narrower hello.
    limit: fn() -> Option<Failure>,
}

/// Our own features first, and then the others by how long apiservers kept each. So the first hello
/// that a server accepts shows the best that it has.
const FEATURE_STEPS: [HelloFeatures; 5] = [
    HelloFeatures {
        suites: &[0xc02b, 0xc02f, 0xc02c, 0xc030, 0xcca9, 0xcca8],
        schemes: &[],
        limit: || None,
    },
    HelloFeatures {
        suites: &[0xc009, 0xc013, 0xc00a, 0xc014],
        schemes: &[],
        limit: || Some(unsupported_by_us("the webhook's best ciphers are CBC")),
    },
    HelloFeatures {
        suites: &[],
        schemes: &[0x0201, 0x0203],
        limit: || refused_from_minor("the webhook signs its handshake only with SHA-1", 35),
    },
    HelloFeatures {
        suites: &[0xc012],
        schemes: &[],
        limit: || refused_from_minor("the webhook's best cipher is 3DES", 32),
    },
    HelloFeatures {
        suites: &[0x009c, 0x009d, 0x002f, 0x0035, 0x000a],
        schemes: &[],
        limit: || refused_from_minor("the webhook needs RSA key exchange", 30),
    },
];

fn refused_from_minor(what: &str, minor: u32) -> Option<Failure> {
    Some(refused_from(
        Cause::TlsIncompatible,
        what,
        KubeVersion(1, minor),
    ))
}

/// The certificates that a server sent, the leaf first.
type Chain = Vec<Vec<u8>>;

/// Sends ever wider hellos, each on a new connection, until the server accepts one. Returns why we
/// cannot use that one, if we cannot, and the certificates. It is `None` if the server accepts
/// none.
pub async fn narrowest_accepted_hello<S: AsyncRead + AsyncWrite + Unpin>(
    name: &str,
    connect: impl AsyncFn() -> io::Result<S>,
) -> io::Result<Option<(Option<Failure>, Chain)>> {
    let ask = async |last: usize| {
        let mut stream = connect().await?;
        stream
            .write_all(&client_hello(&FEATURE_STEPS[..=last], name))
            .await?;
        match read_answer(&mut stream).await {
            // Some servers refuse by hanging up.
            Err(error) if is_hang_up(&error) => Ok(None),
            answer => answer,
        }
    };
    for (last, step) in FEATURE_STEPS.iter().enumerate() {
        if let Some(chain) = ask(last).await? {
            // A server that was restarting hung up too, and by now accepts the narrower hello.
            let was_down = last > 0 && ask(last - 1).await?.is_some();
            let limit = if was_down { None } else { (step.limit)() };
            return Ok(Some((limit, chain)));
        }
    }
    Ok(None)
}

fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionReset, UnexpectedEof};
    matches!(error.kind(), ConnectionReset | UnexpectedEof)
}

/// The bytes, after their length in `width` bytes.
fn length_prefixed(width: usize, bytes: &[u8]) -> Vec<u8> {
    let length = bytes.len().to_be_bytes();
    [&length[length.len() - width..], bytes].concat()
}

/// The reverse of `length_prefixed`, with what follows.
fn split_length_prefixed(width: usize, bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_at_checked(width)?;
    let length = (length.iter()).fold(0, |sum, byte| (sum << 8) | usize::from(*byte));
    rest.split_at_checked(length)
}

/// A list of 16-bit codes, after its length.
fn list(codes: impl IntoIterator<Item = u16>) -> Vec<u8> {
    let bytes: Vec<_> = codes.into_iter().flat_map(u16::to_be_bytes).collect();
    length_prefixed(2, &bytes)
}

/// A TLS 1.2 ClientHello record with the features of all these steps.
fn client_hello(steps: &[HelloFeatures], name: &str) -> Vec<u8> {
    let suites = steps.iter().flat_map(|step| step.suites).copied();
    let schemes = steps.iter().flat_map(|step| step.schemes).copied();
    let schemes = SIGNATURE_SCHEMES.into_iter().map(u16::from).chain(schemes);
    let mut extensions = Vec::new();
    let mut add = |kind: u16, body: &[u8]| {
        extensions.extend(kind.to_be_bytes());
        extensions.extend(length_prefixed(2, body));
    };
    if name.parse::<std::net::IpAddr>().is_err() {
        let host = [vec![0], length_prefixed(2, name.as_bytes())].concat();
        add(0, &length_prefixed(2, &host)); // server_name
    }
    add(10, &list(GROUPS)); // supported_groups
    add(11, &[1, 0]); // ec_point_formats: uncompressed
    add(13, &list(schemes)); // signature_algorithms
    add(16, &length_prefixed(2, &length_prefixed(1, b"http/1.1"))); // ALPN
    add(23, &[]); // extended_master_secret
    add(0xff01, &[0]); // renegotiation_info
    // No key is ever derived from it.
    let random: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..))
        .take(32)
        .collect();
    let (no_session, no_compression) = (vec![0], vec![1, 0]);
    let body = [
        TLS_1_2.to_vec(),
        random,
        no_session,
        list(suites),
        no_compression,
        length_prefixed(2, &extensions),
    ];
    let message = [vec![CLIENT_HELLO], length_prefixed(3, &body.concat())].concat();
    [vec![HANDSHAKE, 3, 1], length_prefixed(2, &message)].concat()
}

/// The server's certificates, or `None` if it refuses the hello.
async fn read_answer(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Chain>> {
    let mut unread = Vec::new();
    let mut chain = Chain::new();
    let mut received = 0;
    while received < MAX_ANSWER_SIZE {
        let mut head = [0; 5];
        stream.read_exact(&mut head).await?;
        let mut record = vec![0; usize::from(u16::from_be_bytes([head[3], head[4]]))];
        stream.read_exact(&mut record).await?;
        received += head.len() + record.len();
        match (head[0], &record[..]) {
            (HANDSHAKE, _) => unread.extend(&record),
            // A warning, as for a name that it does not know.
            (ALERT, [1, _]) => {}
            (ALERT, _) => return Ok(None),
            _ => break,
        }
        while let Some((body, rest)) = unread
            .get(1..)
            .and_then(|tail| split_length_prefixed(3, tail))
        {
            match unread[0] {
                SERVER_HELLO if !body.starts_with(&TLS_1_2) => return Ok(None),
                CERTIFICATE => chain = certificates(body),
                SERVER_HELLO_DONE => return Ok(Some(chain)),
                _ => {}
            }
            let used = unread.len() - rest.len();
            unread.drain(..used);
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

fn certificates(message: &[u8]) -> Chain {
    let mut unread = split_length_prefixed(3, message).unwrap_or_default().0;
    let mut chain = Chain::new();
    while let Some((certificate, rest)) = split_length_prefixed(3, unread) {
        chain.push(certificate.to_vec());
        unread = rest;
    }
    chain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_hello_has_the_proxys_own_ciphers() {
        let provider = crate::tls::provider();
        let ours = provider.cipher_suites.iter();
        let ours = ours.filter(|suite| suite.tls13().is_none());
        let mut ours: Vec<_> = ours.map(|suite| u16::from(suite.suite())).collect();
        let mut offered = FEATURE_STEPS[0].suites.to_vec();
        ours.sort_unstable();
        offered.sort_unstable();
        assert_eq!(ours, offered);
    }

    #[tokio::test]
    async fn a_server_that_hung_up_only_for_a_while_is_not_taken_to_lack_a_cipher() {
        let taken = [HANDSHAKE, 3, 3, 0, 4, SERVER_HELLO_DONE, 0, 0, 0];
        for (third, has_limit) in [(&taken[..], false), (&[], true)] {
            let answers = std::cell::RefCell::new([&[], &taken[..], third].into_iter());
            let next = || answers.borrow_mut().next().unwrap();
            let server = async || Ok(tokio::io::join(next(), tokio::io::sink()));
            let (limit, _) = narrowest_accepted_hello("a", server)
                .await
                .unwrap()
                .unwrap();
            assert_eq!(limit.is_some(), has_limit);
        }
    }

    #[tokio::test]
    async fn an_answer_is_read_across_records_and_none_is_read_without_end() {
        let message = |kind: u8, body: &[u8]| [vec![kind], length_prefixed(3, body)].concat();
        let record = |bytes: &[u8]| [vec![HANDSHAKE, 3, 3], length_prefixed(2, bytes)].concat();
        let answer = |version: &[u8]| {
            let chain = length_prefixed(
                3,
                &[length_prefixed(3, b"leaf"), length_prefixed(3, b"ca")].concat(),
            );
            let messages = [
                message(SERVER_HELLO, version),
                message(CERTIFICATE, &chain),
                message(SERVER_HELLO_DONE, &[]),
            ];
            messages
                .concat()
                .chunks(3)
                .flat_map(record)
                .collect::<Vec<_>>()
        };
        let read = async |bytes: &[u8]| read_answer(&mut &*bytes).await;
        let whole = answer(&TLS_1_2);
        assert_eq!(
            read(&whole).await.unwrap(),
            Some(vec![b"leaf".to_vec(), b"ca".to_vec()])
        );
        for end in 0..whole.len() {
            assert!(is_hang_up(&read(&whole[..end]).await.unwrap_err()));
        }
        assert_eq!(read(&answer(&[3, 2])).await.unwrap(), None);
        assert_eq!(read(&[ALERT, 3, 3, 0, 2, 2, 40]).await.unwrap(), None);
        let endless = record(&[]).repeat(MAX_ANSWER_SIZE);
        assert!(!is_hang_up(&read(&endless).await.unwrap_err()));
    }
}
