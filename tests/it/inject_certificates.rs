//! Where `inject` finds the webhook's certificate, and where it refuses to guess.

use serde_json::{Value, json};

use crate::inject::{fixture, inject, try_inject};
use crate::reload::serves;
use crate::support::apiserver::Apiserver;
use crate::support::node::IMAGE;
use crate::support::pki::{CA, SERVING};
use crate::support::process::run;
use crate::support::proxy::Builder;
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

    fn mounts_singly(mut self, name: &str, files: [(&str, &str); 2]) -> Self {
        self.volumes
            .push(json!({"name": name, "secret": {"secretName": name}}));
        files.iter().fold(self, |shape, (file, path)| {
            shape.with(
                "volumeMounts",
                json!({"name": name, "subPath": file, "mountPath": path}),
            )
        })
    }

    fn object(mut self, kind: &str, name: &str, mut object: Value) -> Self {
        object["apiVersion"] = "v1".into();
        object["kind"] = kind.into();
        object["metadata"] = json!({"name": name, "namespace": "default"});
        self.objects.push(object);
        self
    }

    fn secret(self, name: &str, keys: &str) -> Self {
        let data: Value = keys.split_whitespace().map(|key| (key, "eA==")).collect();
        self.object("Secret", name, json!({"data": data}))
    }

    fn certificate(self, secret: &str, host: &str) -> Self {
        let spec = json!({"secretName": secret, "dnsNames": [host]});
        self.object("Certificate", secret, json!({"spec": spec}))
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
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
        }));
        json!({"apiVersion": "v1", "kind": "List", "items": all.objects}).to_string()
    }

    fn outcome(&self) -> Result<(String, String), String> {
        let flags = [
            &["--service", "default/hook", "-o", "json"],
            &self.flags[..],
        ]
        .concat();
        let (output, advice) = try_inject(self.manifests(), &flags)?;
        Ok((served(&output), advice))
    }
}

/// `VOLUME CERT KEY`, or the Secret that the sidecar watches.
fn served(output: &str) -> String {
    let list: Value = serde_json::from_str(output).unwrap();
    let mut objects = list["items"].as_array().unwrap().iter();
    let pod = &objects
        .find(|object| object["kind"] == "Deployment")
        .unwrap()["spec"]["template"]["spec"];
    let sidecar = pod["initContainers"]
        .get(0)
        .unwrap_or(&pod["containers"][1]);
    let flag = |prefix: &str| {
        let mut arguments = sidecar["args"].as_array().unwrap().iter();
        arguments.find_map(|argument| argument.as_str()?.strip_prefix(prefix))
    };
    let file = |name: &str| flag(&format!("--tls-{name}=/var/run/webhook-tap/tls/")).unwrap();
    let volume = sidecar["volumeMounts"][0]["name"].as_str().unwrap();
    flag("--tls-secret=").map_or_else(
        || format!("{volume} {} {}", file("cert"), file("key")),
        Into::into,
    )
}

fn items(secret: &str, [certificate, key]: [&str; 2]) -> Value {
    json!({"name": secret, "items": [{"key": "tls.crt", "path": certificate}, {"key": "tls.key", "path": key}]})
}

fn optional(secret: &str) -> Value {
    json!({"secret": {"secretName": secret, "optional": true}})
}

fn assert_served(cases: &[(Shape, &str)]) {
    let problems = problems_in(cases, |(shape, wanted)| match shape.outcome() {
        Ok((served, _)) if served == *wanted => Ok(()),
        other => Err(format!("{}: {other:?}, not {wanted}", shape.container)),
    });
    assert!(problems.is_empty(), "{problems}");
}

#[test]
fn the_paths_that_a_webhook_is_given_are_followed() {
    let given = |arguments| webhook(arguments).mounts("v", "/v");
    let variable = |name, value| json!({"name": name, "value": value});
    let from_map =
        json!({"name": "D", "valueFrom": {"configMapKeyRef": {"name": "m", "key": "d"}}});
    assert_served(&[
        (given("--tls-cert /v/a --tls-key /v//b"), "v a b"),
        (given("--cert=/v/old --cert=/v/a --key=/v/b"), "v a b"),
        (
            given("--tls-cert=/v/a --api-key=/v/x --tls-key=/v/b"),
            "v a b",
        ),
        (
            given("--db-cert=/v/x --db-key=/v/y --tlsCertFile=/v/a --tlsKeyFile=/v/b"),
            "v a b",
        ),
        (
            given("--cert=/v/x --key=/v/y --webhook-cert=/v/a --webhook-key=/v/b"),
            "v a b",
        ),
        (
            given("--cert-dir=/v/sub --cert-name=a.pem --key-name=b.pem"),
            "v sub/a.pem sub/b.pem",
        ),
        (
            given("--webhook-cert-path=/v --webhook-cert-name=a.crt --webhook-cert-key=b.key"),
            "v a.crt b.key",
        ),
        (
            given("--cert-dir=/v").secret("v", "ca.crt server.crt server.key"),
            "v server.crt server.key",
        ),
        (
            given("--cert=$(D)/a --key=${D}/b").with("env", variable("D", "/v/sub")),
            "v sub/a sub/b",
        ),
        (
            given("--cert=$(D)/a --key=$(D)/b")
                .with("env", from_map)
                .object("ConfigMap", "m", json!({"data": {"d": "/v"}})),
            "v a b",
        ),
        (
            given("")
                .with("env", variable("HOOK_TLS_CERT_FILE", "/v/a"))
                .with("env", variable("HOOK_TLS_KEY_FILE", "/v/b"))
                .with("env", variable("SSL_CERT_FILE", "/v/trusted.pem")),
            "v a b",
        ),
        (
            webhook("--cert=/x.pem --key=/y.pem")
                .mounts_singly("v", [("a", "/x.pem"), ("b", "/y.pem")]),
            "v a b",
        ),
        (
            webhook("--cert=/v/a --key=/v/b").volume("v", "/v", optional("v")),
            "v a b",
        ),
    ]);
}

