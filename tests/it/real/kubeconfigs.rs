//! A table of kubeconfigs, variables and flags. In each case, kubectl and we must both fail, or
//! both reach a real apiserver as the same identity, as its audit log shows it.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::apiserver::Apiserver;
use crate::support::pki::CA;
use crate::support::process::{Process, run, webhook_tap};
use crate::support::webhook::refusing_port;
use crate::support::{in_repository, loopback, wait_until};

/// The resource that both kubectl and `status` list.
const LISTED: &str = "validatingwebhookconfigurations";

/// One entry of `tests/samples/kubeconfigs.yaml`, which says what the fields mean.
#[derive(Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct KubeconfigCase {
    #[serde(rename = "case")]
    name: String,
    cluster: Option<String>,
    user: Option<String>,
    files: serde_json::Map<String, Value>,
    saved_as: String,
    env: serde_json::Map<String, Value>,
    flags: String,
    seen: Option<String>,
    error: Option<String>,
    kubectl: Option<String>,
}

/// An apiserver whose audit log shows who listed the webhooks, and the keys that it accepts.
struct AuditedCluster {
    apiserver: Apiserver,
    folder: TempDir,
    /// What stands for each `$NAME` in the table.
    values: Vec<(&'static str, String)>,
}

impl AuditedCluster {
    fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let here = folder.path();
        CA.write(here, "clients");
        let resources = json!([{"group": "admissionregistration.k8s.io", "resources": [LISTED]}]);
        let rule = json!({"level": "Metadata", "verbs": ["list"], "resources": resources});
        let own = json!({"level": "None", "users": ["system:apiserver"]});
        let policy =
            json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [own, rule]});
        std::fs::write(here.join("policy"), policy.to_string()).unwrap();
        let apiserver = Apiserver::start(&[
            &format!("--client-ca-file={}/clients.crt", here.display()),
            &format!("--audit-policy-file={}/policy", here.display()),
            &format!("--audit-log-path={}/audit", here.display()),
        ]);
        let kubectl = |arguments| run(&mut apiserver.kubectl(arguments)).trim().to_owned();
        kubectl(
            "create clusterrolebinding all --clusterrole cluster-admin --group system:authenticated",
        );
        kubectl("create serviceaccount robot");
        let robot = kubectl("create token robot");
        let ca = apiserver.kubeconfig().with_file_name("tls.crt");
        std::fs::copy(ca, here.join("ca.crt")).unwrap();
        run(Command::new("sh")
            .args(["-ec", MAKE_CERTIFICATES])
            .current_dir(here));

        let text = |name: &str| std::fs::read_to_string(here.join(name)).unwrap();
        let base64 = |name: &str| BASE64_STANDARD.encode(text(name));
        let wrapped = |name: &str| {
            let data = base64(name).into_bytes();
            data.chunks(64)
                .map(String::from_utf8_lossy)
                .collect::<Vec<_>>()
                .join("\\n")
        };
        let values = vec![
            ("$SERVER", format!("https://127.0.0.1:{}", apiserver.port)),
            ("$PORT", apiserver.port.to_string()),
            ("$ADMIN", apiserver.token.clone()),
            ("$ROBOT", robot),
            ("$KEYS", here.display().to_string()),
            ("$CA_DATA", base64("ca.crt")),
            ("$CA_WRAPPED", wrapped("ca.crt")),
            ("$CERT_WRAPPED", wrapped("ec.crt")),
            ("$KEY_WRAPPED", wrapped("ec.key")),
        ];
        Self {
            apiserver,
            folder,
            values,
        }
    }

    fn filled(&self, text: &str) -> String {
        let fill = |text: String, (name, value): &(&str, String)| text.replace(name, value);
        self.values.iter().fold(text.into(), fill)
    }

    fn write_files(&self, case: &KubeconfigCase, home: &Path) {
        let cluster = case.cluster.as_deref();
        let usual = format!(
            "apiVersion: v1\nkind: Config\ncurrent-context: main\n\
             clusters:\n- name: main\n  cluster: {{{}}}\n\
             - name: down\n  cluster: {{server: 'https://$CLOSED'}}\n\
             users:\n- name: main\n  user: {{{}}}\n- name: robot\n  user: {{token: '$ROBOT'}}\n\
             contexts:\n- name: main\n  context: {{cluster: main, user: main}}\n\
             - name: robot\n  context: {{cluster: main, user: robot}}\n\
             - name: down\n  context: {{cluster: down, user: main}}\n",
            cluster.unwrap_or("server: '$SERVER', certificate-authority-data: $CA_DATA"),
            case.user.as_deref().unwrap_or("token: '$ADMIN'"),
        );
        let mut files = case.files.clone();
        files.entry("config").or_insert("$USUAL".into());
        for (name, text) in files {
            let text = self.filled(&text.as_str().unwrap().replace("$USUAL", &usual));
            let path = home.join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            match text.strip_prefix("link to ") {
                Some(target) => std::os::unix::fs::symlink(target, path).unwrap(),
                None => std::fs::write(path, saved(&text, &case.saved_as)).unwrap(),
            }
        }
    }

    /// The identities of the lists so far, once each has been logged as complete.
    fn audited(&self) -> Vec<String> {
        let mut complete = Vec::new();
        wait_until("the audit log is whole", || {
            let log = std::fs::read_to_string(self.folder.path().join("audit"));
            let log = log.unwrap_or_default();
            let events: Vec<_> = log
                .lines()
                .flat_map(serde_json::from_str::<Value>)
                .collect();
            let at = |stage: &'static str| events.iter().filter(move |one| one["stage"] == stage);
            complete = at("ResponseComplete").map(identity).collect();
            complete.len() >= at("RequestReceived").count()
        });
        complete
    }

    /// Who the apiserver took the command for, or else what the command said.
    fn outcome(
        &self,
        command: &mut Command,
        case: &KubeconfigCase,
        home: &Path,
    ) -> Result<String, String> {
        command
            .env_clear()
            .current_dir(home)
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", home)
            .env("KUBECACHEDIR", self.folder.path().join("cache"))
            // Or kubectl would try localhost:8080 when it finds no cluster.
            .env("KUBERNETES_MASTER", self.filled("http://$CLOSED"))
            .env("KUBECONFIG", "config")
            .args(self.filled(&case.flags).split_whitespace());
        for (name, value) in &case.env {
            command.env(name, self.filled(value.as_str().unwrap()));
        }
        let before = self.audited().len();
        let output = command.stdin(Stdio::null()).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr).into_owned();
        match self.audited()[before..].last() {
            Some(identity) if output.status.success() => Ok(identity.clone()),
            _ => Err(format!("{}: {said}", output.status)),
        }
    }

    fn problem_with(&self, case: &KubeconfigCase) -> Option<String> {
        let home = TempDir::new().unwrap();
        self.write_files(case, home.path());
        let theirs = self.outcome(
            Command::new("kubectl").args(["get", LISTED]),
            case,
            home.path(),
        );
        let ours = self.outcome(webhook_tap().args(["status", "-vv"]), case, home.path());
        let expected = case.seen.as_deref().unwrap_or("admin");
        let is_right = match (&ours, &case.error) {
            (Ok(identity), None) => identity == expected,
            (Err(said), Some(cause)) => {
                let has_token =
                    ["$ADMIN", "$ROBOT"].map(|token| said.contains(&self.filled(token)));
                said.starts_with("exit status: 2")
                    && said.contains(cause)
                    && !has_token.contains(&true)
            }
            _ => false,
        };
        let agrees = match &case.kubectl {
            Some(known) => theirs.as_deref().unwrap_or("fails") == known,
            None => theirs.as_ref().ok() == ours.as_ref().ok(),
        };
        if is_right && agrees {
            return None;
        }
        Some(format!(
            "{}:\n  kubectl: {theirs:?}\n  we: {ours:?}",
            case.name
        ))
    }
}

