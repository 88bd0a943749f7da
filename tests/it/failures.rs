//! Every failure gets its cause, over real sockets.

use serde_json::json;

use crate::behaviours::{self, Behaviour};
use crate::support::http::{post, with_length};
use crate::support::pki::SERVING;
use crate::support::proxy::{Builder, Proxy, detail, word};
use crate::support::webhook::{Act, Gate, OK_JSON, Webhook, allow, refusing_port, respond};
use crate::support::{assert_contains, edited_sample, problems_in, sample};

fn check(behaviour: &Behaviour) -> Result<(), String> {
    let name = match behaviour {
        Behaviour { delete: true, .. } => "deployment-delete",
        Behaviour { beta: true, .. } => "configmap-create-v1beta1",
        _ => "configmap-create",
    };
    let review = edited_sample(name, |request| {
        if !behaviour.delete {
            request["object"] =
                crate::support::apiserver::config_map("any", json!({"key": "value"}));
        }
    });
    let webhook = behaviour.start();
    let mut proxy = behaviour.proxy(&webhook).start();
    let answer = proxy.client().exchange(&post(
        &format!("/ignore?timeout={}s", behaviour.timeout_seconds),
        "",
        &review,
    ));
    let record = proxy.record(0);
    behaviour.check_record(&record)?;
    assert_eq!(proxy.finish().len(), 1, "{}", behaviour.id);
    assert_eq!(record["request"]["user"], "admin", "{}", behaviour.id);
    if !record["phase"].is_null() {
        let status = answer.json();
        assert_eq!((answer.status(), answer.header("retry-after")), (502, None));
        assert_eq!(
            json!([
                status["kind"],
                status["apiVersion"],
                status["status"],
                status["code"]
            ]),
            json!(["Status", "v1", "Failure", 502])
        );
        assert_contains(
            status["message"].as_str().unwrap(),
            &[behaviour.word, record["trace_id"].as_str().unwrap()],
        );
    }
    Ok(())
}

#[test]
fn each_behaviour_gets_one_record_with_its_cause_and_evidence() {
    let behaviours: Vec<_> = behaviours::all()
        .into_iter()
        .filter(|behaviour| !behaviour.many_calls)
        .collect();
    let problems = problems_in(&behaviours, check);
    assert!(problems.is_empty(), "{problems}");
}