#[test]
fn a_folder_that_the_program_has_built_in_needs_no_flag() {
    let in_default = |file| format!("{DEFAULT_FOLDER}/{file}");
    let (certificate, key) = (in_default("tls.crt"), in_default("tls.key"));
    assert_served(&[
        (
            webhook("")
                .mounts("v", DEFAULT_FOLDER)
                .mounts("other-tls", "/o"),
            "v tls.crt tls.key",
        ),
        (
            webhook("").volume("v", "/tmp/k8s-webhook-server", json!({"emptyDir": {}})),
            "v serving-certs/tls.crt serving-certs/tls.key",
        ),
        (
            webhook("--webhook-cert-file=a.crt --webhook-key-file=a.key")
                .mounts("v", DEFAULT_FOLDER),
            "v a.crt a.key",
        ),
        (
            webhook("").mounts_singly("v", [("a", &certificate), ("b", &key)]),
            "v a b",
        ),
        (
            webhook("--operation=webhook")
                .mounts("cert", "/certs")
                .secret("cert", ""),
            "cert tls.crt tls.key",
        ),
    ]);
}

#[test]
fn the_objects_can_say_what_a_volume_holds() {
    let mounted = || webhook("").mounts("v", "/v");
    let projected = json!({"projected": {"sources": [{"secret": items("s", ["a", "b"])}, {"configMap": {"name": "m"}}]}});
    let attributes = json!({"csi.cert-manager.io/privatekey-file": "b"});
    let csi = json!({"csi": {"driver": "csi.cert-manager.io", "volumeAttributes": attributes}});
    assert_served(&[
        (
            mounted().object("Secret", "v", json!({"type": "kubernetes.io/tls"})),
            "v tls.crt tls.key",
        ),
        (
            mounted().secret("v", "caCert.pem caKey.pem myCert.pem myKey.pem"),
            "v myCert.pem myKey.pem",
        ),
        (
            mounted()
                .certificate("v", "hook.default.svc")
                .mounts("webhook-tls", "/w")
                .certificate("webhook-tls", "example.com"),
            "v tls.crt tls.key",
        ),
        (
            webhook("")
                .volume("v", "/v", optional("v"))
                .certificate("v", "hook.default.svc"),
            "v tls.crt tls.key",
        ),
        (webhook("").volume("v", "/v", projected), "v a b"),
        (webhook("").volume("v", "/v", csi), "v tls.crt b"),
        (
            webhook("").mounts_singly("v", [("a.crt", "/x"), ("a.key", "/y")]),
            "v a.crt a.key",
        ),
        (
            webhook("").mounts("tls", "/v").flags("--tls-keys a,b"),
            "tls a b",
        ),
    ]);
}

#[test]
fn a_secret_that_is_filled_later_is_watched() {
    let named = json!({"name": "WEBHOOK_SECRET_NAME", "value": "hook-certs"});
    assert_served(&[
        (
            webhook("--cert-dir=/v").mounts("v", "/v").secret("v", ""),
            "default/v",
        ),
        (
            webhook("").mounts("tls", "/v").secret("tls", ""),
            "default/tls",
        ),
        (webhook("").with("env", named), "default/hook-certs"),
        (
            webhook("--tls-secret-name=s --tls-secret-namespace=far"),
            "far/s",
        ),
        (
            webhook("--tls-secret=s").volume("tls", "/v", optional("own")),
            "default/s",
        ),
    ]);
}

