//! `report` and `explain` on the audit log that a real apiserver wrote.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::trace::cluster::{add, allowed, create_policy, denied, with};
use super::traces::Rotel;
use crate::support::apiserver::{Apiserver, CONFIGMAPS, by_service, config_map, webhook};
use crate::support::http::Message;
use crate::support::pki::CA;
use crate::support::process::{run, webhook_tap};
use crate::support::webhook::{Act, Webhook, respond};
use crate::support::{assert_contains, wait_until};

const PLANTED: &str = "Zq8LmT0pXw4v";
const LEVELS: [&str; 3] = ["Metadata", "Request", "RequestResponse"];

/// An apiserver that logs the writes in each level's namespace at that level.
struct AuditedCluster {
    apiserver: Apiserver,
    folder: TempDir,
    server: Webhook,
}

fn answer(request: &Message) -> Vec<Act> {
    let review = &request.json()["request"];
    let response = match request.second_word().split('?').next().unwrap() {
        "/patch" if review["kind"]["kind"] == "ConfigMap" => add("/data/added", PLANTED.into()),
        "/deny" => denied("name an owner"),
        "/quote" => denied(&format!(
            "{} is too weak",
            review["object"]["data"]["password"]
        )),
        "/crash" => return vec![Act::Close],
        "/hang" => return vec![Act::Hang],
        _ => allowed(),
    };
    vec![respond(request, response)]
}

impl AuditedCluster {
    fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let rule = |level: &str| json!({"level": level, "namespaces": [level.to_lowercase()]});
        let policy =
            json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": LEVELS.map(rule)});
        let path = folder.path().display().to_string();
        std::fs::write(format!("{path}/policy.json"), policy.to_string()).unwrap();
        let apiserver = Apiserver::start(&[
            &format!("--audit-policy-file={path}/policy.json"),
            &format!("--audit-log-path={path}/audit.log"),
        ]);
        for level in LEVELS {
            apiserver.create(
                "/api/v1/namespaces",
                &json!({"metadata": {"name": level.to_lowercase()}}),
            );
        }
        Self {
            apiserver,
            folder,
            server: Webhook::start(answer),
        }
    }

    fn entry(&self, name: &str, path: &str, policy: &str) -> Value {
        let entry = webhook(name, by_service(self.server.port, path, &CA.chain));
        with(entry, json!({"failurePolicy": policy, "timeoutSeconds": 1}))
    }

    /// Writes the events of one namespace to a file, once the last request's is there.
    fn log_of(&self, namespace: &str) -> PathBuf {
        let marker = format!(
            "/api/v1/namespaces/{namespace}/pods/end-{}",
            fastrand::u32(..)
        );
        self.apiserver.request("GET", &marker, &Value::Null);
        let read = || std::fs::read_to_string(self.folder.path().join("audit.log")).unwrap();
        wait_until("the log is written", || {
            read().matches(&marker).count() == 2
        });
        let path = self.folder.path().join(format!("{namespace}.log"));
        let mut file = std::fs::File::create(&path).unwrap();
        for line in read()
            .lines()
            .filter(|line| line.contains(&format!("/namespaces/{namespace}/")))
        {
            writeln!(file, "{line}").unwrap();
        }
        path
    }

    fn own_log(&self) -> PathBuf {
        self.apiserver.kubeconfig().with_file_name("apiserver.log")
    }
}

fn json_of(command: &mut Command) -> Value {
    serde_json::from_str(&run(command.args(["-o", "json"]))).unwrap()
}

