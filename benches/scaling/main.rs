//! Ten times the input may cost at most fifteen times the CPU. Runs the built binary, and needs Linux.
//!
//! `cargo bench --bench scaling -- WORD` runs only the cases whose name holds that word. Those
//! of `check` need the tools that `scripts/install-tools` prints on `PATH`.

#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    clippy::print_stderr,
    reason = "a benchmark prints its figures, and stops at the first fault"
)]

mod cluster;

use std::convert::Infallible;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use serde_json::{Value, json};

const BINARY: &str = env!("CARGO_BIN_EXE_webhook-tap");
/// How many times the CPU may grow with ten times the input.
const BOUND: f64 = 15.0;
/// How often each size is run.
const ROUNDS: usize = 3;
const WEBHOOK: &str = include_str!("../../tests/samples/manifests/named-port.yaml");
const REVIEW: &str = include_str!("../../tests/samples/reviews/configmap-create.json");

/// A command, and a way to make its input at any size.
struct ScalingCase {
    name: &'static str,
    /// Run in a folder where the input is the file `input`, and stdin too.
    arguments: String,
    /// The smaller of the two sizes.
    size: usize,
    input: fn(usize) -> String,
}

fn cases(webhook: &str) -> Vec<ScalingCase> {
    let case = |name, arguments: &str, size, input| ScalingCase {
        name,
        arguments: arguments.into(),
        size,
        input,
    };
    let inject = "inject --image localhost/webhook-tap:1 -f input";
    let drill = "drill --no-cluster -f input";
    // A rate that a slow build keeps up with, so that both sizes use connections alike.
    let replay = format!("replay input --rate 300 --to {webhook}");
    vec![
        case("explain, errors in a log", "explain", 3000, errors),
        case("explain, errors on one line", "explain", 3000, |count| {
            errors(count).replace('\n', " ")
        }),
        case("inject, other objects", inject, 1000, |count| {
            let document = |number| format!("---\n{}", config_map(number));
            WEBHOOK.to_owned() + &(0..count).map(document).collect::<String>()
        }),
        case("inject, items of a List", inject, 500, list),
        case("inject, webhooks", inject, 20, |count| {
            let copy = |number| {
                let moved = WEBHOOK.replace(": hooks", &format!(": team-{number}"));
                moved.replace("policy", &format!("policy-{number}"))
            };
            (0..count).map(copy).collect()
        }),
        case("inject, webhooks in one namespace", inject, 20, |count| {
            let own_pods = WEBHOOK.replace(
                "podSelector: {}",
                "podSelector: {matchLabels: {app: policy}}",
            );
            let copy = |number| own_pods.replace("policy", &format!("policy-{number}"));
            (0..count).map(copy).collect()
        }),
        case(
            "check, selectors",
            "check",
            200,
            cluster::differing_in_selectors,
        ),
        case("check, groups", "check", 200, cluster::differing_in_groups),
        case("drill, sound webhooks", drill, 200, |count| {
            installs(count, "In")
        }),
        case(
            "drill, webhooks that all gate each other",
            drill,
            200,
            |count| installs(count, "NotIn"),
        ),
        case("replay, calls", &replay, 200, |count| capture(count, 1)),
        case("replay, keys in each object", &replay, 1000, |keys| {
            capture(10, keys)
        }),
    ]
}

fn errors(count: usize) -> String {
    let line = |number: usize| {
        format!(
            "E1225 09:14:03.120 dispatcher.go:214] failed calling webhook \"w{}.example.com\": failed to call webhook: \
             Post \"https://w.hooks.svc:443/v?timeout=10s\": context deadline exceeded\n",
            number / 10
        )
    };
    (0..count).map(line).collect()
}

/// Webhooks on pods, each in its own namespace. With `In` each gates a namespace that asks for it,
/// and with `NotIn` all but the system's.
fn installs(count: usize, operator: &str) -> String {
    let install = |number| {
        let name = format!("team-{number}");
        let (labels, metadata) = (
            json!({"app": name}),
            json!({"name": "hook", "namespace": name}),
        );
        let values = if operator == "In" {
            format!("{name}-apps")
        } else {
            "kube-system".into()
        };
        let entry = json!({
            "name": format!("{name}.example.com"),
            "clientConfig": {"service": metadata},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
            "namespaceSelector": {
                "matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": operator, "values": [values]}],
            },
            "objectSelector": {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": [name]}]},
        });
        let template =
            json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "hook"}]}});
        let objects = [
            json!({
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": "ValidatingWebhookConfiguration",
                "metadata": {"name": name},
                "webhooks": [entry],
            }),
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": labels}}),
            json!({
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": metadata,
                "spec": {"template": template},
            }),
        ];
        objects.map(|object| format!("---\n{object}\n")).concat()
    };
    (0..count).map(install).collect()
}