#[test]
fn a_name_that_cannot_resolve_is_dns_failed() {
    // A label this long is refused before any query is sent.
    let proxy = Builder::bare(&format!("http://{}.invalid", "a".repeat(70)))
        .serving(&SERVING)
        .start();
    assert_eq!(
        proxy.client().review(&sample("configmap-create")).status(),
        502
    );
    assert_eq!(word(&proxy.record(0)), "dns_failed");
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_descriptors_is_connect_failed_and_is_survived() {
    use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
    let webhook = Webhook::start(allow);
    let proxy = Proxy::to(&webhook.url()).start();
    let mut client = proxy.client();
    let limit = |current| {
        prlimit(
            Some(proxy.process.pid()),
            Resource::Nofile,
            Rlimit {
                current,
                ..getrlimit(Resource::Nofile)
            },
        )
        .unwrap()
    };
    let before = limit(Some(3));
    assert_eq!(client.review(&sample("configmap-create")).status(), 502);
    assert_eq!(word(&proxy.record(0)), "connect_failed");

    let _unaccepted = crate::support::http::connect(proxy.port).unwrap();
    proxy.process.stderr.wait_for("cannot accept a connection");
    limit(before.current);
    assert_eq!(
        proxy.client().review(&sample("configmap-create")).status(),
        200
    );
}

#[test]
fn plain_http_to_a_tls_port_is_https_instead_of_http() {
    let webhook = Webhook::start(allow);
    let proxy = Builder::bare(&webhook.url().replace("https", "http"))
        .serving(&SERVING)
        .start();
    assert_eq!(
        proxy.client().review(&sample("configmap-create")).status(),
        502
    );
    assert_eq!(word(&proxy.record(0)), "https_instead_of_http");
}

#[test]
fn a_plain_webhooks_own_400_is_passed_on() {
    let webhook = Webhook::on(0, None, |_| {
        vec![Act::Send(with_length(
            "HTTP/1.1 400 Bad Request",
            b"no good",
        ))]
    });
    let proxy = Builder::bare(&webhook.url().replace("https", "http"))
        .serving(&SERVING)
        .start();
    let answer = proxy.client().review(&sample("configmap-create"));
    assert_eq!((answer.status(), answer.text().as_str()), (400, "no good"));
    assert_eq!(word(&proxy.record(0)), "http_status");
}

#[test]
fn eof_on_a_reused_connection_says_so_and_is_never_resent() {
    let webhook = Webhook::start(|request| {
        if request.second_word() == "/crash" {
            vec![Act::Close]
        } else {
            allow(request)
        }
    });
    let proxy = Proxy::to(&webhook.url()).start();
    let mut client = proxy.client();
    client.review(&sample("configmap-create"));
    assert_eq!(
        client
            .exchange(&post("/crash", "", &sample("configmap-create")))
            .status(),
        502
    );
    assert_contains(
        detail(&proxy.record(1)),
        &[
            "a reused connection that had idled for",
            &format!("127.0.0.1:{}", webhook.port),
        ],
    );
    assert_eq!(webhook.requests().len(), 2);
}

#[test]
fn bodies_past_the_limit_are_too_large_however_they_are_framed() {
    let webhook = Webhook::start(|_| vec![Act::Send(with_length(OK_JSON, &[b' '; 5000]))]);
    let proxy = Proxy::to(&webhook.url())
        .args(&["--max-body", "4KiB"])
        .start();
    let large = edited_sample("configmap-create", |request| {
        request["object"]["data"] = json!({"a": "a".repeat(3 << 20)})
    });
    let chunked = [
        format!(
            "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n{:x}\r\n",
            large.len()
        )
        .as_bytes(),
        &large,
        b"\r\n0\r\n\r\n",
    ]
    .concat();
    let never_sent = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999999\r\n\r\n".to_vec();
    for (index, request) in [post("/", "", &large), chunked, never_sent]
        .iter()
        .enumerate()
    {
        assert_contains(
            proxy.client().exchange(request).text(),
            &["too_large: the request"],
        );
        assert_eq!(word(&proxy.record(index)), "too_large");
    }
    assert_eq!(proxy.record(0)["request"]["kind"], "ConfigMap");
    assert!(webhook.requests().is_empty());
    assert_contains(
        proxy.client().review(&sample("configmap-create")).text(),
        &["too_large: the webhook's answer"],
    );
}

#[test]
fn a_call_past_the_limit_in_flight_is_overloaded() {
    let gate = Gate::default();
    let held = gate.clone();
    let webhook =
        Webhook::start(move |request| [vec![Act::WaitFor(held.clone())], allow(request)].concat());
    let proxy = Proxy::to(&webhook.url())
        .args(&["--max-in-flight", "1"])
        .start();
    let mut first = proxy.client();
    first
        .send(&post("/", "", &sample("configmap-create")))
        .unwrap();
    webhook.wait_for_requests(1);
    assert_contains(
        proxy.client().review(&sample("configmap-create")).text(),
        &["overloaded"],
    );
    gate.open();
    assert_eq!(first.answer().unwrap().status(), 200);
    assert_eq!(first.review(&sample("configmap-create")).status(), 200);
}

#[test]
fn a_conversion_that_reports_failure_is_rejected_whatever_the_policy() {
    let webhook = Webhook::start(|request| {
        vec![respond(
            request,
            json!({"result": {"status": "Failure", "message": "no v2"}}),
        )]
    });
    let proxy = Proxy::to(&webhook.url())
        .args(&["--webhook", "name=w,failure-policy=Ignore"])
        .start();
    proxy.client().review(&sample("conversion-review"));
    let record = proxy.record(0);
    assert_eq!(
        json!([
            word(&record),
            record["effect"],
            record["response"]["message"]
        ]),
        json!(["conversion_failed", "rejected", "no v2"])
    );
}

#[test]
fn the_effect_is_unknown_unless_the_paths_webhooks_agree_on_a_policy() {
    let (_socket, port) = refusing_port();
    let flags = "name=a,path=/same/,failure-policy=Ignore\r\n\nname=b,path=/same,failure-policy=Ignore\n\
                 name=a,path=/mixed,failure-policy=Fail\nname=c,path=/mixed,failure-policy=Ignore\n";
    let proxy = Proxy::to(&format!("https://127.0.0.1:{port}"))
        .env("WEBHOOK_TAP_WEBHOOK", flags)
        .start();
    for (index, (path, expected)) in [
        ("/same", json!(["a,b", "failed_open"])),
        ("/mixed", json!(["a,c", "unknown"])),
        ("/other", json!([null, "unknown"])),
    ]
    .into_iter()
    .enumerate()
    {
        proxy
            .client()
            .exchange(&post(path, "", &sample("configmap-create")));
        let record = proxy.record(index);
        assert_eq!(json!([record["webhook"], record["effect"]]), expected);
    }
}

#[test]
fn a_patch_is_not_checked_when_the_request_does_not_fit_in_memory() {
    // Adds under /absent, so it would not apply.
    let patch = "W3sib3AiOiJhZGQiLCJwYXRoIjoiL2Fic2VudC94IiwidmFsdWUiOjF9XQ==";
    let webhook = Webhook::start(move |request| {
        vec![respond(
            request,
            json!({"allowed": true, "patchType": "JSONPatch", "patch": patch}),
        )]
    });
    let proxy = Proxy::to(&webhook.url())
        .args(&["--check-memory", "2KiB"])
        .start();
    // The small one comes twice, to show that the memory is given back.
    for (index, (name, expected)) in [
        ("configmap-create", "patch_does_not_apply"),
        ("deployment-update", "patched"),
        ("configmap-create", "patch_does_not_apply"),
    ]
    .into_iter()
    .enumerate()
    {
        proxy.client().review(&sample(name));
        assert_eq!(word(&proxy.record(index)), expected);
    }
    assert_eq!(proxy.record(1)["notes"], json!(["patch_not_checked"]));
}
