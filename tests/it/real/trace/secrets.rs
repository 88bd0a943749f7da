//! Secrets are planted in random places of objects, and webhooks move, rewrite and quote them. None
//! is in what a trace puts out, nor in the apiserver's log or its audit log.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::cluster::{TraceCluster, add, allowed, config_map, denied, pod, with};
use crate::planted_secrets::in_free_text;
use crate::secrets::{leaks, secret_from};
use crate::support::apiserver::Apiserver;
use crate::support::assert_contains;
use crate::support::collector::Collector;

/// The environment variable that sets how many files are traced.
const ROUNDS_VARIABLE: &str = "WEBHOOK_TAP_PLANTED_TRACES";
const DEFAULT_ROUNDS: u64 = 3;
/// Every request with its answer's message, and our own objects in full.
const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
rules:
- {level: RequestResponse, resources: [{group: admissionregistration.k8s.io}]}
- {level: Metadata}";

/// The maker of objects with secrets in them, which remembers each secret.
struct Planter {
    random: fastrand::Rng,
    /// Those in values, which nothing may show.
    in_values: Vec<String>,
    /// Those in keys and names, which a trace shows to its user, and no log may.
    in_names: Vec<String>,
}

impl Planter {
    /// A new secret, alone or in the text of some configuration.
    fn value(&mut self) -> String {
        let secret = secret_from(&mut self.random);
        self.in_values.push(secret.clone());
        match self.random.u8(..4) {
            0 => secret,
            1 => format!("{}&\"<\n{}", &secret[..12], &secret[12..]),
            _ => in_free_text(&secret, &mut self.random),
        }
    }

    fn name(&mut self) -> String {
        let secret = format!("k{}", secret_from(&mut self.random).to_lowercase());
        self.in_names.push(secret.clone());
        secret
    }

    fn map(&mut self) -> Value {
        json!({"text": self.value(), self.name(): self.value()})
    }

    /// Maps and lists of a random shape.
    fn tree(&mut self, depth: u8) -> Value {
        match self.random.u8(..3) {
            _ if depth == 0 => self.value().into(),
            0 => json!([self.tree(depth - 1), self.value()]),
            1 => json!({self.name(): self.tree(depth - 1)}),
            _ => json!({"text": self.value(), "deeper": self.tree(depth - 1)}),
        }
    }

    /// A file of objects. They have the same names in each round, so later rounds are updates.
    fn objects(&mut self) -> Vec<Value> {
        let password = secret_from(&mut self.random);
        self.in_values.push(password.clone());
        let header = json!({"name": "X-Any", "value": self.value()});
        let mut pod = pod();
        pod["spec"]["containers"][0] = json!({
            "name": "app",
            // Only the Secret beside it tells that this is no ordinary tag.
            "image": format!("{}/app:{password}", self.name()),
            "command": ["sh", "-c", self.value()],
            "args": [self.value(), "--token", self.value()],
            "env": [{"name": self.name(), "value": self.value()}],
            "readinessProbe": {"httpGet": {"port": 80, "httpHeaders": [header]}},
        });
        let data = with(self.map(), json!({"password": password}));
        let mut objects = vec![
            pod,
            config_map(self.map()),
            json!({"apiVersion": "v1", "kind": "Secret", "stringData": data}),
            json!({"apiVersion": "example.com/v1", "kind": "Knob", "spec": {"a": self.tree(4)}}),
        ];
        for object in &mut objects {
            let labels = json!({self.name(): self.name()});
            object["metadata"] = json!({"name": "a", "labels": labels, "annotations": self.map()});
        }
        objects
    }
}

/// The part of an object that holds its data.
fn content(object: &Value) -> &Value {
    object.get("spec").unwrap_or(&object["data"])
}

/// The value as Go's JSON encoder writes it.
fn as_go_writes(value: &Value) -> String {
    let text = value.to_string();
    text.replace('&', r"\u0026").replace('<', r"\u003c")
}

/// Webhooks for every kind that copy, rewrite and quote the object's values, and add `injected`.
fn register_webhooks(cluster: &TraceCluster, injected: [String; 3]) {
    let resources = ["pods", "configmaps", "secrets", "knobs"];
    let rule = json!({
        "operations": ["*"], "apiGroups": ["*"], "apiVersions": ["v1"], "resources": resources,
    });
    let hook = |name, behaviour: fn(&Value) -> Value| {
        let entry = cluster.hook(name, "", move |request| match request["name"].as_str() {
            Some("a") if request["dryRun"] == true => behaviour(&request["object"]),
            _ => allowed(),
        });
        with(entry, json!({"rules": [rule]}))
    };
    let [flag, url, variable] = injected;
    let sidecar = json!({
        "name": "proxy",
        "image": "proxy:1",
        "args": ["serve", "--db-password", flag, format!("--to=redis://app:{url}@cache")],
        "env": [{"name": "KEY", "value": variable}],
    });
    let mutating = vec![
        hook("copy", |object| {
            add(
                "/metadata/annotations/copy",
                as_go_writes(content(object)).into(),
            )
        }),
        hook("encode", |object| {
            let text = object["metadata"]["annotations"]["text"].as_str().unwrap();
            add(
                "/metadata/annotations/text",
                BASE64_STANDARD.encode(text).into(),
            )
        }),
        cluster.hook("mirror", "pods", |request| {
            let image = request["object"]["spec"]["containers"][0]["image"].as_str();
            add(
                "/spec/containers/0/image",
                format!("mirror/{}", image.unwrap()).into(),
            )
        }),
        cluster.hook("inject", "pods", move |_| {
            add("/spec/containers/-", sidecar.clone())
        }),
    ];
    cluster.apiserver.register("mutating", "hooks", mutating);
    let validating = vec![
        hook(
            "quote",
            |object| json!({"allowed": true, "warnings": [as_go_writes(content(object))]}),
        ),
        // A refused object takes other dry runs, and has no result to compare with.
        cluster.hook("deny", "pods", |_| denied("no")),
    ];
    cluster
        .apiserver
        .register("validating", "hooks", validating);
}

