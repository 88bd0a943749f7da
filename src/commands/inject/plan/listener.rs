//! Moving the webhook to another port, so that the sidecar can take the one that it had.
//!
//! The webhook's entry in `ports` stays as it is. A pod's containers share their ports, so the
//! Service, NetworkPolicies and a mesh still find the same number under the same name, and no kind
//! of `kubectl apply` can leave a renamed port behind.

use serde_json::{Value, json};

use super::editor::{EditPath, Editor};
use crate::util::json::Fields;
use crate::webhooks::workload::{Setting, SettingLocation, WebhookWorkload};

/// What stands for the webhook's new port in `--move-listener`.
pub const PLACEHOLDER: &str = "{port}";
/// The sysctl that lets a process which is not root listen below 1024. The `restricted` Pod
/// Security level allows it.
const FIRST_UNPRIVILEGED_PORT: &str = "net.ipv4.ip_unprivileged_port_start";

/// Parts of the names of settings that give a port to listen on.
const LISTENER_WORDS: [&str; 5] = ["port", "addr", "listen", "bind", "webhook"];
/// Parts of the names of settings that give some other port. A webhook that registers itself would
/// write such a port into its configuration, and cut off the old pods too.
const OTHER_PORT_WORDS: [&str; 16] = [
    "service",
    "svc",
    "advertis",
    "external",
    "public",
    "regist",
    "url",
    "client",
    "upstream",
    "backend",
    "target",
    "remote",
    "apiserver",
    "kube",
    "metric",
    "health",
];
/// The hosts of an address that the sidecar can reach on 127.0.0.1.
const LOCAL_HOSTS: [&str; 5] = ["", "0.0.0.0", "[::]", "127.0.0.1", "localhost"];

/// How the webhook is told its new port.
#[derive(Debug, PartialEq)]
pub enum ListenerMove<'a> {
    /// The manifest has this setting, whose value ends in the port.
    Rewrite(Setting<'a>),
    /// This flag or variable is set, as in `--port={port}`.
    Set(&'a str),
}

/// Why the sidecar cannot take the webhook's port.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CannotKeepPort {
    #[error("no flag or variable of its container gives that port")]
    NoSetting,
    #[error("{} could each be the one that gives that port", .0.join(" and "))]
    SeveralSettings(Vec<String>),
    #[error("a shell script starts the webhook, and {0} is not in it")]
    NotInScript(String),
    #[error("a sidecar that is not root cannot listen below 1024 on the host's network")]
    PrivilegedHostPort,
    #[error("it makes a NetworkPolicy that admits only the port that it listens on")]
    GuardsOwnPort,
}

/// Finds how to move the webhook. `given` is the user's `--move-listener`.
pub fn find_move<'a>(
    workload: &'a WebhookWorkload,
    given: Option<&'a str>,
) -> Result<ListenerMove<'a>, CannotKeepPort> {
    if workload.port < 1024 && workload.uses_host_network() {
        return Err(CannotKeepPort::PrivilegedHostPort);
    }
    let program = workload.known_program();
    if given.is_none() && program.is_some_and(|program| program.guards_own_port) {
        return Err(CannotKeepPort::GuardsOwnPort);
    }
    let mut settings = workload.settings();
    settings.retain(|setting| gives_port(setting, workload.port));
    let is_known = |setting: &Setting<'_>| {
        program.is_some_and(|known| setting.name == split(known.listener).0)
    };
    if settings.iter().any(is_known) {
        settings.retain(is_known);
    } else if program.is_some_and(|program| program.default_port == workload.port) {
        settings.clear();
    }
    let built_in = program.filter(|program| program.default_port == workload.port);
    let listener = match (given, &settings[..], built_in) {
        (Some(given), _, _) => given,
        (None, [only], _) => return Ok(ListenerMove::Rewrite(*only)),
        (None, [], Some(program)) => program.listener,
        (None, [], None) => return Err(CannotKeepPort::NoSetting),
        (None, several, _) => {
            let names = several.iter().map(|setting| setting.name.to_owned());
            return Err(CannotKeepPort::SeveralSettings(names.collect()));
        }
    };
    let (name, _) = split(listener);
    if !is_variable(name) && is_started_by_script(workload) && last_named(workload, name).is_none()
    {
        return Err(CannotKeepPort::NotInScript(name.into()));
    }
    Ok(ListenerMove::Set(listener))
}

