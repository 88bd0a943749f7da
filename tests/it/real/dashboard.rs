//! Every query of the Grafana dashboard, put to a real Prometheus that scrapes real proxies.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::process::Command;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::http::{Client, get_plain, post};
use crate::support::pki::{self, CA, SERVING};
use crate::support::process::{Process, run};
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, Webhook, allow};
use crate::support::{PATIENCE, free_ports, in_repository, loopback, poll, sample};

/// Each series as the values of its labels, in the order of their names, and its number.
type Series = BTreeMap<String, f64>;
/// The series that a query must give, each with the range of its value.
type ExpectedSeries<'a> = &'a [(&'a str, RangeInclusive<f64>)];

const ZERO: RangeInclusive<f64> = 0.0..=0.0;
const ONE: RangeInclusive<f64> = 1.0..=1.0;
const TWO: RangeInclusive<f64> = 2.0..=2.0;
const POSITIVE: RangeInclusive<f64> = f64::MIN_POSITIVE..=f64::MAX;
/// Shown as "unknown" in a tile.
const NOTHING: ExpectedSeries = &[];

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// A running Prometheus that scrapes the proxies.
struct Prometheus {
    port: u16,
    started: i64,
    _process: Process,
    _folder: TempDir,
}

impl Prometheus {
    /// With the chart's alerts, and the labels that a ServiceMonitor gives.
    fn scraping(pods: &[(&str, &Proxy)]) -> Self {
        let target = |(pod, proxy): &(&str, &Proxy)| {
            let labels = json!({"namespace": "shop", "pod": pod, "instance": "ip"});
            json!({"targets": [loopback(proxy.admin_port)], "labels": labels})
        };
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [in_repository("manifests/chart/files/alerts.yaml")],
            "scrape_configs": [{"job_name": "tap", "static_configs": pods.iter().map(target).collect::<Value>()}],
        });
        let (folder, port, started) = (TempDir::new().unwrap(), free_ports(1), now());
        std::fs::write(folder.path().join("config.yaml"), config.to_string()).unwrap();
        let process = Process::start(
            Command::new("prometheus")
                .current_dir(folder.path())
                .args(["--config.file=config.yaml", "--storage.tsdb.path=data"])
                .arg(format!("--web.listen-address={}", loopback(port))),
        );
        process.stderr.wait_for("Server is ready");
        Self {
            port,
            started,
            _process: process,
            _folder: folder,
        }
    }

    fn ask(&self, route: &str, query: &str) -> Value {
        let query = utf8_percent_encode(query, NON_ALPHANUMERIC);
        let path = format!(
            "/api/v1/{route}={query}&start={}&end={}&step=1",
            self.started,
            now()
        );
        let answer = get_plain(self.port, &path);
        assert_eq!(answer.status(), 200, "{}", answer.text());
        answer.json()["data"].take()
    }

    /// Bars are added up, and a line is read at its end.
    fn series(&self, query: &PanelQuery, namespace: &str) -> Series {
        let route = if query.is_instant {
            "query?query"
        } else {
            "query_range?query"
        };
        let data = self.ask(route, &with_variables(&query.text, namespace));
        let number = |point: &Value| point[1].as_str().unwrap().parse::<f64>().unwrap();
        let read = |series: &Value| {
            let labels: BTreeMap<String, String> =
                serde_json::from_value(series["metric"].clone()).unwrap();
            let value = match series["values"].as_array() {
                Some(points) if query.is_bars => points.iter().map(number).sum(),
                Some(points) => number(points.last().unwrap()),
                None => number(&series["value"]),
            };
            (labels.into_values().collect::<Vec<_>>().join(" "), value)
        };
        data["result"]
            .as_array()
            .unwrap()
            .iter()
            .map(read)
            .collect()
    }

    #[track_caller]
    fn wait_for(&self, query: &PanelQuery, expected: ExpectedSeries, meanwhile: impl Fn()) {
        let mut found = Series::new();
        let fits = poll(PATIENCE, || {
            meanwhile();
            found = self.series(query, ".*");
            let has = |(labels, range): &(&str, RangeInclusive<f64>)| {
                found
                    .get(*labels)
                    .is_some_and(|value| range.contains(value))
            };
            (found.len() == expected.len() && expected.iter().all(has)).then_some(())
        });
        assert!(
            fits.is_some(),
            "{}\ngave {found:?}, not {expected:?}",
            query.text
        );
    }
}

