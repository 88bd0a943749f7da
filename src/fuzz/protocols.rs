//! What a webhook sends before its answer: certificates, and HTTP framing.

use std::sync::LazyLock;

use futures_util::FutureExt;
use jiff::Timestamp;

use crate::tls::generate::GeneratedCertificates;
use crate::tls::{ServedChain, TlsIdentity, TrustRoots, narrowest_accepted_hello, pem};
use crate::upstream::{chunked_body::ChunkDecoder, response_head::HeadReader};

/// PEM, a server's answer to a TLS 1.2 hello, or DER certificates one after another: the chain, and
/// last the bundle.
pub fn certificates(data: &[u8]) {
    static STRANGER: LazyLock<TrustRoots> = LazyLock::new(|| {
        let generated = GeneratedCertificates::for_names(&[]).expect("a CA can be made");
        TrustRoots::from_pem(generated.ca.as_bytes()).expect("a generated CA loads")
    });
    let _ = (
        TrustRoots::from_ca_bundle(data),
        pem::private_key(data),
        TlsIdentity::from_pem(("", data), ("", data)),
    );
    let server = async || Ok(tokio::io::join(data, tokio::io::sink()));
    let taken = narrowest_accepted_hello("wh.default.svc", server).now_or_never();
    if let Ok(Some((limit, chain))) = taken.expect("nothing waits") {
        // This server answers every hello alike, so the first is taken.
        assert!(limit.is_none() && chain.concat().len() < data.len());
        let _ = ServedChain::of(chain);
    }
    let (mut rest, mut all) = (data, Vec::new());
    while let [0x30, 0x82, high, low, ..] = *rest {
        let length = 4 + usize::from(u16::from_be_bytes([high, low]));
        let (certificate, after) = rest.split_at(length.min(rest.len()));
        rest = after;
        all.push(certificate);
    }
    let Some(root) = all.last() else { return };
    let (bundle, now) = (
        TrustRoots::from_der(vec![root.to_vec()]),
        Timestamp::constant(1_900_000_000, 0),
    );
    let _ = (bundle.expires(), bundle.verify_client(&all, now));
    for host in ["wh.default.svc", "127.0.0.1"] {
        let _ = bundle.verify_server(&all, host, now);
        assert!(STRANGER.verify_server(&all, host, now).is_err());
    }
}

/// A head, or a chunked body. However it is cut up, it reads the same and ends at the same byte.
pub fn http(data: &[u8]) {
    let (mut whole, mut pieced) = (HeadReader::default(), HeadReader::default());
    let head = |reader: &mut HeadReader, bytes: &mut &[u8]| {
        let head = reader.feed(bytes).map_err(drop)?;
        Ok(head.map(|head| (head.parts.status, head.parts.headers, head.keeps_alive)))
    };
    let read = until_end([data], |bytes| head(&mut whole, bytes));
    assert_eq!(
        read,
        until_end(super::pieces(data), |bytes| head(&mut pieced, bytes))
    );
    if let Ok(Some(((_, headers, _), _))) = read {
        // The caller's connection has its own framing, which nothing passed on may contradict.
        assert!(
            !headers.contains_key("transfer-encoding")
                && headers.get_all("content-length").iter().count() < 2
        );
    }

    let (mut whole, mut pieced) = Default::default();
    let body = |(chunks, out): &mut (ChunkDecoder, Vec<u8>), bytes: &mut &[u8]| {
        Ok(chunks
            .decode(bytes, out)
            .map_err(drop)?
            .then(|| out.clone()))
    };
    let read = until_end([data], |bytes| body(&mut whole, bytes));
    assert_eq!(
        read,
        until_end(super::pieces(data), |bytes| body(&mut pieced, bytes))
    );
}

/// What was read, and from how many bytes.
fn until_end<'a, T>(
    pieces: impl IntoIterator<Item = &'a [u8]>,
    mut feed: impl FnMut(&mut &[u8]) -> Result<Option<T>, ()>,
) -> Result<Option<(T, usize)>, ()> {
    let mut offered = 0;
    for mut piece in pieces {
        offered += piece.len();
        if let Some(read) = feed(&mut piece)? {
            return Ok(Some((read, offered - piece.len())));
        }
    }
    Ok(None)
}
