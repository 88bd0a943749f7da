//! The page and the spans.

use opentelemetry_proto::tonic::trace::v1::Span;
use serde_json::{Value, json};

use super::cluster::{TraceCluster, TraceOutput, add, allowed, denied, entry, pod, with};
use crate::real::browser::{Browser, MARKUP};
use crate::real::traces::Rotel;
use crate::support::assert_contains;
use crate::support::collector::{Collector, attribute, hex};
use crate::support::process::{Process, webhook_tap};
use crate::support::webhook::refusing_port;

const PASSWORD: &str = "correct-horse-battery";

/// Each outcome once, with markup wherever text can be chosen.
fn chain(closed_port: u16) -> TraceCluster {
    let cluster = TraceCluster::start();
    let sidecar = json!({
        "name": "proxy",
        "image": "proxy:7",
        "args": [MARKUP, "x".repeat(300)],
        "env": [{"name": "KEY", "value": PASSWORD}],
    });
    let inject = cluster.hook("inject", "pods", move |_| {
        add("/spec/containers/-", sidecar.clone())
    });
    let pin = cluster.hook("pin", "pods", |_| {
        with(
            add("/spec/nodeSelector", json!({MARKUP: "&lt;"})),
            json!({"warnings": [MARKUP]}),
        )
    });
    let unpin = cluster.hook("unpin", "pods", |_| {
        add("/spec/nodeSelector", json!({"zone": "a"}))
    });
    let dead = entry("dead", "pods", closed_port, "/");
    let never =
        json!({"matchConditions": [{"name": "never", "expression": "object.kind == '<b>no</b>'"}]});
    let mutating = vec![
        inject,
        pin,
        unpin,
        with(dead, json!({"failurePolicy": "Ignore"})),
        with(cluster.hook("picky", "pods", |_| allowed()), never),
        cluster.hook("other", "secrets", |_| allowed()),
    ];
    cluster.apiserver.register("mutating", "hooks", mutating);
    let deny = cluster.hook("deny", "pods", |_| denied(MARKUP));
    cluster
        .apiserver
        .register("validating", "hooks", vec![deny]);
    cluster
}

fn exported(
    cluster: &TraceCluster,
    objects: &[Value],
    flags: &str,
    variables: &[(&str, &str)],
) -> TraceOutput {
    let mut command = cluster.command(objects, &format!("--yes {flags}"));
    cluster.finish(command.envs(variables.iter().copied()))
}

