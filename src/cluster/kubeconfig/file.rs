//! One kubeconfig file. No error quotes a value, since any may be a credential.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use kube::config::{AuthInfo, Cluster};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::input::at_most;
use crate::util::json::Fields;
use crate::util::text::decode;
use crate::yaml;

/// The largest kubeconfig that is read.
const MAX_FILE_SIZE: usize = 64 << 20;
/// The only extension that is read. A credential plugin is told what it holds.
const PLUGIN_EXTENSION: &str = "client.authentication.k8s.io/exec";
/// The fields whose relative paths start at the kubeconfig's folder.
const PATH_FIELDS: [&str; 4] = [
    "/certificate-authority",
    "/client-certificate",
    "/client-key",
    "/tokenFile",
];
/// The fields that hold base64, which may be wrapped over several lines.
const BASE64_FIELDS: [&str; 3] = [
    "/certificate-authority-data",
    "/client-certificate-data",
    "/client-key-data",
];

/// One context of a kubeconfig. As in Go, a field that is not set is empty, and the empty name can
/// refer to an entry.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ContextEntry {
    pub cluster: String,
    pub user: String,
    pub namespace: String,
}

/// One YAML document of a kubeconfig, with each entry beside its name.
pub struct KubeconfigDocument {
    pub current_context: String,
    pub contexts: Vec<(String, ContextEntry)>,
    pub clusters: Vec<(String, Cluster)>,
    pub users: Vec<(String, AuthInfo)>,
}

/// The documents of a file, or `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<KubeconfigDocument>>> {
    let name = path.display();
    let bytes = match std::fs::File::open(path).and_then(|file| at_most(file, MAX_FILE_SIZE)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        read => read.with_context(|| name.to_string())?,
    };
    let bytes =
        bytes.with_context(|| format!("{name} is larger than {} MiB", MAX_FILE_SIZE >> 20))?;
    let folder = std::path::absolute(path)?.with_file_name("");
    let documents = parse(&decode(&bytes), &folder);
    (documents.map(Some)).with_context(|| format!("{name} is not a valid kubeconfig"))
}

/// The documents of a file in `folder`. kubectl stops after the first document, so a fault in a
/// later one does not count.
pub fn parse(text: &str, folder: &Path) -> Result<Vec<KubeconfigDocument>> {
    let only_first = |_| yaml::first_document(text, MAX_FILE_SIZE).map(|first| vec![first]);
    let values = yaml::documents(text).or_else(only_first).map_err(|fault| {
        let position = match fault {
            yaml::Error::At { line, .. } => format!(" at line {line}"),
            _ => String::new(),
        };
        anyhow!("its YAML breaks{position} (look for tabs, stray text or a wrong indent)")
    })?;
    let mut documents = values
        .iter()
        .map(|value| KubeconfigDocument::new(value, folder));
    let first = documents.next().transpose()?;
    Ok(first.into_iter().chain(documents.flatten()).collect())
}

impl KubeconfigDocument {
    fn new(value: &Value, folder: &Path) -> Result<Self> {
        ensure!(
            value.is_object() || value.is_null(),
            "it is not a mapping with clusters, users and contexts"
        );
        Ok(Self {
            current_context: name_in(value, "current-context")?,
            contexts: entries(value, "context", folder)?,
            clusters: entries(value, "cluster", folder)?,
            users: entries(value, "user", folder)?,
        })
    }
}

fn name_in(holder: &Value, field: &str) -> Result<String> {
    match &holder[field] {
        Value::Null => Ok(String::new()),
        Value::String(name) => Ok(name.clone()),
        _ => bail!("a {field} is not text; put it in quotes"),
    }
}

/// The list of clusters, users or contexts. `kind` is the singular.
fn entries<T: DeserializeOwned>(
    document: &Value,
    kind: &str,
    folder: &Path,
) -> Result<Vec<(String, T)>> {
    let list = match &document[format!("{kind}s")] {
        Value::Null => &Vec::new(),
        Value::Array(list) => list,
        _ => bail!("{kind}s is not a list; start each entry with `- `"),
    };
    let entry = |item: &Value| {
        let name = name_in(item, "name")?;
        let fields = normalized(&item[kind], folder);
        let typed = T::deserialize(&fields).map_err(|_| {
            let field = mistyped_field::<T>(&fields).unwrap_or("content");
            anyhow!("the {kind} {name:?} has the wrong type of value as its {field}")
        })?;
        Ok((name, typed))
    };
    let items = list.iter().filter(|item| !item.is_null());
    items.map(entry).collect()
}

