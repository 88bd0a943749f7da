//! The certificates and reviews of a run.

use std::path::Path;

use anyhow::Result;
use base64::Engine;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

/// The name in the certificate that every server presents.
pub const NAME: &str = "webhook.test";
/// An answer that allows. Its uid is the sample's.
pub const ANSWER: &str = concat!(
    r#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","#,
    r#""response":{"uid":"9fe06158-ed2b-4c49-9912-4984e23a424f","allowed":true}}"#,
);

/// What the webhook answers.
#[derive(Clone, Copy, PartialEq)]
pub enum Reply {
    Allowed,
    /// A patch that adds one label.
    Label,
    /// A patch of 4 KB in nine steps, as a service mesh's injector sends.
    Sidecar,
}

impl Reply {
    pub const ALL: [Self; 3] = [Self::Allowed, Self::Label, Self::Sidecar];

    pub fn path(self) -> &'static str {
        match self {
            Self::Allowed => "/allow",
            Self::Label => "/label",
            Self::Sidecar => "/inject",
        }
    }

    pub fn body(self) -> Result<String> {
        let patch = match self {
            Self::Allowed => return Ok(ANSWER.into()),
            Self::Label => json!([add("/metadata/labels/injected", json!("true"))]),
            Self::Sidecar => sidecar_patch(),
        };
        let mut answer: Value = serde_json::from_str(ANSWER)?;
        let patch = base64::prelude::BASE64_STANDARD.encode(patch.to_string());
        answer["response"]["patchType"] = "JSONPatch".into();
        answer["response"]["patch"] = patch.into();
        Ok(answer.to_string())
    }
}

fn add(path: &str, value: Value) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

fn sidecar_patch() -> Value {
    let volumes = ["mesh-certs", "mesh-config", "mesh-socket", "mesh-token"];
    let mount = |name| json!({"name": name, "mountPath": format!("/var/run/{name}")});
    let setting = |number| {
        let value = format!("mesh-{number}.mesh-system.svc:15012");
        json!({"name": format!("MESH_SETTING_{number}"), "value": value})
    };
    let container = |name: &str, settings: u32| {
        json!({
            "name": name,
            "image": "registry.example/mesh/proxy:1.24.2",
            "args": ["--domain", "default.svc.cluster.local", "--log-level", "warning"],
            "env": (0..settings).map(setting).collect::<Value>(),
            "resources": {"limits": {"cpu": "2", "memory": "1Gi"}, "requests": {"cpu": "100m", "memory": "128Mi"}},
            "volumeMounts": volumes.map(mount),
            "securityContext": {"capabilities": {"drop": ["ALL"]}, "runAsUser": 1337, "readOnlyRootFilesystem": true},
        })
    };
    let status =
        json!({"initContainers": ["mesh-init"], "containers": ["mesh-proxy"], "volumes": volumes});
    json!([
        add("/metadata/labels/mesh.example~1mode", json!("mtls")),
        add("/metadata/labels/mesh.example~1service", json!("web")),
        add(
            "/metadata/annotations",
            json!({"prometheus.io/port": "15020"})
        ),
        add(
            "/metadata/annotations/mesh.example~1status",
            status.to_string().into()
        ),
        add("/spec/initContainers", json!([container("mesh-init", 4)])),
        add("/spec/containers/0/env/-", setting(0)),
        add("/spec/containers/-", container("mesh-proxy", 24)),
        add(
            "/spec/volumes",
            json!(volumes.map(|name| json!({"name": name, "emptyDir": {}})))
        ),
        add("/spec/securityContext/fsGroup", json!(1337)),
    ])
}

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