#[test]
#[ignore = "needs kube-apiserver and Chromium: run scripts/test"]
fn the_page_shows_each_step_as_text_at_any_width_and_in_print() {
    let (_held, closed_port) = refusing_port();
    let cluster = chain(closed_port);
    let path = cluster.folder.path().join("trace.html");
    let mut named = pod();
    named["metadata"]["name"] = "<img src=x>".into();
    let flags = format!("--field /spec/nodeSelector --html {}", path.display());
    assert_eq!(cluster.trace(&named, &flags).code, 1);
    let url = format!("file://{}", path.display());
    let browser = Browser::open(&url);
    browser.shows("h2", &["CREATE Pod default/<img src=x>"]);
    browser.shows("img", &[]);

    // A page of an earlier run is replaced.
    assert_contains(&cluster.trace(&pod(), &flags).stdout, &["rejected"]);
    assert!(!std::fs::read_to_string(&path).unwrap().contains(PASSWORD));
    browser.post("/url", json!({"url": url}));
    browser.shows(".patched[open] .name b", &["pin", "unpin"]);
    browser.shows(".patched[open] ins", &["\"&lt;\"", "\"a\""]);
    // A sidecar's patch is folded to a line.
    browser.shows(".patched:not([open]) .name", &["defaults", "+ container "]);
    browser.shows(".patched del", &["\"&lt;\""]);
    browser.shows(".patched .warning", &[MARKUP]);
    browser.shows(
        ".failed .badge, .failed .message",
        &["failed open", "refused"],
    );
    browser.shows(".denied .message, .refusal", &[MARKUP, MARKUP]);
    browser.shows(".verdict.bad b", &["rejected"]);
    browser.shows(".step.unchecked .badge", &["failed open"]);
    browser.shows("header .dim", &["objects.yaml on https://127.0.0.1"]);
    browser.shows(
        "section > .change",
        &["pin.example.com", "unpin.example.com"],
    );
    browser.shows("img, script, pre *, ins *, del *", &[]);
    assert_contains(
        browser
            .evaluate("document.body.innerText")
            .as_str()
            .unwrap(),
        &["'<b>no</b>'"],
    );
    assert_eq!(
        browser.post("/se/log", json!({"type": "browser"})),
        json!([])
    );

    let emulate = |command: &str, params: Value| {
        browser.post(
            "/goog/cdp/execute",
            json!({"cmd": format!("Emulation.{command}"), "params": params}),
        )
    };
    let hidden = "[...document.querySelectorAll('.evidence')].filter((node) => !node.checkVisibility()).length";
    assert_ne!(browser.evaluate(hidden), 0);
    emulate("setEmulatedMedia", json!({"media": "print"}));
    assert_eq!(browser.evaluate(hidden), 0);
    let mut backgrounds = Vec::new();
    for (width, scheme) in [(420, "dark"), (1920, "light")] {
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        emulate(
            "setEmulatedMedia",
            json!({"media": "screen", "features": features}),
        );
        let screen =
            json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        emulate("setDeviceMetricsOverride", screen);
        let overflow =
            "document.documentElement.scrollWidth - document.documentElement.clientWidth";
        assert_eq!(browser.evaluate(overflow), 0, "at {width} px");
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor"));
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
}

#[test]
fn a_page_that_cannot_be_written_is_refused_before_the_cluster_is_asked() {
    let folder = tempfile::TempDir::new().unwrap();
    let manifest = folder.path().join("pod.json");
    std::fs::write(&manifest, pod().to_string()).unwrap();
    for (page, cause) in [
        ("pod.json", "something other than a trace's page"),
        (".", "it is a folder"),
        ("missing/page.html", "its folder does not exist"),
    ] {
        let mut command = webhook_tap();
        command.current_dir(&folder).env("KUBECONFIG", "absent");
        let mut process =
            Process::start(command.args(["trace", "-y", "-f", "pod.json", "--html", page]));
        assert_eq!(process.exit_code(), Some(2));
        assert_contains(process.stderr.text(), &["--html", page, cause]);
    }
    assert_eq!(
        std::fs::read_to_string(manifest).unwrap(),
        pod().to_string()
    );
}

#[test]
#[ignore = "needs kube-apiserver and rotel: run scripts/test"]
fn each_object_is_one_trace_with_a_span_for_each_step() {
    let (_held, closed_port) = refusing_port();
    let (cluster, collector) = (chain(closed_port), Collector::start());
    let endpoint = ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url);
    let off = exported(
        &cluster,
        &[pod()],
        "-o json",
        &[endpoint, ("OTEL_TRACES_SAMPLER", "always_off")],
    );
    assert_eq!(off.json()["objects"][0]["trace_id"], Value::Null);

    let found = exported(&cluster, &[pod(), pod()], "-o json", &[endpoint]).json();
    let mut spans = collector.spans();
    for object in found["objects"].as_array().unwrap() {
        let is_own = |span: &mut Span| object["trace_id"] == hex(&span.trace_id);
        let own: Vec<_> = spans.extract_if(.., is_own).collect();
        let (root, children) = own.split_first().unwrap();
        assert_eq!((&*root.name, root.parent_span_id.len()), ("CREATE Pod", 0));
        assert_eq!(
            attribute(&root.attributes, "webhook_tap.effect").unwrap(),
            "rejected"
        );
        let steps = object["steps"].as_array().unwrap().iter();
        let steps: Vec<_> = steps
            .filter(|step| step["for_other_kinds"] == false)
            .collect();
        assert_eq!(children.len(), steps.len());
        for (span, step) in children.iter().zip(steps) {
            assert_eq!(span.parent_span_id, root.span_id);
            assert!(span.end_time_unix_nano <= root.end_time_unix_nano);
            for (nanos, field) in [
                (
                    span.start_time_unix_nano - root.start_time_unix_nano,
                    "start_ms",
                ),
                (
                    span.end_time_unix_nano - span.start_time_unix_nano,
                    "took_ms",
                ),
            ] {
                let ms = step[field].as_f64().unwrap_or_default();
                assert!((nanos as f64 / 1e6 - ms).abs() < 0.001, "{field} of {step}");
            }
            for field in ["webhook", "configuration", "type", "outcome", "effect"] {
                let value = attribute(&span.attributes, &format!("webhook_tap.{field}"));
                assert_eq!(json!(value), step[field]);
            }
            let is_error = span.status.as_ref().is_some_and(|status| status.code == 2);
            assert_eq!(is_error, step["outcome"] == "failed", "{step}");
        }
        let all = format!("{own:?}");
        assert_contains(
            &all,
            &["add /spec/containers/1", "add /spec/nodeSelector/zone"],
        );
        assert!(!all.contains("proxy:7") && !all.contains(PASSWORD), "{all}");
    }
    assert_eq!(spans, [], "spans outside the chains");

    let rotel = Rotel::start();
    let url = format!("http://127.0.0.1:{}", rotel.grpc_port);
    let over_grpc = [(endpoint.0, &*url), ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")];
    let printed = exported(&cluster, &[pod()], "", &over_grpc).stdout;
    let dead = rotel.span("Name", "mutating dead.example.com");
    assert_eq!(dead["Status code"], "STATUS_CODE_ERROR");
    assert_eq!(dead["Parent ID"], rotel.span("Name", "CREATE Pod")["ID"]);
    assert_contains(&printed, &[&format!("trace ID {}", dead["Trace ID"])]);
}