/// A script that makes version 1 client certificates. With no extensions, `openssl x509 -req` makes
/// those before OpenSSL 3.2, and `-x509v1` does after.
const MAKE_CERTIFICATES: &str = r#"
    openssl ecparam -name prime256v1 -genkey -out ec.key
    openssl ecparam -name secp521r1 -genkey -noout -out p521.key
    openssl genrsa -traditional -out rsa.key 2048
    openssl genpkey -algorithm ed25519 -out ed25519.key
    for name in ec p521 rsa ed25519; do
        request="req -new -config /dev/null -key $name.key -subj /CN=$name"
        issue="-CA clients.crt -CAkey clients.key -set_serial 1 -days 2 -out $name.crt"
        openssl $request -x509v1 $issue || openssl $request | openssl x509 -req $issue
        openssl x509 -in $name.crt -text | grep -q 'Version: 1'
    done
    cat ec.key ec.crt > both.pem
    { echo 'Bag Attributes'; cat clients.crt ca.crt; } > bundle.crt
"#;

/// Whatever a CONNECT asks for, this proxy leads to the apiserver.
fn start_tunnel(apiserver_port: u16) -> SocketAddr {
    let listener = TcpListener::bind(loopback(0)).unwrap();
    let address = listener.local_addr().unwrap();
    let serve = move |mut client: TcpStream| -> std::io::Result<()> {
        let mut head = BufReader::new(&client).lines();
        head.find(|line| line.as_ref().map_or(true, String::is_empty));
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let server = TcpStream::connect(loopback(apiserver_port))?;
        for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            std::thread::spawn(move || {
                let _ = std::io::copy(&mut from, &mut to);
                to.shutdown(Shutdown::Both)
            });
        }
        Ok(())
    };
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let _ = serve(client);
        }
    });
    address
}