fn gives_port(setting: &Setting<'_>, port: u16) -> bool {
    let address = setting.value.trim_start_matches("https://");
    let (host, number) = address.rsplit_once(':').unwrap_or(("", address));
    let is_listener = setting.name_has(&LISTENER_WORDS) || setting.name == "-p";
    number == port.to_string()
        && LOCAL_HOSTS.contains(&host)
        && is_listener
        && !setting.name_has(&OTHER_PORT_WORDS)
}

/// The name and the value of `--port=1`, `--port 1` or `PORT=1`.
fn split(listener: &str) -> (&str, &str) {
    listener.split_once(['=', ' ']).unwrap_or((listener, ""))
}

fn is_variable(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_uppercase())
}

fn is_started_by_script(workload: &WebhookWorkload) -> bool {
    let program = workload.container.text("/command/0").rsplit('/').next();
    let mut words = ["/command", "/args"]
        .into_iter()
        .flat_map(|list| workload.container.list(list));
    let is_script_flag =
        |word: &Value| word.text("").starts_with('-') && word.text("").ends_with('c');
    matches!(program, Some("sh" | "bash" | "ash" | "dash")) && words.any(is_script_flag)
}

fn last_named<'a>(workload: &'a WebhookWorkload, name: &str) -> Option<Setting<'a>> {
    let mut settings = workload.settings().into_iter();
    settings.rfind(|setting| setting.name == name)
}

impl ListenerMove<'_> {
    /// Edits the webhook's container to listen on `port`, and gives the setting as it now reads.
    pub fn apply(&self, editor: &mut Editor<'_>, workload: &WebhookWorkload, port: u16) -> String {
        let port = port.to_string();
        let (name, value, existing) = match self {
            Self::Rewrite(setting) => {
                let host = setting
                    .value
                    .trim_end_matches(|last: char| last.is_ascii_digit());
                (setting.name, format!("{host}{port}"), Some(*setting))
            }
            Self::Set(listener) => {
                let (name, value) = split(listener);
                (
                    name,
                    value.replace(PLACEHOLDER, &port),
                    last_named(workload, name),
                )
            }
        };
        let whole = if value.is_empty() {
            name.replace(PLACEHOLDER, &port)
        } else {
            format!("{name}={value}")
        };
        let container = EditPath::of_container(workload);
        match existing {
            Some(setting) => rewrite(editor, &container, setting, &value),
            None if is_variable(name) => {
                editor.append_named(&container.key("env"), json!({"name": name, "value": value}));
            }
            None => editor.append(&container.key("args"), json!(whole), json!(whole)),
        }
        whole
    }
}

fn rewrite(editor: &mut Editor<'_>, container: &EditPath, setting: Setting<'_>, value: &str) {
    match setting.location {
        SettingLocation::Variable => {
            let variable = container.key("env").item(json!({"name": setting.name}));
            editor.set(&variable.key("value"), value.into());
        }
        SettingLocation::Argument {
            list,
            index,
            word,
            offset,
        } => {
            let mut word = word.to_owned();
            word.replace_range(offset..offset + setting.value.len(), value);
            let list = container.key(list);
            editor.replace(&list.index(index), list.item(json!(word)), json!(word));
        }
    }
}

/// Points the probes and hooks that use the webhook's port at `port`, by number, so that they keep
/// testing the webhook itself.
pub fn pin_probes(editor: &mut Editor<'_>, workload: &WebhookWorkload, port: u16) {
    const HANDLERS: [&str; 5] = [
        "readinessProbe",
        "livenessProbe",
        "startupProbe",
        "lifecycle.postStart",
        "lifecycle.preStop",
    ];
    for handler in HANDLERS {
        for action in ["httpGet", "tcpSocket", "grpc"] {
            let keys = format!("{handler}.{action}.port");
            let used = workload
                .container
                .at(&format!("/{}", keys.replace('.', "/")));
            let by_name = used.is_string() && used.as_str() == workload.port_name.as_deref();
            if by_name || (*used == workload.port && port != workload.port) {
                editor.set(&EditPath::of_container(workload).key(&keys), port.into());
            }
        }
    }
}

