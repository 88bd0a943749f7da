//! No `OTEL_*` variable stops a command, whatever it holds.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::collector::Collector;
use crate::support::pki::SERVING;
use crate::support::proxy::Proxy;
use crate::support::webhook::{Webhook, allow};
use crate::support::{assert_contains, problems_in, sample};

/// Passes one call through a proxy. Returns its stderr, and whether traces and metrics arrived.
fn call_with(collector: &Collector, variables: &[(&str, &OsStr)]) -> (String, [bool; 2]) {
    let webhook = Webhook::start(allow);
    let mut builder = Proxy::to(&webhook.url())
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .env("OTEL_EXPORTER_OTLP_CERTIFICATE", "ca.crt")
        .env("OTEL_TRACES_SAMPLER", "traceidratio");
    builder.command.envs(variables.iter().copied());
    let mut proxy = builder.start();
    assert_eq!(
        proxy.client().review(&sample("configmap-create")).status(),
        200
    );
    proxy.finish();
    let has_metrics = !collector.metric_names().is_empty();
    (
        proxy.process.stderr.text(),
        [collector.calls().len() == 1, has_metrics],
    )
}

/// The general variable and each signal's own, with whether it leaves traces and metrics alone.
fn forms(suffix: &str) -> [(String, [bool; 2]); 3] {
    [
        ("", [false, false]),
        ("TRACES_", [false, true]),
        ("METRICS_", [true, false]),
    ]
    .map(|(signal, spared)| (format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"), spared))
}

#[test]
fn a_bad_value_gets_one_warning_with_the_next_step_and_the_default_applies() {
    let of_the_exporter = [
        ("PROTOCOL", "http/json", "grpc or http/protobuf"),
        ("COMPRESSION", "zstd", "gzip or none"),
        ("TIMEOUT", "10s", "no unit"),
        ("HEADERS", "x-team=a,Authorization: hunter2", "NAME=VALUE"),
    ];
    let in_each_form =
        |(suffix, value, advice)| forms(suffix).map(|(name, _)| (name, value, advice));
    let mut cases: Vec<_> = of_the_exporter.into_iter().flat_map(in_each_form).collect();
    let others = [
        ("OTEL_SDK_DISABLED", "perhaps", "true or false"),
        ("OTEL_TRACES_EXPORTER", "zipkin", "otlp or none"),
        ("OTEL_METRICS_EXPORTER", "statsd", "otlp or none"),
        ("OTEL_TRACES_SAMPLER", "xray", "traceidratio"),
        (
            "OTEL_TRACES_SAMPLER",
            "parentbased_jaeger_remote",
            "traceidratio",
        ),
        ("OTEL_TRACES_SAMPLER_ARG", "-1", "from 0 to 1"),
        ("OTEL_TRACES_SAMPLER_ARG", "NaN", "from 0 to 1"),
        ("OTEL_BSP_SCHEDULE_DELAY", "5s", "no unit"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "whole number"),
        ("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1.5", "whole number"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "1m", "no unit"),
    ];
    cases.extend(others.map(|(name, value, advice)| (name.into(), value, advice)));
    let problems = problems_in(&cases, |(name, value, advice)| {
        let (said, arrived) = call_with(&Collector::start(), &[(name, value.as_ref())]);
        let is_the_warning = |line: &&str| {
            line.starts_with("warning: ignoring") && line.contains(name) && line.contains(advice)
        };
        let warnings = said.lines().filter(is_the_warning).count();
        match (warnings, arrived, said.contains("hunter2")) {
            (1, [true, true], false) => Ok(()),
            _ => Err(format!("{name}={value}: {arrived:?}\n{said}")),
        }
    });
    assert!(problems.is_empty(), "{problems}");
}

#[test]
fn a_bad_endpoint_or_certificate_turns_that_export_off() {
    let suffixes = [
        "ENDPOINT",
        "CERTIFICATE",
        "CLIENT_CERTIFICATE",
        "CLIENT_KEY",
    ];
    let cases: Vec<_> = suffixes.into_iter().flat_map(forms).collect();
    let problems = problems_in(&cases, |(name, spared)| {
        let collector = Collector::on(0, false, Some(SERVING.server()));
        let (said, arrived) = call_with(&collector, &[(name, "absent.pem".as_ref())]);
        let said_off = ["traces", "metrics"]
            .map(|signal| said.contains(&format!("warning: not exporting {signal}: ")));
        if arrived == *spared && said_off == spared.map(|spared| !spared) {
            Ok(())
        } else {
            Err(format!("{name}: {arrived:?}\n{said}"))
        }
    });
    assert!(problems.is_empty(), "{problems}");
}

#[test]
fn a_bad_value_for_insecure_keeps_tls() {
    let collector = Collector::on(0, true, Some(SERVING.server()));
    let address = collector.url.trim_start_matches("https://");
    let variables = [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc".as_ref()),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", address.as_ref()),
        ("OTEL_EXPORTER_OTLP_INSECURE", "yes".as_ref()),
    ];
    let (said, arrived) = call_with(&collector, &variables);
    assert_contains(said, &["ignoring OTEL_EXPORTER_OTLP_INSECURE"]);
    assert_eq!(arrived, [true, true]);
}

#[test]
fn free_text_and_the_sdks_own_variables_may_hold_anything() {
    let names = [
        "OTEL_SERVICE_NAME",
        "OTEL_RESOURCE_ATTRIBUTES",
        "OTEL_PROPAGATORS",
        "OTEL_BSP_EXPORT_TIMEOUT",
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT",
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
    ];
    for value in [&b"=,%zz=%,,"[..], b"\xff"] {
        let variables = names.map(|name| (name, OsStr::from_bytes(value)));
        let (said, arrived) = call_with(&Collector::start(), &variables);
        assert_eq!(arrived, [true, true], "{said}");
    }
}