/// These fields of each item, sorted.
fn columns(list: &Value, fields: &[&str]) -> Vec<String> {
    let row = |item: &Value| {
        fields
            .iter()
            .map(|field| item[field].as_str().unwrap_or("-"))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let mut rows: Vec<_> = list.as_array().unwrap().iter().map(row).collect();
    rows.sort();
    rows
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_report_agrees_with_what_happened_at_each_level() {
    let (cluster, rotel) = (AuditedCluster::start(), Rotel::start());
    let apiserver = &cluster.apiserver;
    let mutators = [
        ("same", "/allow", "Fail"),
        ("patch", "/patch", "Fail"),
        ("crash", "/crash", "Ignore"),
        ("veto", "/deny", "Fail"),
    ];
    let validators = [
        ("pass", "/allow", "Fail"),
        ("deny", "/deny", "Fail"),
        ("hang", "/hang", "Ignore"),
        ("closed", "/crash", "Fail"),
        ("quote", "/quote", "Fail"),
    ];
    for (kind, entries) in [("mutating", &mutators[..]), ("validating", &validators[..])] {
        apiserver.register(
            kind,
            "all",
            entries
                .iter()
                .map(|(name, path, policy)| cluster.entry(name, path, policy))
                .collect(),
        );
    }
    for level in LEVELS {
        let namespace = level.to_lowercase();
        let create = |webhook: &str, name: &str, query: &str| {
            let mut object = config_map(webhook, json!({"password": PLANTED}));
            object["metadata"]["name"] = name.into();
            let path = CONFIGMAPS.replace("default", &namespace) + query;
            apiserver.request("POST", &path, &object).status()
        };
        let statuses = [
            "same", "patch", "crash", "veto", "pass", "deny", "hang", "closed",
        ]
        .map(|name| create(name, name, ""));
        assert_eq!(
            statuses.map(|status| status == 201),
            [true, true, true, false, true, false, true, false]
        );
        assert_eq!(
            [
                create("crash", "dry", "?dryRun=All"),
                create("crash", "crash", "")
            ],
            [201, 409]
        );
        let log = cluster.log_of(&namespace);

        let alone = json_of(webhook_tap().arg("report").arg(&log).arg(&log));
        assert_eq!(
            alone["outcomes"],
            json!({"allowed": 1, "patched": 1, "denied": 2, "failed": 5}),
            "{alone:#}"
        );
        assert_eq!(
            [&alone["failed_open"], &alone["admitted_unchecked"]],
            [4, 2]
        );
        assert_eq!(
            columns(&alone["unchecked"], &["kind", "name", "user", "cause"]),
            ["ConfigMap crash admin -", "ConfigMap hang admin -"]
        );
        assert_eq!(
            columns(&alone["refused"], &["name", "by", "cause"]),
            [
                "closed closed.example.com eof_before_response",
                "deny deny.example.com -",
                "veto veto.example.com -"
            ]
        );
        let paths = if level == "Metadata" {
            json!([])
        } else {
            json!(["/data/added"])
        };
        assert_eq!(alone["changes"][0]["paths"], paths);
        assert_contains(alone["slow_requests"].to_string(), &["hang.example.com"]);
        assert!(alone["latency_ms"]["p50"].is_null() && alone["advice"] == json!([]));

        let joined = json_of(webhook_tap().arg("report").arg(&log).arg(cluster.own_log()));
        assert_eq!(
            columns(&joined["unchecked"], &["name", "cause"]),
            ["crash eof_before_response", "hang timeout"]
        );

        let explained = webhook_tap()
            .args(["explain", "-o", "json"])
            .arg(&log)
            .output()
            .unwrap();
        let explained: Value = serde_json::from_slice(&explained.stdout).unwrap();
        let count_of = |name: &str| {
            let errors = explained["errors"].as_array().unwrap().iter();
            let about = errors.filter(|error| error["webhook"] == format!("{name}.example.com"));
            about
                .map(|error| error["count"].as_u64().unwrap())
                .sum::<u64>()
        };
        assert_eq!(
            ["closed", "deny", "hang", "crash"].map(count_of),
            [1, 1, 1, 3],
            "{explained:#}"
        );

        // With no body in the log, a message cannot be told from the values that it quotes.
        if level != "Metadata" {
            create("quote", "quote", "");
        }
        let (log, page) = (
            cluster.log_of(&namespace),
            cluster.folder.path().join("page.html"),
        );
        let mut export = webhook_tap();
        export
            .args(["report", "--export", "--html"])
            .args([&page, &log]);
        let text = run(export.env(
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            format!("http://127.0.0.1:{}", rotel.grpc_port + 1),
        ));
        assert_contains(
            &text,
            &[
                "Admitted unchecked: 2 calls",
                "name an owner",
                "does not show a validating webhook",
            ],
        );
        let explained = webhook_tap()
            .arg("explain")
            .arg(&log)
            .output()
            .unwrap()
            .stdout;
        let all =
            text + &std::fs::read_to_string(page).unwrap() + &String::from_utf8(explained).unwrap();
        assert!(!all.contains(PLANTED), "{level}");
    }
    let (request, call) = (
        rotel.span("Name", "CREATE ConfigMap"),
        rotel.span("Name", "same.example.com"),
    );
    assert_eq!(call["Parent ID"], request["ID"]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_proposed_patch_ends_the_waste_and_keeps_all_else() {
    let cluster = AuditedCluster::start();
    let apiserver = &cluster.apiserver;
    let everything = json!({
        "rules": [
            {"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"], "scope": "Namespaced"},
        ],
        "objectSelector": {},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "metadata"}},
    });
    apiserver.register(
        "mutating",
        "wide",
        vec![with(cluster.entry("wide", "/patch", "Ignore"), everything)],
    );
    let leases = "/apis/coordination.k8s.io/v1/namespaces/metadata/leases";
    apiserver.create(leases, &json!({"metadata": {"name": "leader"}}));
    let renew = |round: u32| {
        apiserver.request(
            "PATCH",
            &format!("{leases}/leader"),
            &json!({"spec": {"leaseTransitions": round}}),
        )
    };
    let is_patched = || {
        let object = json!({"metadata": {"generateName": "a"}, "data": {"a": "b"}});
        apiserver.create("/api/v1/namespaces/metadata/configmaps", &object)["data"]["added"]
            == PLANTED
    };
    for round in 0..120 {
        assert_eq!(renew(round).status(), 200);
    }
    assert!(is_patched());
    let report = json_of(webhook_tap().arg("report").arg(cluster.log_of("metadata")));
    let advice = &report["advice"][0];
    assert_eq!(
        (&advice["code"], &advice["calls"]),
        (&"wasted_calls".into(), &121.into()),
        "{report:#}"
    );

    let patch = [
        "patch",
        "mutatingwebhookconfiguration",
        "wide",
        "--patch",
        &advice["patch"].to_string(),
    ];
    run(apiserver.kubectl("").args(patch));
    wait_until("a renewal is no longer sent", || {
        let before = cluster.server.requests().len();
        renew(fastrand::u32(..1000)).status() == 200 && cluster.server.requests().len() == before
    });
    assert!(is_patched());
    let before = cluster.server.requests().len();
    apiserver.request("DELETE", &format!("{leases}/leader"), &Value::Null);
    assert_eq!(
        cluster.server.requests().len(),
        before + 1,
        "what was not seen is still sent"
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn what_fails_a_policy_that_only_audits_is_listed_without_its_values() {
    let cluster = AuditedCluster::start();
    let apiserver = &cluster.apiserver;
    let weak = json!({"expression": "object.metadata.name != 'weak'", "messageExpression": "object.data.password + ' is too weak'"});
    let timer = json!({"validations": [{"expression": "object.metadata.name != 'sound'"}]});
    create_policy(
        apiserver,
        "0--webhook-tap-abc-0-timer",
        "configmaps",
        "Audit",
        timer,
    );
    let banned = json!({"expression": "object.metadata.name != 'banned'"});
    create_policy(
        apiserver,
        "strong",
        "configmaps",
        "Audit",
        json!({"validations": [weak]}),
    );
    create_policy(
        apiserver,
        "bans",
        "configmaps",
        "Deny",
        json!({"validations": [banned]}),
    );
    let binding = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/bans";
    let both = json!({"spec": {"validationActions": ["Deny", "Audit"]}});
    assert_eq!(apiserver.request("PATCH", binding, &both).status(), 200);
    let create = |name: &str| {
        let object = json!({"metadata": {"name": name}, "data": {"password": PLANTED}});
        apiserver
            .request(
                "POST",
                "/api/v1/namespaces/request/configmaps?dryRun=All",
                &object,
            )
            .status()
    };
    wait_until("the policies are in force", || {
        assert_eq!([create("weak"), create("sound")], [201, 201]);
        create("banned");
        let log = std::fs::read_to_string(cluster.log_of("request")).unwrap();
        log.contains("is too weak") && log.contains(r#"[\"Deny\",\"Audit\"]"#)
    });

    let report = json_of(webhook_tap().arg("report").arg(cluster.log_of("request")));
    assert_eq!(
        columns(&report["policy_failures"], &["name", "by", "message"]),
        ["weak strong [withheld] is too weak"]
    );
    assert_eq!(
        columns(&report["refused"], &["name", "by"]),
        ["banned ValidatingAdmissionPolicy bans"]
    );
    let text = run(webhook_tap().arg("report").arg(cluster.log_of("request")));
    assert_contains(&text, &["Failed a policy that only audits", "is too weak"]);
    assert!(!text.contains(PLANTED));
}
