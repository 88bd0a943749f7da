//! The flags and environment variables that a webhook's container is started with.

use std::sync::LazyLock;

use regex::Regex;

use super::WebhookWorkload;
use crate::util::json::Fields;

/// A flag with its value in one word of `command` or `args`. A shell script holds many of them.
static FLAG_WITH_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?:^|\s)(--?[A-Za-z][\w.-]*)(?:=| +)["']?([^\s"'\\;&|-][^\s"';&|]*)"#)
        .expect("the pattern is valid")
});

/// A flag or an environment variable, with the value that the manifest gives it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Setting<'a> {
    /// `--port`, or `WEBHOOK_PORT`.
    pub name: &'a str,
    pub value: &'a str,
    pub location: SettingLocation<'a>,
}

/// Where in the container a setting's value stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SettingLocation<'a> {
    /// In `word`, which is the item `index` of `command` or `args`, from the byte `offset` on.
    Argument {
        list: &'static str,
        index: usize,
        word: &'a str,
        offset: usize,
    },
    Variable,
}

impl Setting<'_> {
    /// The name in lower case and without punctuation, so that `--tlsSecretName`,
    /// `--tls-secret-name` and `TLS_SECRET_NAME` are the same.
    pub fn plain_name(&self) -> String {
        let letters = self.name.chars().filter(char::is_ascii_alphanumeric);
        letters.map(|letter| letter.to_ascii_lowercase()).collect()
    }

    /// Whether the plain name holds any of these.
    pub fn name_has(&self, parts: &[&str]) -> bool {
        let name = self.plain_name();
        parts.iter().any(|part| name.contains(part))
    }
}

impl WebhookWorkload {
    /// The flags of the webhook's container in their order, and then its variables.
    pub fn settings(&self) -> Vec<Setting<'_>> {
        let mut settings = Vec::new();
        let mut flag_before = None;
        for list in ["command", "args"] {
            for (index, word) in self.container[list].list("").iter().enumerate() {
                let word = word.text("");
                let at = |offset| SettingLocation::Argument {
                    list,
                    index,
                    word,
                    offset,
                };
                if let Some(name) = flag_before.take()
                    && !word.starts_with('-')
                    && !word.contains(char::is_whitespace)
                {
                    settings.push(Setting {
                        name,
                        value: word,
                        location: at(0),
                    });
                }
                for found in FLAG_WITH_VALUE.captures_iter(word) {
                    if let (Some(name), Some(value)) = (found.get(1), found.get(2)) {
                        settings.push(Setting {
                            name: name.as_str(),
                            value: value.as_str(),
                            location: at(value.start()),
                        });
                    }
                }
                if word.starts_with('-') && !word.contains(['=', ' ']) {
                    flag_before = Some(word);
                }
            }
        }
        for variable in self.container.list("/env") {
            if let Some(value) = variable["value"].as_str() {
                settings.push(Setting {
                    name: variable.text("/name"),
                    value,
                    location: SettingLocation::Variable,
                });
            }
        }
        settings
    }

    /// A value with each `$(VARIABLE)` filled in as the kubelet would, if the manifest gives them.
    pub fn expand(&self, value: &str) -> Option<String> {
        let mut expanded = value.to_owned();
        for variable in self.container.list("/env").iter().rev() {
            let is_namespace =
                variable.text("/valueFrom/fieldRef/fieldPath") == "metadata.namespace";
            let known = if is_namespace {
                Some(self.namespace.as_str())
            } else {
                variable["value"].as_str()
            };
            if let Some(known) = known {
                expanded = expanded.replace(&format!("$({})", variable.text("/name")), known);
            }
        }
        Some(expanded).filter(|expanded| !expanded.contains('$'))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_flag_is_read_in_each_spelling_and_inside_a_script() {
        let workload = WebhookWorkload::sample(json!({
            "command": ["sh", "-c", "init && exec server --addr=':8443' --level 2 --quiet"],
            "args": ["--a=1", "-b", "2", "--switch", "--c", "x y"],
            "env": [{"name": "D", "value": "4"}, {"name": "E", "valueFrom": {}}],
        }));
        let settings = workload.settings();
        let read: Vec<_> = settings.iter().map(|one| (one.name, one.value)).collect();
        let expected = [
            ("--addr", ":8443"),
            ("--level", "2"),
            ("--a", "1"),
            ("-b", "2"),
            ("D", "4"),
        ];
        assert_eq!(read, expected);
    }

    #[test]
    fn a_variable_is_filled_in_only_where_the_manifest_gives_it() {
        let namespace = json!({"fieldRef": {"fieldPath": "metadata.namespace"}});
        let workload = WebhookWorkload::sample(json!({"env": [
            {"name": "NS", "valueFrom": namespace},
            {"name": "NAME", "value": "$(NS)-ca"},
        ]}));
        assert_eq!(workload.expand("$(NAME)").as_deref(), Some("hooks-ca"));
        assert_eq!(workload.expand("$(POD)"), None);
    }
}