#[test]
fn what_the_input_does_not_establish_is_refused() {
    let given = |arguments| webhook(arguments).mounts("tls", "/v");
    let vault = json!({"csi": {"driver": "secrets-store.csi.k8s.io"}});
    let projected = json!({"projected": {"sources": [{"secret": {"name": "s"}}]}});
    let mut spare = json!({"secret": items("s", ["tls.crt", "tls.key"])});
    spare["secret"]["optional"] = true.into();
    let unnamed = "which files in the volume tls";
    let cases = [
        (given(""), unnamed),
        (
            given("--tls-cert=/v/a.pem").secret("tls", "a.pem tls.crt tls.key"),
            unnamed,
        ),
        (given("--cert-dir=/v"), unnamed),
        (given("").flags("--tls-volume tls"), unnamed),
        (
            given("").secret("tls", "a.crt a.key b.crt b.key"),
            "it has a.crt, a.key, b.crt",
        ),
        (webhook("").volume("tls", "/v", projected), unnamed),
        (webhook("").volume("tls", "/v", vault), unnamed),
        (
            webhook("--cert-dir=/v").volume("tls", "/v", json!({"emptyDir": {}})),
            unnamed,
        ),
        (
            webhook("--cert-name=a.pem").mounts("tls", DEFAULT_FOLDER),
            unnamed,
        ),
        (webhook("").volume("tls", "/v", spare), "is optional"),
        (
            webhook("").volume("tmp", "/tmp", json!({"emptyDir": {}})),
            "found no serving",
        ),
        (
            given("").certificate("tls", "example.com"),
            "found no serving",
        ),
        (
            given("--cert=/v/$(POD)/a --key=/v/$(POD)/b"),
            "set at run time",
        ),
        (
            given("--cert=/image/a --key=/image/b").secret("tls", "tls.crt tls.key"),
            "in no volume",
        ),
        (
            webhook("--cert-dir=/image").mounts("tls", DEFAULT_FOLDER),
            "in no volume",
        ),
        (
            given("--cert=/v/a --key=/v/b").mounts("w", DEFAULT_FOLDER),
            "could both",
        ),
        (
            given("--tls-cert=/v/a --tls-key=/w/b").mounts("w", "/w"),
            "mounts only one",
        ),
        (
            given("--a-cert=/v/a --a-key=/v/b --b-cert=/v/c --b-key=/v/d"),
            "could both",
        ),
        (
            given("")
                .mounts("other-tls", "/w")
                .secret("other-tls", "tls.crt tls.key"),
            "could both",
        ),
        (
            given("")
                .secret("tls", "tls.crt tls.key")
                .flags("--tls-keys tls.cert,tls.key"),
            "no file tls.cert",
        ),
    ];
    let problems = problems_in(&cases, |(shape, reason)| match shape.outcome() {
        Err(message) if message.contains(reason) && message.contains("--tls-keys") => Ok(()),
        other => Err(format!("{}: {other:?}, not {reason}", shape.container)),
    });
    assert!(problems.is_empty(), "{problems}");
}

#[test]
fn a_refusal_gives_way_to_the_flags_that_it_names() {
    for (name, reason, flags, wanted) in [
        (
            "unnamed-keys.yaml",
            "kubectl describe secret sizer-tls-certs",
            "--tls-keys a,b",
            "tls-certs a b",
        ),
        (
            "optional-secrets.yaml",
            "is optional",
            "--tls-volume external-dns-cert --tls-keys a,b",
            "external-dns-cert a b",
        ),
    ] {
        let mut all = vec!["--stage", "all", "-o", "json"];
        assert_contains(
            try_inject(fixture(name), &all).unwrap_err(),
            &[reason, "--tls-keys"],
        );
        all.extend(flags.split(' '));
        assert_eq!(served(&inject(&fixture(name), &all)), wanted);
    }
}

#[test]
fn what_may_keep_the_sidecar_out_gets_a_warning() {
    let advice = |shape: Shape| shape.outcome().unwrap().1;
    let files = "--cert=/v/a --key=/v/b";
    let written = webhook(files).volume("v", "/v", json!({"emptyDir": {}}));
    assert_contains(advice(written), &["may read b", "--run-as-user"]);
    let mutual = webhook(&format!("{files} --client-ca-name=ca.crt")).mounts("v", "/v");
    assert_contains(advice(mutual), &["--client-ca-name", "client certificate"]);
    let spare = webhook(files).volume("v", "/v", optional("v"));
    assert_contains(advice(spare), &["serves no call until it exists"]);
    let plain = advice(webhook(files).mounts("v", "/v"));
    assert!(!plain.contains("--run-as-user") && !plain.contains("client certificate"));
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_live_secret_gives_its_own_names() {
    let apiserver = Apiserver::start(&[]);
    let entries = json!({"ca.pem": CA.chain, "ca-private.pem": CA.key, "public.pem": SERVING.chain, "private.pem": SERVING.key});
    let projected = json!({"projected": {"sources": [{"secret": {"name": "s"}}]}});
    let shape = webhook("").volume("tls", "/v", projected);
    let shape = shape.secret("s", "caCert.pem caKey.pem serverCert.pem serverKey.pem");
    let shape = shape.object("Secret", "odd", json!({"stringData": entries}));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, shape.manifests()).unwrap();
    run(apiserver.kubectl("apply -f").arg(file.path()));

    let arguments = format!("inject --service default/hook -o json --image {IMAGE}");
    let output = apiserver.webhook_tap(&arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let output = String::from_utf8(output.stdout).unwrap();
    assert_eq!(served(&output), "tls serverCert.pem serverKey.pem");

    let proxy = Builder::bare("https://127.0.0.1:1")
        .args(&["--tls-secret", "default/odd"])
        .env("KUBECONFIG", apiserver.kubeconfig().to_str().unwrap())
        .start();
    assert!(serves(&proxy, &SERVING));
}