/// The first field whose value does not deserialize. serde's own message would quote the value.
fn mistyped_field<T: DeserializeOwned>(fields: &Value) -> Option<&str> {
    let mut fields = fields.as_object()?.iter();
    let (name, _) = fields.find(|(name, value)| T::deserialize(json!({*name: value})).is_err())?;
    Some(name)
}

/// An entry's fields, spelled so that they mean to kube's types what they mean to client-go's.
fn normalized(saved: &Value, folder: &Path) -> Value {
    let mut fields = match saved {
        Value::Null => json!({}),
        other => other.clone(),
    };
    drop_unset(&mut fields);
    if let Some(fields) = fields.as_object_mut() {
        let extensions = saved.list("/extensions").iter();
        let for_plugin = extensions.filter(|one| one["name"] == PLUGIN_EXTENSION);
        let for_plugin =
            for_plugin.map(|one| json!({"name": PLUGIN_EXTENSION, "extension": one["extension"]}));
        fields.insert("extensions".into(), for_plugin.collect());
    }
    let mut path_fields = PATH_FIELDS.to_vec();
    // A bare command is looked up on PATH.
    if fields.text("/exec/command").contains('/') {
        path_fields.push("/exec/command");
    }
    for pointer in path_fields {
        if let Some(Value::String(path)) = fields.pointer_mut(pointer) {
            *path = resolved(folder, Path::new(path)).display().to_string();
        }
    }
    for pointer in BASE64_FIELDS {
        if let Some(Value::String(data)) = fields.pointer_mut(pointer) {
            data.retain(|c| !c.is_whitespace());
        }
    }
    fields
}

/// Removes nulls and empty strings, which Go does not tell from a field that is left out.
fn drop_unset(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null() && value != "");
            fields.values_mut().for_each(drop_unset);
        }
        Value::Array(items) => {
            for item in items {
                match item {
                    Value::Null => *item = "".into(),
                    _ => drop_unset(item),
                }
            }
        }
        _ => {}
    }
}

/// The path from `folder`. As in Go, `..` is taken off the path as it is written, wherever a link
/// in it leads.
fn resolved(folder: &Path, path: &Path) -> PathBuf {
    if path.is_absolute() {
        return path.into();
    }
    let mut whole = PathBuf::new();
    for part in folder.join(path).components() {
        match part {
            Component::ParentDir => {
                whole.pop();
            }
            other => whole.push(other),
        }
    }
    whole
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_is_placed_and_never_quoted() {
        for (text, cause) in [
            ("users:\n- user: {token: hunter2\n", "at line"),
            ("users:\n- user:\n\ttoken: hunter2\n", "at line 3"),
            ("users:\n- user:\n    token: *hunter2\n", "YAML breaks"),
            ("users:\n- user:\n    token: \"hunter2\\q\"\n", "at line 3"),
            ("users: [{name: a, user: {token: [hunter2]}}]", "its token"),
            ("users: [{name: a, user: {exec: hunter2}}]", "its exec"),
            ("users: [{name: a, user: hunter2}]", "its content"),
            ("users: {token: hunter2}", "not a list"),
            ("hunter2", "not a mapping"),
            ("users: [{name: 2024, user: {token: hunter2}}]", "in quotes"),
        ] {
            let error = format!("{:#}", parse(text, Path::new("/")).err().unwrap());
            assert!(
                error.contains(cause) && !error.contains("hunter2"),
                "{text}: {error}"
            );
        }
    }

    #[test]
    fn paths_start_at_the_folder_of_the_file_but_a_bare_command_does_not() {
        let saved = json!({"tokenFile": "../t", "client-key": "/k", "exec": {"command": "aws"}});
        let fields = normalized(&saved, Path::new("/home/.kube"));
        let paths = ["/tokenFile", "/client-key", "/exec/command"].map(|at| fields.text(at));
        assert_eq!(paths, ["/home/t", "/k", "aws"]);
    }
}
