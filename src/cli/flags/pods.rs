//! The flags for containers and pods of ours.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;

use crate::pods::spec::{ContainerResources, OtlpExport, PodSettings};

/// The image that a release was built with, and is published with.
pub fn default_image() -> Option<String> {
    let image = option_env!("WEBHOOK_TAP_DEFAULT_IMAGE")?.trim();
    if image.is_empty() {
        None
    } else {
        Some(image.into())
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "The pods")]
pub struct PlacementFlags {
    /// The webhook-tap image [default: the one that `version` names]
    #[arg(long, value_name = "REF", env = "WEBHOOK_TAP_IMAGE")]
    image: Option<String>,
    /// With no image, a binary is uploaded into this stock one [default: busybox, pinned by digest]
    #[arg(long, value_name = "REF", conflicts_with = "image")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    base_image: Option<String>,
    /// The Linux binary to upload [default: this one, or the one shipped beside it]
    #[arg(long, value_name = "FILE", conflicts_with = "image")]
    binary: Option<PathBuf>,
    /// Where to run them [default: the webhook's namespace]
    #[arg(long, short)]
    pub namespace: Option<String>,
    /// A pull secret in that namespace; repeatable
    #[arg(long, value_name = "NAME")]
    pull_secret: Vec<String>,
    /// A taint to tolerate: KEY[=VALUE][:EFFECT], or * for all; repeatable
    #[arg(long, value_name = "TAINT")]
    toleration: Vec<String>,
    /// Their user; 0 leaves that to the image or to OpenShift [default: 65532]
    #[arg(long, value_name = "UID")]
    run_as_user: Option<u32>,
    #[command(flatten)]
    resources: ResourceFlags,
}

impl PlacementFlags {}

impl From<PlacementFlags> for PodSettings {
    fn from(flags: PlacementFlags) -> Self {
        Self {
            image: flags.image.or_else(default_image),
            base_image: flags.base_image,
            binary: flags.binary,
            upload: None,
            namespace: flags.namespace,
            pull_secrets: flags.pull_secret,
            tolerations: flags.toleration,
            run_as_user: flags.run_as_user,
            resources: flags.resources.into(),
        }
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "The container's resources")]
pub struct ResourceFlags {
    #[arg(long, value_name = "QUANTITY", default_value = "10m", value_parser = quantity)]
    cpu_request: String,
    /// [default: none, since throttling would add to every call]
    #[arg(long, value_name = "QUANTITY", value_parser = quantity)]
    cpu_limit: Option<String>,
    #[arg(long, value_name = "QUANTITY", default_value = "32Mi", value_parser = quantity)]
    memory_request: String,
    #[arg(long, value_name = "QUANTITY", default_value = "256Mi", value_parser = quantity)]
    memory_limit: String,
}

impl From<ResourceFlags> for ContainerResources {
    fn from(flags: ResourceFlags) -> Self {
        Self {
            cpu_request: flags.cpu_request,
            cpu_limit: flags.cpu_limit,
            memory_request: flags.memory_request,
            memory_limit: flags.memory_limit,
        }
    }
}

fn quantity(text: &str) -> Result<String, String> {
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let is_valid = number.parse::<f64>().is_ok()
        && ["", "m", "k", "M", "G", "T", "Ki", "Mi", "Gi", "Ti"].contains(&unit);
    if is_valid {
        Ok(text.into())
    } else {
        Err("give a Kubernetes quantity, such as 50m or 128Mi".into())
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "OTLP export from the pods")]
pub struct OtlpFlags {
    /// The collector, as the pods reach it
    #[arg(long, value_name = "URL")]
    otlp_endpoint: Option<String>,
    /// Its protocol [default: http/protobuf]
    #[arg(long, value_name = "PROTOCOL", requires = "otlp_endpoint")]
    #[arg(value_parser = ["grpc", "http/protobuf"])]
    otlp_protocol: Option<String>,
    /// Its CA, in the pods' namespace: [configmap/|secret/]NAME[:KEY] [default key: ca.crt]
    #[arg(long, value_name = "SOURCE", requires = "otlp_endpoint")]
    otlp_ca: Option<String>,
    /// A Secret in the pods' namespace that holds NAME=VALUE,… headers: NAME[:KEY] [default key: headers]
    #[arg(long, value_name = "SECRET", requires = "otlp_endpoint")]
    otlp_headers_secret: Option<String>,
}

impl From<OtlpFlags> for OtlpExport {
    fn from(flags: OtlpFlags) -> Self {
        Self {
            endpoint: flags.otlp_endpoint,
            protocol: flags.otlp_protocol,
            ca: flags.otlp_ca,
            headers_secret: flags.otlp_headers_secret,
        }
    }
}