fn assert_has_none(what: &str, output: &str, secrets: &[String]) {
    let secrets: Vec<_> = secrets.iter().map(String::as_str).collect();
    if let Some(&index) = leaks(output, &secrets).first() {
        let mut lines = output.lines();
        let line = lines.find(|line| line.contains(&secrets[index][..12]));
        panic!("{what} has {}: {line:?}", secrets[index]);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn no_output_and_no_log_of_the_apiserver_has_a_secret_wherever_it_is() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    std::fs::write(path("policy"), AUDIT_POLICY).unwrap();
    let cluster = TraceCluster::on(Apiserver::start(&[
        &format!("--audit-policy-file={}", path("policy")),
        &format!("--audit-log-path={}", path("audit")),
    ]));
    cluster.define_knobs();
    let mut random = fastrand::Rng::with_seed(0);
    let injected = [(); 3].map(|()| secret_from(&mut random));
    let mut planter = Planter {
        random,
        in_values: injected.to_vec(),
        in_names: Vec::new(),
    };
    register_webhooks(&cluster, injected);
    let collector = Collector::start();

    let rounds = std::env::var(ROUNDS_VARIABLE).map_or(DEFAULT_ROUNDS, |n| n.parse().unwrap());
    for round in 0..rounds {
        let objects = planter.objects();
        let field = ["/spec", "/data", "/metadata"][round as usize % 3];
        let format = ["json", "text"][round as usize % 2];
        let flags = format!("-y -vv -o {format} --field {field} --html {}", path("page"));
        let mut command = cluster.command(&objects, &flags);
        let traced = cluster.finish(command.env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url));
        if format == "json" {
            traced.assert_adds_up();
            let expected = "built-in patched, copy patched, encode patched, mirror patched, \
                inject patched, quote allowed, deny denied";
            assert_eq!(traced.steps(0).join(", "), expected);
            assert_contains(&traced.stdout, &["proxy:1", "serve", "--db-password"]);
        }
        let spans = format!("{:?}", collector.spans());
        assert_contains(&spans, &["quote.example.com"]);
        for (what, output) in [
            ("stdout", traced.stdout),
            ("stderr", traced.stderr),
            ("the page", std::fs::read_to_string(path("page")).unwrap()),
            ("a span", spans),
        ] {
            assert_has_none(what, &output, &planter.in_values);
        }
        objects[1..].iter().for_each(|object| cluster.apply(object));
    }

    let secrets = [planter.in_values, planter.in_names].concat();
    let log = cluster
        .apiserver
        .kubeconfig()
        .with_file_name("apiserver.log");
    // The search is slow, and no spelling of a secret is a long number.
    let numbers = regex::Regex::new("[0-9]{12,16}\\.").unwrap();
    for log in [log, path("audit").into()] {
        let text = std::fs::read_to_string(&log).unwrap();
        assert_contains(&text, &["no such key: tap="]);
        let text = numbers.replace_all(&text, "");
        assert_has_none(&log.display().to_string(), &text, &secrets);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_apiservers_own_message_loses_escaped_values_and_harmless_text_stays_whole() {
    let cluster = TraceCluster::start();
    let folder = "/var/run/secrets/eks.amazonaws.com/serviceaccount";
    let identity = cluster.hook("identity", "pods", move |_| {
        let env = json!([{"name": "TOKEN_FILE", "value": format!("{folder}/token")}]);
        let sidecar = json!({"name": "b", "image": "b", "env": env, "workingDir": folder});
        add("/spec/containers/-", sidecar)
    });
    cluster
        .apiserver
        .register("mutating", "hooks", vec![identity]);
    let job = |value: &str| {
        let mut spec = with(pod()["spec"].clone(), json!({"restartPolicy": "Never"}));
        spec["containers"][0]["env"] = json!([{"name": "A", "value": value}]);
        json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "once"},
            "spec": {"template": {"spec": spec}},
        })
    };
    cluster.apply(&job("old&\"quokka\"\n<walrus>"));
    // The text cuts a long value short.
    for (flags, shown) in [("--full", &folder[..20]), ("-o json", folder)] {
        let traced = cluster.trace(&job("new&\"quokka\"\n<walrus>"), flags);
        assert_contains(&traced.stdout, &["immutable", shown]);
        for part in ["quokka", "walrus", "serviceaccount/token"] {
            assert!(!traced.stdout.contains(part), "{}", traced.stdout);
        }
    }
}
