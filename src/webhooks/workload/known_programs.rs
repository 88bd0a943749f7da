//! What well-known webhook servers have built in, and their manifests therefore do not say.
//!
//! A wrong match does no harm: the new pod then never becomes ready, and the old ones keep serving.

use serde_json::json;

use super::WebhookWorkload;

/// A webhook server whose defaults were read from its source.
pub struct KnownProgram {
    /// Any of these in the workload's name, its labels or the container marks the program. Images
    /// are often mirrored under other names, so most are flags and variables.
    marks: &'static [&'static str],
    /// The port that it listens on unless it is told another.
    pub default_port: u16,
    /// The flag or variable that tells it another.
    pub listener: &'static str,
    /// The Secret that it reads through the API for its key, or for its CA.
    pub secret: Option<&'static str>,
    /// A flag whose name suggests a check of client certificates, and which is none.
    pub not_a_client_check: Option<&'static str>,
    /// Whether it writes a NetworkPolicy that admits only the port that it listens on. Moving it
    /// would then cut off its old pods too.
    pub guards_own_port: bool,
}

const fn program(
    marks: &'static [&'static str],
    default_port: u16,
    listener: &'static str,
) -> KnownProgram {
    KnownProgram {
        marks,
        default_port,
        listener,
        secret: None,
        not_a_client_check: None,
        guards_own_port: false,
    }
}

static PROGRAMS: [KnownProgram; 11] = [
    // Gatekeeper.
    program(&["--operation=webhook"], 443, "--port={port}"),
    // cert-manager.
    program(
        &["--dynamic-serving-ca-secret-name"],
        6443,
        "--secure-port={port}",
    ),
    KnownProgram {
        secret: Some("istio-ca-secret"),
        ..program(
            &["PILOT_CERT_PROVIDER", "istiod"],
            15017,
            "--httpsAddr=:{port}",
        )
    },
    KnownProgram {
        secret: Some("webhook-certs"),
        ..program(
            &["knative-serving", "knative.dev/serving"],
            8443,
            "WEBHOOK_PORT={port}",
        )
    },
    // The Vertical Pod Autoscaler, which copies that file into its own `caBundle`.
    KnownProgram {
        not_a_client_check: Some("--client-ca-file"),
        ..program(
            &["vpa-admission-controller", "vertical-pod-autoscaler"],
            8000,
            "--port={port}",
        )
    },
    KnownProgram {
        guards_own_port: true,
        ..program(&["opentelemetry-operator"], 9443, "--webhook-port={port}")
    },
    program(
        &["aws-load-balancer-controller"],
        9443,
        "--webhook-bind-port={port}",
    ),
    program(&["keda-admission"], 9443, "--port={port}"),
    program(
        &["linkerd-proxy-injector", "linkerd-sp-validator"],
        8443,
        "-addr=:{port}",
    ),
    // Amazon's EKS Pod Identity Webhook.
    program(
        &["pod-identity-webhook", "--annotation-prefix=eks."],
        443,
        "--port={port}",
    ),
    // prometheus-operator's admission webhook, and other servers of Prometheus's toolkit.
    program(
        &["--web.cert-file", "--web.enable-tls"],
        8443,
        "--web.listen-address=:{port}",
    ),
];

impl WebhookWorkload {
    pub fn known_program(&self) -> Option<&'static KnownProgram> {
        let (metadata, container) = (&self.object["metadata"], &self.container);
        let flags_and_variables: Vec<&str> = self.settings().iter().map(|one| one.name).collect();
        let description = json!([
            metadata["name"],
            metadata["labels"],
            container["image"],
            container["command"],
            container["args"],
            flags_and_variables,
        ])
        .to_string();
        let is_marked =
            |program: &&KnownProgram| program.marks.iter().any(|mark| description.contains(mark));
        PROGRAMS.iter().find(is_marked)
    }
}
