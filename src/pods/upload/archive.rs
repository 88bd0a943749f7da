//! What a pod is sent: the binary, its libraries, CA roots, and a script that starts it.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::binary::LinuxBinary;

/// The name of the script that starts the binary.
pub const LAUNCHER: &str = "launcher";

/// The archive that a pod is sent, with the checksum that the pod compares.
pub struct UploadArchive {
    /// A tar file, in gzip.
    pub bytes: Vec<u8>,
    pub sha256: String,
}

/// An archive that is packed once, when the first pod needs it.
pub type LazyArchive = Shared<BoxFuture<'static, Result<Arc<UploadArchive>, String>>>;

pub fn lazily(program: LinuxBinary) -> LazyArchive {
    let packing = async move {
        let packed = tokio::task::spawn_blocking(move || pack(&program)).await;
        let packed = packed.unwrap_or_else(|error| Err(error.into()));
        packed.map(Arc::new).map_err(|error| format!("{error:#}"))
    };
    packing.boxed().shared()
}

pub fn pack(program: &LinuxBinary) -> Result<UploadArchive> {
    let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    let mut add = |name: &str, content: &[u8]| {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(0o555);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1);
        tar.append_data(&mut header, name, content)
    };
    add("webhook-tap", &read(&program.path, program.loaded_length)?)?;
    if let Some(loader) = &program.loader {
        add("loader", &read(loader, u64::MAX)?)?;
    }
    for (name, path) in &program.libraries {
        add(&format!("lib/{name}"), &read(path, u64::MAX)?)?;
    }
    add("roots.pem", ca_roots().as_bytes())?;
    add(LAUNCHER, launcher(program).as_bytes())?;

    let bytes = tar.into_inner()?.finish()?;
    let sum = digest(&SHA256, &bytes);
    let hex = sum.as_ref().iter().map(|byte| format!("{byte:02x}"));
    Ok(UploadArchive {
        sha256: hex.collect(),
        bytes,
    })
}

fn read(path: &Path, at_most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(at_most).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}

/// This machine's CA roots as PEM. A stock image has none, and a webhook with no `caBundle` is
/// verified against them.
fn ca_roots() -> String {
    let roots = rustls_native_certs::load_native_certs().certs;
    let encoded = roots.iter().map(|root| BASE64_STANDARD.encode(root));
    encoded
        .map(|root| format!("-----BEGIN CERTIFICATE-----\n{root}\n-----END CERTIFICATE-----\n"))
        .collect()
}

fn launcher(program: &LinuxBinary) -> String {
    let loader = match program.loader {
        Some(_) => r#""$here/loader" --library-path "$here/lib" "#,
        None => "",
    };
    format!(
        r#"here=${{0%/*}}
export SSL_CERT_FILE="$here/roots.pem"
exec {loader}"$here/webhook-tap" "$@"
"#
    )
}
