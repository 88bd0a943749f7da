//! Where `inject` lets the sidecar look for the webhook's key, and where it refuses.

use serde_json::{Value, json};

use crate::inject::{NEW_PORT, fixture, inject, try_inject};
use crate::support::{assert_contains, problems_in};

const DEFAULT_FOLDER: &str = "/tmp/k8s-webhook-server/serving-certs";

/// A webhook's manifests, with only what bears on its certificate.
#[derive(Clone)]
struct Shape {
    container: Value,
    volumes: Vec<Value>,
    objects: Vec<Value>,
    flags: Vec<&'static str>,
}

fn webhook(arguments: &str) -> Shape {
    let container = json!({
        "name": "server",
        "image": "localhost/server:1",
        "args": arguments.split_whitespace().collect::<Vec<_>>(),
        "ports": [{"name": "https", "containerPort": 9443}],
        "env": [],
        "volumeMounts": [],
    });
    Shape {
        container,
        volumes: Vec::new(),
        objects: Vec::new(),
        flags: Vec::new(),
    }
}

impl Shape {
    fn with(mut self, list: &str, item: Value) -> Self {
        self.container[list].as_array_mut().unwrap().push(item);
        self
    }

    fn volume(mut self, name: &str, folder: &str, mut volume: Value) -> Self {
        volume["name"] = name.into();
        self.volumes.push(volume);
        self.with("volumeMounts", json!({"name": name, "mountPath": folder}))
    }

    /// The volume and its Secret have the same name.
    fn mounts(self, name: &str, folder: &str) -> Self {
        self.volume(name, folder, json!({"secret": {"secretName": name}}))
    }

    fn object(mut self, kind: &str, name: &str, mut object: Value) -> Self {
        object["apiVersion"] = "v1".into();
        object["kind"] = kind.into();
        object["metadata"] = json!({"name": name, "namespace": "default"});
        self.objects.push(object);
        self
    }

    fn flags(mut self, flags: &'static str) -> Self {
        self.flags = flags.split(' ').collect();
        self
    }

    fn manifests(&self) -> String {
        let labels = json!({"app": "hook"});
        let pod = json!({"containers": [self.container], "volumes": self.volumes});
        let ports = json!([{"port": 443, "targetPort": "https"}]);
        let mut all = self.clone().object(
            "Service",
            "hook",
            json!({"spec": {"selector": labels, "ports": ports}}),
        );
        all.objects.push(json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "hook", "namespace": "default"},
            "spec": {
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        }));
        json!({"apiVersion": "v1", "kind": "List", "items": all.objects}).to_string()
    }

    fn outcome(&self) -> Result<(String, String), String> {
        let flags = [
            &["--service", "default/hook", "-o", "json", NEW_PORT],
            &self.flags[..],
        ]
        .concat();
        let (output, advice) = try_inject(self.manifests(), &flags)?;
        Ok((key_sources(&output), advice))
    }
}

/// The volumes that the sidecar searches, each with its file if one is named, and then its Secrets.
fn key_sources(output: &str) -> String {
    let list: Value = serde_json::from_str(output).unwrap();
    let mut objects = list["items"].as_array().unwrap().iter();
    let workload = objects
        .find(|object| object["kind"] == "Deployment")
        .unwrap();
    let sidecar = &workload["spec"]["template"]["spec"]["containers"][1];
    let mut sources = Vec::new();
    for argument in sidecar["args"].as_array().unwrap() {
        let argument = argument.as_str().unwrap();
        sources.extend(
            argument
                .strip_prefix("--tls-search-secret=")
                .map(String::from),
        );
        for mount in sidecar["volumeMounts"].as_array().unwrap() {
            let flag = format!("--tls-search={}", mount["mountPath"].as_str().unwrap());
            if let Some(file) = argument
                .strip_prefix(&flag)
                .filter(|file| !file.starts_with('-'))
            {
                sources.push(format!("{}{file}", mount["name"].as_str().unwrap()));
            }
        }
    }
    sources.join(" ")
}

fn optional(secret: &str) -> Value {
    json!({"secret": {"secretName": secret, "optional": true}})
}

fn variable(name: &str, value: &str) -> Value {
    json!({"name": name, "value": value})
}

/// Also that the plan names each source, since the sidecar becomes a reader of its keys.
fn assert_searched(cases: &[(Shape, &str)]) {
    let problems = problems_in(cases, |(shape, wanted)| {
        let outcome = shape.outcome();
        let is_right = outcome.as_ref().is_ok_and(|(sources, plan)| {
            let is_named =
                |source: &str| plan.contains(&format!(" {}", source.split('/').next().unwrap()));
            sources == wanted && sources.split(' ').all(is_named)
        });
        if is_right {
            Ok(())
        } else {
            Err(format!("{}: {outcome:?}, not {wanted}", shape.container))
        }
    });
    assert!(problems.is_empty(), "{problems}");
}