/// Lets the sidecar, which is not root, listen on `port`.
pub fn allow_low_port(editor: &mut Editor<'_>, workload: &WebhookWorkload, port: u16) {
    if port >= 1024 {
        return;
    }
    let sysctls = EditPath::of_pod(workload).key("securityContext.sysctls");
    let mut existing = workload.pod().list("/securityContext/sysctls").iter();
    let wanted = port.to_string();
    match existing.find(|sysctl| sysctl["name"] == FIRST_UNPRIVILEGED_PORT) {
        Some(sysctl)
            if sysctl
                .text("/value")
                .parse()
                .is_ok_and(|first: u16| first <= port) => {}
        Some(_) => {
            let sysctl = sysctls.item(json!({"name": FIRST_UNPRIVILEGED_PORT}));
            editor.set(&sysctl.key("value"), wanted.into());
        }
        None => editor.append_named(
            &sysctls,
            json!({"name": FIRST_UNPRIVILEGED_PORT, "value": wanted}),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The container after its webhook has been moved from 8443 to 9000.
    fn moved(container: Value, given: Option<&str>) -> Result<Value, CannotKeepPort> {
        let workload = WebhookWorkload::sample(container);
        let mut object = workload.object.clone();
        let mut editor = Editor::new(&mut object).unwrap();
        find_move(&workload, given)?.apply(&mut editor, &workload, 9000);
        let mut container = object["spec"]["template"]["spec"]["containers"][0].take();
        container.as_object_mut().unwrap().shift_remove("name");
        Ok(container)
    }

    #[test]
    fn the_setting_that_gives_the_port_is_rewritten_where_it_stands() {
        for container in [
            json!({"args": ["--port=8443", "--service-port=1"]}),
            json!({"args": ["--webhookServerPort", "8443"]}),
            json!({"command": ["opa", "--addr=https://0.0.0.0:8443"]}),
            json!({"command": ["/bin/sh", "-ec", "exec server --bind '[::]:8443' -v"]}),
            json!({"env": [{"name": "WEBHOOK_PORT", "value": "8443"}]}),
        ] {
            let expected = container.to_string().replace("8443", "9000");
            assert_eq!(moved(container, None).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_port_that_the_webhook_only_advertises_or_dials_is_left_alone() {
        for argument in [
            "--webhook-service-port=8443",
            "--addr=db.example.com:8443",
            "--port=18443",
            "--queue-length=8443",
        ] {
            let found = moved(json!({"args": [argument]}), None);
            assert_eq!(found, Err(CannotKeepPort::NoSetting), "{argument}");
        }
        let both = json!({"args": ["--servicePort=8443", "--port=8443"]});
        let expected = json!({"args": ["--servicePort=8443", "--port=9000"]});
        assert_eq!(moved(both, None), Ok(expected));
    }

    #[test]
    fn a_program_that_would_close_its_old_port_is_not_moved_unasked() {
        let container = json!({"image": "opentelemetry-operator", "args": ["--webhook-port=8443"]});
        assert_eq!(moved(container, None), Err(CannotKeepPort::GuardsOwnPort));
    }

    #[test]
    fn the_user_chooses_between_two_settings() {
        let container = json!({"args": ["--port=8443", "--webhook-port=8443"]});
        let names = vec!["--port".into(), "--webhook-port".into()];
        assert_eq!(
            moved(container.clone(), None),
            Err(CannotKeepPort::SeveralSettings(names))
        );
        let expected = json!({"args": ["--port=9000", "--webhook-port=8443"]});
        assert_eq!(moved(container, Some("--port={port}")), Ok(expected));
    }

    #[test]
    fn a_setting_is_added_for_a_known_program_or_where_the_user_names_it() {
        let known = moved(json!({"args": ["--web.enable-tls"]}), None).unwrap();
        assert_eq!(known["args"][1], "--web.listen-address=:9000");
        let variable = moved(json!({}), Some("PORT={port}")).unwrap();
        assert_eq!(variable["env"], json!([{"name": "PORT", "value": "9000"}]));
        let script = moved(
            json!({"command": ["sh", "-c", "server"]}),
            Some("--port={port}"),
        );
        assert_eq!(script, Err(CannotKeepPort::NotInScript("--port".into())));
    }
}
