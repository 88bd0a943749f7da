//! The policy in kubectl's preferences file, kuberc, on which credential plugins may run.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use crate::util::json::Fields;
use crate::util::text::decode;

/// The versions of kuberc that can hold a policy.
const VERSIONS: [&str; 2] = ["kubectl.config.k8s.io/v1", "kubectl.config.k8s.io/v1beta1"];

/// The program to run for a plugin's `command`, or an error if the policy forbids it.
pub fn permitted_program(command: &str) -> Result<PathBuf> {
    let Some((path, preferences)) = read()? else {
        return Ok(command.into());
    };
    apply_policy(&preferences, command, find_program).with_context(|| {
        format!(
            "the kuberc {} does not let the credential plugin {command} run",
            path.display()
        )
    })
}

/// The kuberc's path and its preferences. As with kubectl, a file that cannot be read is an error
/// only if `KUBERC` names it.
fn read() -> Result<Option<(PathBuf, Value)>> {
    let named = std::env::var_os("KUBERC").filter(|value| !value.is_empty());
    let is_switched_off =
        std::env::var("KUBECTL_KUBERC").is_ok_and(|on| on.eq_ignore_ascii_case("false"));
    if is_switched_off || named.as_ref().is_some_and(|value| value == "off") {
        return Ok(None);
    }
    let in_home = || Some(std::env::home_dir()?.join(".kube/kuberc"));
    let Some(path) = named.as_ref().map(PathBuf::from).or_else(in_home) else {
        return Ok(None);
    };
    let documents = match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => return Ok(None),
        Err(error) => Err(anyhow!(error)),
        Ok(bytes) => crate::yaml::documents(&decode(&bytes)).map_err(Into::into),
    };
    let is_preference = |document: &Value| {
        document["kind"] == "Preference" && VERSIONS.contains(&document.text("/apiVersion"))
    };
    match documents.with_context(|| format!("cannot read the kuberc {}", path.display())) {
        Ok(documents) => Ok(documents
            .into_iter()
            .find(is_preference)
            .map(|found| (path, found))),
        Err(error) if named.is_some() => Err(error),
        Err(error) => {
            tracing::warn!("{error:#}");
            Ok(None)
        }
    }
}

/// A policy that is mistyped permits nothing. Under an allowlist the result is the path that was
/// checked, so that the plugin's own `env` cannot lead to another program.
pub fn apply_policy(
    preferences: &Value,
    command: &str,
    find_program: impl Fn(&str) -> Option<PathBuf>,
) -> Result<PathBuf> {
    let policy = &preferences["credentialPluginPolicy"];
    let allowlist = &preferences["credentialPluginAllowlist"];
    if policy != "Allowlist" {
        ensure!(
            allowlist.is_null(),
            "it has a credentialPluginAllowlist, but its policy is not Allowlist"
        );
        return match policy.as_str() {
            _ if policy.is_null() => Ok(command.into()),
            Some("" | "AllowAll") => Ok(command.into()),
            Some("DenyAll") => bail!("its credentialPluginPolicy is DenyAll"),
            _ => bail!("its credentialPluginPolicy is not AllowAll, DenyAll or Allowlist"),
        };
    }
    let mut allowed = Vec::new();
    for entry in allowlist.as_array().into_iter().flatten() {
        // `name` is the field's first spelling.
        match (entry.text("/command"), entry.text("/name")) {
            ("", "") => bail!("an entry of its credentialPluginAllowlist has no command"),
            (only, "") | ("", only) => allowed.push(only),
            _ => bail!("an entry of its credentialPluginAllowlist has both a command and a name"),
        }
    }
    let program = find_program(command).context("it is not found, so it cannot be checked")?;
    let is_it = |entry: &&str| find_program(entry).as_ref() == Some(&program);
    ensure!(
        allowed.iter().any(is_it),
        "{} is not in its credentialPluginAllowlist",
        program.display()
    );
    Ok(program)
}

/// The executable that a command names. As in Go, links are not followed, and a relative folder
/// on `PATH` does not count.
fn find_program(command: &str) -> Option<PathBuf> {
    let is_executable = |path: &PathBuf| {
        let metadata = path.metadata();
        metadata.is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    };
    if command.contains('/') {
        return Some(PathBuf::from(command)).filter(is_executable);
    }
    let folders = std::env::var_os("PATH")?;
    let mut paths = std::env::split_paths(&folders).map(|folder| folder.join(command));
    paths
        .find(is_executable)
        .filter(|path| Path::is_absolute(path))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_plugin_runs_only_if_a_sound_policy_permits_it() {
        let on_path = |command: &str| Some(Path::new("/bin").join(command));
        for (policy, allowlist, command, expected) in [
            (json!(null), json!(null), "aws", Some("aws")),
            (json!("AllowAll"), json!(null), "aws", Some("aws")),
            (json!("DenyAll"), json!(null), "aws", None),
            (json!("denyall"), json!(null), "aws", None),
            (json!(false), json!(null), "aws", None),
            (json!(null), json!([{"command": "aws"}]), "aws", None),
            (json!("Allowlist"), json!(null), "aws", None),
            (
                json!("Allowlist"),
                json!([{"command": "aws"}]),
                "/bin/aws",
                Some("/bin/aws"),
            ),
            (
                json!("Allowlist"),
                json!([{"name": "/bin/aws"}]),
                "aws",
                Some("/bin/aws"),
            ),
            (
                json!("Allowlist"),
                json!([{"command": "aws"}]),
                "/tmp/aws",
                None,
            ),
            (
                json!("Allowlist"),
                json!([{"command": "aws"}, {}]),
                "aws",
                None,
            ),
        ] {
            let preferences =
                json!({"credentialPluginPolicy": policy, "credentialPluginAllowlist": allowlist});
            let program = apply_policy(&preferences, command, on_path).ok();
            assert_eq!(
                program,
                expected.map(PathBuf::from),
                "{preferences} {command}"
            );
        }
    }
}