fn config_map(number: usize) -> String {
    format!(
        "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: c{number}\n  namespace: hooks\ndata:\n  colour: blue\n"
    )
}

fn list(count: usize) -> String {
    let own = WEBHOOK.split("---\n").filter(|text| text.contains("kind:"));
    let documents = own.map(String::from).chain((0..count).map(config_map));
    let item = |text: String| format!("- {}\n", text.trim_end().replace('\n', "\n  "));
    "apiVersion: v1\nkind: List\nitems:\n".to_owned() + &documents.map(item).collect::<String>()
}

fn capture(calls: usize, keys: usize) -> String {
    let mut review: Value = REVIEW.parse().expect("the sample is JSON");
    review["request"]["object"]["data"] = (0..keys).map(|key| (format!("k{key}"), "v")).collect();
    let call = json!({
        "time": "2026-12-25T08:17:55Z", "path": "/v", "latency_ms": 1, "redacted": false,
        "request": review, "answer": {"outcome": "allowed"},
    });
    "{\"webhook_tap_capture\":1}\n".to_owned() + &format!("{call}\n").repeat(calls)
}

async fn allow(request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    let body = request.into_body().collect().await.unwrap_or_default();
    let review: Value = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
    let response = json!({"uid": review["request"]["uid"], "allowed": true});
    let answer =
        json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response});
    let typed = Response::builder().header("content-type", "application/json");
    Ok(typed.body(answer.to_string().into()).unwrap_or_default())
}

/// Returns the URL of a webhook that allows everything.
async fn serve() -> Result<String> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let socket = TokioIo::new(socket);
            tokio::spawn(http1::Builder::new().serve_connection(socket, service_fn(allow)));
        }
    });
    Ok(url)
}

/// The user and system time of one run, in seconds, to a hundredth.
fn cpu_of_run(folder: &Path, arguments: &str) -> Result<f64> {
    let mut child = Command::new(BINARY)
        .args(arguments.split(' '))
        .current_dir(folder)
        .env("KUBECONFIG", folder.join("kubeconfig"))
        .stdin(std::fs::File::open(folder.join("input"))?)
        .stdout(Stdio::null())
        .stderr(std::fs::File::create(folder.join("stderr"))?)
        .spawn()?;
    // Its times can be read until it is reaped.
    let ended = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(Pid::from_child(&child)), ended)?;
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", child.id()))?;
    let stderr = std::fs::read_to_string(folder.join("stderr"))?;
    // 1 is for webhooks that are down, as those of `check` are, or that gate each other.
    let may_find_faults = arguments == "check" || arguments.starts_with("drill");
    let code = child.wait()?.code();
    ensure!(
        code == Some(0) || (may_find_faults && code == Some(1)),
        "{arguments}: {stderr}"
    );
    let (_, fields) = stat.rsplit_once(')').context("/proc has another layout")?;
    let ticks = fields.split_whitespace().skip(11).take(2);
    Ok(ticks.map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
}

/// The least of a few runs, since other work on the machine can only add to it.
fn cpu_at(case: &ScalingCase, size: usize) -> Result<f64> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("input"), (case.input)(size))?;
    let needs_cluster = case.arguments == "check";
    let _apiserver = if needs_cluster {
        Some(cluster::Apiserver::with_input(folder.path())?)
    } else {
        None
    };
    (0..ROUNDS).try_fold(f64::INFINITY, |least, _| {
        Ok(least.min(cpu_of_run(folder.path(), &case.arguments)?))
    })
}

fn main() -> Result<ExitCode> {
    let word = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let is_wanted = |case: &&ScalingCase| case.name.contains(word.as_deref().unwrap_or_default());
    let runtime = tokio::runtime::Runtime::new()?;
    let webhook = runtime.block_on(serve())?;
    let mut code = ExitCode::SUCCESS;
    println!("| Case | Size | CPU, s | At ten times the size | Ratio |\n|---|---|---|---|---|");
    for case in cases(&webhook).iter().filter(is_wanted) {
        let (small, large) = (cpu_at(case, case.size)?, cpu_at(case, case.size * 10)?);
        // The small run may have taken up to one more tick than the clock shows.
        let is_over = large > BOUND * (small + 0.01);
        println!(
            "| {} | {} | {small:.2} | {large:.2} | {:.1}{} |",
            case.name,
            case.size,
            large / small,
            if is_over { ", over the bound" } else { "" }
        );
        if is_over {
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}
