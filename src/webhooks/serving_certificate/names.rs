//! What the name of a flag, a volume or a file says about the certificate behind it.

/// What issuers call the certificate and its key.
pub const KEY_NAMES: [(&str, &str); 7] = [
    ("tls.crt", "tls.key"),
    ("cert", "key"),
    ("cert.pem", "key.pem"),
    ("server-cert.pem", "server-key.pem"),
    ("serverCert.pem", "serverKey.pem"),
    ("server.crt", "server.key"),
    ("apiserver.crt", "apiserver.key"),
];

pub fn has_any(name: &str, parts: &[&str]) -> bool {
    let name = name.to_ascii_lowercase();
    parts.iter().any(|part| name.contains(part))
}

fn has_word(name: &str, words: &[&str]) -> bool {
    let name = name.to_ascii_lowercase();
    name.split(['-', '_', '.', '/', ' '])
        .any(|word| words.contains(&word))
}

pub fn is_for_webhook(name: &str) -> bool {
    has_any(name, &["webhook", "admission", "serving"])
}

pub fn is_for_tls(name: &str) -> bool {
    has_any(name, &["cert", "crt", "tls", "ssl", "pki"])
}

/// Whether a name is of some other certificate than the one that the webhook serves.
pub fn is_for_something_else(name: &str) -> bool {
    const AUTHORITIES: [&str; 5] = ["cacert", "cafile", "cabundle", "cakey", "casecret"];
    const USES: [&str; 5] = ["client", "metrics", "etcd", "root", "default-ssl"];
    // These are also the names of operators, which have webhooks of their own.
    const PEERS: [&str; 14] = [
        "grpc", "db", "database", "postgres", "mysql", "redis", "kafka", "ldap", "otlp", "peer",
        "upstream", "backend", "signing", "issuer",
    ];
    has_word(name, &["ca"])
        || has_any(name, &AUTHORITIES)
        || has_any(name, &USES)
        || (has_word(name, &PEERS) && !is_for_webhook(name))
}

/// The certificate and its key, where the files' names leave no doubt.
pub fn pair_among<'a>(files: &[&'a str]) -> Option<(&'a str, &'a str)> {
    let named = |wanted: &str| files.iter().copied().find(|file| *file == wanted);
    let only = |fits: fn(&str) -> bool| {
        let own = files.iter().filter(|file| !is_for_something_else(file));
        let mut fitting = own.filter(|file| fits(file.rsplit('/').next().unwrap_or(file)));
        fitting.next().copied().filter(|_| fitting.next().is_none())
    };
    let usual = KEY_NAMES
        .iter()
        .find_map(|(certificate, key)| named(certificate).zip(named(key)));
    usual.or_else(|| {
        let certificate = only(|file| has_any(file, &["cert", "crt"]) && !has_any(file, &["key"]));
        certificate.zip(only(|file| has_any(file, &["key"])))
    })
}

#[cfg(test)]
mod tests {
    use super::pair_among;

    #[test]
    fn a_pair_is_named_only_where_there_is_one() {
        let pair = |files: &'static str| pair_among(&files.split(' ').collect::<Vec<_>>());
        assert_eq!(pair("ca.crt tls.key tls.crt"), Some(("tls.crt", "tls.key")));
        assert_eq!(
            pair("caCert.pem caKey.pem hookCert.pem hookKey.pem"),
            Some(("hookCert.pem", "hookKey.pem"))
        );
        assert_eq!(
            pair("metrics/tls.crt metrics/tls.key keys/tls.crt keys/tls.key"),
            Some(("keys/tls.crt", "keys/tls.key"))
        );
        assert_eq!(pair("a.crt a.key b.crt b.key"), None);
        assert_eq!(pair("ca.crt ca.key"), None);
    }
}