fn saved(text: &str, form: &str) -> Vec<u8> {
    let with_mark = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    match form {
        "" => text.into(),
        "windows" => with_mark.into(),
        "utf-16" => with_mark
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect(),
        other => panic!("no file is saved as {other}"),
    }
}

/// `USER`, or `USER as NAME [GROUP…] [UID] [EXTRA]`.
fn identity(event: &Value) -> String {
    let user = event["user"]["username"].as_str().unwrap();
    let mut words = vec![user.rsplit(':').next().unwrap().to_owned()];
    if let Some(other) = event.get("impersonatedUser") {
        words.push("as".into());
        let groups = other["groups"].as_array().into_iter().flatten();
        let names = [&other["username"]]
            .into_iter()
            .chain(groups)
            .chain([&other["uid"]]);
        let names = names.filter_map(Value::as_str);
        words.extend(
            names
                .filter(|name| *name != "system:authenticated")
                .map(String::from),
        );
        words.extend(other.get("extra").map(Value::to_string));
    }
    words.join(" ")
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn each_kubeconfig_gives_the_same_result_with_kubectl_and_with_us() {
    let mut cluster = AuditedCluster::start();
    let (_socket, closed) = refusing_port();
    let plain = Process::start(
        &mut cluster
            .apiserver
            .kubectl("proxy --port 0 --api-prefix /k8s/"),
    );
    let plain_address = plain.stdout.wait_for("Starting to serve on ");
    cluster.values.extend([
        ("$CLOSED", format!("127.0.0.1:{closed}")),
        ("$PLAIN", plain_address),
        ("$TUNNEL", start_tunnel(cluster.apiserver.port).to_string()),
    ]);

    let table = std::fs::read_to_string(in_repository("tests/samples/kubeconfigs.yaml")).unwrap();
    let cases: Vec<KubeconfigCase> = serde_saphyr::from_str(&table).unwrap();
    let problems: Vec<_> = cases
        .iter()
        .filter_map(|case| cluster.problem_with(case))
        .collect();
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}