/// The PromQL of one panel of the dashboard.
struct PanelQuery {
    text: String,
    is_instant: bool,
    is_bars: bool,
}

fn dashboard() -> Value {
    let file = std::fs::read(in_repository("manifests/chart/files/dashboard.json")).unwrap();
    serde_json::from_slice(&file).unwrap()
}

/// By the panel's title. A panel's later queries add their `refId`.
fn queries_of(dashboard: &Value) -> BTreeMap<String, PanelQuery> {
    let mut queries = BTreeMap::new();
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            let title = panel["title"].as_str().unwrap();
            let name = match target["refId"].as_str().unwrap() {
                "A" => title.to_owned(),
                id => format!("{title}: {id}"),
            };
            let query = PanelQuery {
                text: target["expr"].as_str().unwrap().to_owned(),
                is_instant: target["instant"] == true,
                is_bars: panel["fieldConfig"]["defaults"]["custom"]["drawStyle"] == "bars",
            };
            assert!(
                queries.insert(name, query).is_none(),
                "{title} is there twice"
            );
        }
    }
    queries
}

/// As Grafana fills them in.
fn with_variables(query: &str, namespace: &str) -> String {
    let query = query.replace("$namespace", namespace).replace("$pod", ".*");
    let query = query.replace("$__range", "5m").replace("$__interval", "1s");
    query.replace("$__rate_interval", "5m")
}

#[test]
#[ignore = "needs Prometheus: run scripts/test"]
fn the_dashboard_says_what_failed_since_when_and_where_and_unknown_is_never_zero() {
    let webhook = Webhook::start(|request| match request.second_word() {
        "/crash" => vec![Act::Close],
        _ => allow(request),
    });
    let proxy = |flag| Proxy::to(&webhook.url()).args(&["--webhook", flag]).start();
    let open = proxy("name=policy,failure-policy=Ignore");
    let closed = proxy("name=policy,failure-policy=Fail");
    let untold = proxy("name=policy");
    let prometheus =
        Prometheus::scraping(&[("open", &open), ("closed", &closed), ("untold", &untold)]);
    let review = sample("configmap-create");
    let crash = |proxy: &Proxy| proxy.client().exchange(&post("/crash", "", &review));

    let dashboard = dashboard();
    let queries = queries_of(&dashboard);
    let mut untried: BTreeSet<_> = queries.keys().cloned().collect();
    let mut expect = |name: &str, expected: ExpectedSeries| {
        untried.remove(name);
        prometheus.wait_for(&queries[name], expected, || {
            drop(open.client().review(&review))
        });
    };

    // All is well.
    expect("Pods scraped", &[("", 3.0..=3.0)]);
    for tile in [
        "Admitted unchecked",
        "Failed, effect unknown",
        "Failed and rejected",
        "Pods not answering",
    ] {
        expect(tile, &[("", ZERO)]);
    }
    expect("What failed, where and since when", NOTHING);
    expect("Calls by outcome", &[("allowed", POSITIVE)]);
    expect("Latency by webhook", &[("policy", POSITIVE)]);
    expect("Latency by webhook: p50", &[("policy", POSITIVE)]);
    expect("p99 latency by pod", &[("ip open", POSITIVE)]);
    expect("Calls over 80% of their timeout", &[("policy", ZERO)]);
    let expiry = (SERVING.expires() * 1000) as f64;
    let certificates = [
        ("serving shop", expiry..=expiry),
        ("upstream shop", expiry..=expiry),
        ("upstream_ca shop", POSITIVE),
    ];
    expect("Certificates", &certificates);
    let losses = [
        "records",
        "log_lines",
        "spans",
        "metric_exports",
        "captured_calls",
    ];
    expect("Telemetry lost", &losses.map(|what| (what, ZERO)));

    // One rejected certificate, so the series is born at 1 and stays there.
    let before = (now() * 1000) as f64;
    let caller = pki::client(&CA.chain, None);
    assert!(Client::open(untold.port, "other.default.svc", caller).is_err());
    expect("Failed, effect unknown", &[("", ONE)]);
    expect("Admitted unchecked", NOTHING);
    let rejection = "caller_rejected_certificate unknown ip shop untold policy";
    let then = before..=(now() * 1000 + 1000) as f64;
    expect(
        "What failed, where and since when: first",
        &[(rejection, then.clone())],
    );

    // A series that grows between scrapes.
    crash(&open);
    expect("Admitted unchecked", &[("", ONE)]);
    let between = (now() * 1000) as f64;
    crash(&open);
    crash(&closed);
    expect("Admitted unchecked", &[("", TWO)]);
    expect("Failed and rejected", &[("", ONE)]);
    let unchecked = "eof_before_response failed_open ip shop open policy";
    let rejected = "eof_before_response rejected ip shop closed policy";
    let later = between + 1000.0..=(now() * 1000 + 1000) as f64;
    let table = "What failed, where and since when";
    expect(
        table,
        &[(rejection, ONE), (unchecked, TWO), (rejected, ONE)],
    );
    for (column, time) in [("first", before..=between), ("last", later.clone())] {
        let rows = [
            (rejection, then.clone()),
            (unchecked, time),
            (rejected, later.clone()),
        ];
        expect(&format!("{table}: {column}"), &rows);
    }
    let causes = [
        ("caller_rejected_certificate unknown", ONE),
        ("eof_before_response failed_open", TWO),
        ("eof_before_response rejected", ONE),
    ];
    expect("Failures by cause", &causes);
    expect(
        "Failures by pod",
        &[("ip untold", ONE), ("ip open", TWO), ("ip closed", ONE)],
    );
    let alerts = PanelQuery {
        text: "count by (alertname, cause) (ALERTS{alertstate='firing'})".into(),
        is_instant: true,
        is_bars: false,
    };
    let firing = [
        ("WebhookTapFailingOpen eof_before_response", ONE),
        (
            "WebhookTapMayBeFailingOpen caller_rejected_certificate",
            ONE,
        ),
    ];
    prometheus.wait_for(&alerts, &firing, || ());

    // A pod that has gone keeps its failures.
    drop(closed);
    expect("Pods not answering", &[("", ONE)]);
    expect(
        "Scrapes by pod",
        &[("ip closed", ZERO), ("ip open", ONE), ("ip untold", ONE)],
    );
    expect("Failed and rejected", &[("", ONE)]);
    assert!(untried.is_empty(), "not tried: {untried:?}");

    for (name, query) in &queries {
        let found = prometheus.series(query, "elsewhere");
        assert!(
            found.is_empty(),
            "with nothing scraped, {name} gives {found:?}"
        );
    }
    for (index, values) in [
        (1, json!(["shop"])),
        (2, json!(["closed", "open", "untold"])),
    ] {
        let call = dashboard["templating"]["list"][index]["query"]
            .as_str()
            .unwrap();
        let arguments = call
            .strip_prefix("label_values(")
            .unwrap()
            .trim_end_matches(')');
        let (selector, label) = arguments.rsplit_once(", ").unwrap();
        let route = format!("label/{label}/values?match[]");
        assert_eq!(
            prometheus.ask(&route, &with_variables(selector, ".*")),
            values
        );
    }
}