#[test]
fn the_sidecar_searches_each_volume_of_the_webhook_that_may_hold_a_key() {
    let scratch = || json!({"emptyDir": {}});
    let projected = json!({"projected": {"sources": [{"secret": {"name": "s"}}]}});
    let csi = json!({"csi": {"driver": "csi.cert-manager.io"}});
    let certificate = json!({"spec": {"secretName": "v"}});
    assert_searched(&[
        (webhook("").mounts("v", "/v"), "v"),
        (webhook("").mounts("v", "/v").mounts("w", "/w"), "v w"),
        (
            webhook("")
                .mounts("v", "/v")
                .volume("tmp", "/tmp", scratch()),
            "v",
        ),
        (webhook("").volume("v", "/v", projected), "v"),
        (webhook("").volume("v", "/v", csi), "v"),
        (webhook("").volume("v", DEFAULT_FOLDER, scratch()), "v"),
        (
            webhook("--cert-dir=/v/sub").volume("v", "/v", scratch()),
            "v",
        ),
        (webhook("--cert=/v/a").volume("v", "/v", optional("v")), "v"),
        (
            webhook("")
                .volume("v", "/v", optional("v"))
                .object("Certificate", "c", certificate),
            "v",
        ),
        (webhook("--tls-secret=v").mounts("v", "/v"), "v"),
        (
            webhook("")
                .mounts("v", "/v")
                .mounts("w", "/w")
                .flags("--tls-volume w"),
            "w",
        ),
        (
            webhook("").mounts("v", "/v").flags("--tls-keys a,b"),
            "v/a v/b",
        ),
    ]);
}

#[test]
fn a_secret_that_the_webhook_reads_through_the_api_is_read_so_too() {
    let namespace =
        json!({"name": "NS", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}});
    let from_ca = "--dynamic-serving-ca-secret-namespace=$(NS) --dynamic-serving-ca-secret-name=ca";
    let istiod = webhook("").with("env", variable("PILOT_CERT_PROVIDER", "istiod"));
    assert_searched(&[
        (
            webhook("").with("env", variable("WEBHOOK_SECRET_NAME", "s")),
            "default/s",
        ),
        (
            webhook("--tls-secret-name=s --tls-secret-namespace=far"),
            "far/s",
        ),
        (webhook("--caSecretName=ca --tlsSecretName=s"), "default/s"),
        (webhook(from_ca).with("env", namespace), "default/ca"),
        (
            istiod.volume("v", "/v", optional("cacerts")),
            "v default/istio-ca-secret",
        ),
        (
            webhook("").mounts("v", "/v").flags("--tls-secret s"),
            "default/s",
        ),
    ]);
}

#[test]
fn a_secret_that_only_root_may_read_is_mounted_a_second_time() {
    let private = json!({"secret": {"secretName": "v", "defaultMode": 0o400}});
    let manifests = webhook("").volume("v", "/v", private.clone()).manifests();
    let pod = crate::inject::pod(
        &manifests,
        &["--service=default/hook", NEW_PORT],
        "Deployment",
    );
    assert_eq!(pod["volumes"][0]["secret"], private["secret"]);
    assert_eq!(pod["volumes"][1]["secret"], json!({"secretName": "v"}));
    assert_eq!(
        pod["containers"][1]["volumeMounts"][0]["name"],
        pod["volumes"][1]["name"]
    );
}

#[test]
fn a_webhook_with_no_sign_of_a_key_is_refused() {
    for (shape, reason) in [
        (
            webhook("--cert=/image/a --key=/image/b"),
            "mounts no Secret",
        ),
        (
            webhook("--image-pull-secret=s --db-secret=s"),
            "mounts no Secret",
        ),
        (
            webhook("").volume("tmp", "/tmp", json!({"emptyDir": {}})),
            "mounts no Secret",
        ),
        (webhook("").volume("v", "/v", optional("v")), "is optional"),
    ] {
        assert_contains(
            shape.outcome().unwrap_err(),
            &[reason, "--tls-secret", "--tls-volume"],
        );
    }
}

#[test]
fn a_refusal_gives_way_to_the_flags_that_it_names() {
    let input = fixture("optional-secrets.yaml");
    let mut flags = vec![NEW_PORT, "--stage", "all", "-o", "json"];
    assert_contains(
        try_inject(&input, &flags).unwrap_err(),
        &["is optional", "--tls-keys"],
    );
    flags.extend(["--tls-volume", "external-dns-cert", "--tls-keys", "a,b"]);
    assert_eq!(
        key_sources(&inject(&input, &flags)),
        "external-dns-cert/a external-dns-cert/b"
    );
}
