//! Where to connect, and as whom: kubeconfigs, and the URLs in flags and `OTEL_*` variables.

use std::path::Path;

use super::SECRET;
use crate::cluster::{parse_kubeconfig, server_config};
use crate::net::Origin;
use crate::util::text::decode;

pub fn settings(data: &[u8]) {
    let text = decode(data);
    url(&text);
    match parse_kubeconfig(&text.replace('$', SECRET), Path::new("/home/.kube")) {
        Err(error) => {
            // It may name the entry, but quotes no value.
            let error = format!("{error:#}");
            let after_name = error.rsplit("\" has the wrong type").next().unwrap();
            assert!(!after_name.contains(SECRET), "{error}");
        }
        Ok(documents) => {
            for document in documents {
                let users = document.users.iter().map(|(_, user)| user);
                let clusters = document.clusters.iter().map(|(_, cluster)| cluster);
                let paths = users
                    .flat_map(|user| [&user.token_file, &user.client_certificate, &user.client_key])
                    .chain(
                        clusters
                            .clone()
                            .map(|cluster| &cluster.certificate_authority),
                    );
                // The janitor reads them from another folder.
                assert!(paths.flatten().all(|path| path.starts_with('/')));
                for config in clusters.filter_map(|cluster| server_config(cluster).ok()) {
                    // This is printed, so it has no password.
                    let authority = config.cluster_url.authority();
                    assert!(authority.is_none_or(|found| !found.as_str().contains('@')));
                }
            }
        }
    }
}

/// What is shown of an address is that address.
fn url(text: &str) {
    if let Ok((target, _)) = Origin::parse_url(text) {
        let again = Origin::parse_url(&target.to_string());
        assert_eq!(again.map(|(target, _)| target), Ok(target));
    }
}