#[test]
#[ignore = "needs Prometheus: run scripts/test"]
fn failures_are_counted_once_across_restarts_and_gaps_in_the_scrapes() {
    let query = with_variables(&queries_of(&dashboard())["Admitted unchecked"].text, ".*");
    // One sample every 30 s. The range is the last ten of them.
    let cases = [
        ("old failures", "0x14", "7x14", 0),
        ("a new pod", "_x8 0x6", "_x8 3x6", 3),
        ("a restart", "0x14", "7x7 2x6", 2),
        (
            "a restart, back to the same count",
            "0x14",
            "1x7 stale _ 1x4",
            1,
        ),
        ("a gap", "0x7 stale _ 0x4", "7x7 stale _ 7x4", 0),
        ("failures in a gap", "0x7 stale _ 0x4", "7x7 stale _ 9x4", 2),
    ];
    let tests = cases.map(|(name, scraped, failed, count)| {
        let calls = "webhook_tap_calls_total{outcome='failed', effect='failed_open'}";
        json!({
            "name": name,
            "interval": "30s",
            "input_series": [
                {"series": "webhook_tap_empty_connections_total", "values": scraped},
                {"series": calls, "values": failed},
            ],
            "promql_expr_test": [{"expr": query, "eval_time": "7m", "exp_samples": [{"labels": "{}", "value": count}]}],
        })
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({"tests": tests}).to_string()).unwrap();
    run(Command::new("promtool")
        .args(["test", "rules"])
        .arg(file.path()));
}
