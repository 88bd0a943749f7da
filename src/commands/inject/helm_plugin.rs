//! `inject` as a post-renderer: a plugin for Helm 4, whose script Helm 3 can run too.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde_json::json;

use crate::output::FileKind;
use crate::yaml::to_yaml;

pub const NAME: &str = "webhook-tap";
pub const SCRIPT: &str = "post-renderer";

const MANIFEST_FILE: FileKind = FileKind {
    name: "the manifest of our plugin",
    starts_like: |start| {
        let has_line = |wanted: &str| start.lines().any(|line| line == wanted);
        has_line(&format!("name: {NAME}")) && start.contains("postrenderer/v1")
    },
};
const SCRIPT_FILE: FileKind = FileKind {
    name: "the script of our plugin",
    starts_like: |start| {
        start.starts_with("#!") && start.contains(r#"/webhook-tap" inject --post-render"#)
    },
};

/// Where the `helm` on the PATH would find it.
pub fn default_folder() -> Result<PathBuf> {
    // Helm 3 complains of this plugin's format on every run.
    if ask_helm(&["version", "--short"])?.starts_with("v3.") {
        bail!(
            "Helm 3 takes no such plugin; give a FOLDER here, and give helm --post-renderer \
             FOLDER/{SCRIPT}"
        );
    }
    let folders = ask_helm(&["env", "HELM_PLUGINS"])?;
    let first = std::env::split_paths(folders.trim())
        .next()
        .filter(|folder| *folder != PathBuf::new());
    Ok(first
        .context("helm names no folder for plugins; give one")?
        .join(NAME))
}

fn ask_helm(arguments: &[&str]) -> Result<String> {
    let output = Command::new("helm").args(arguments).output();
    let output =
        output.context("cannot run helm; put it on the PATH, or give the plugin's folder")?;
    if !output.status.success() {
        bail!(
            "helm {} failed: {}",
            arguments.join(" "),
            String::from_utf8_lossy(&output.stderr).trim()
        );
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

pub fn write(folder: &Path) -> Result<()> {
    let [manifest, script, link] = ["plugin.yaml", SCRIPT, NAME].map(|name| folder.join(name));
    let command = json!({"command": format!("${{HELM_PLUGIN_DIR}}/{SCRIPT}")});
    let plugin = json!({
        "apiVersion": "v1",
        "type": "postrenderer/v1",
        "name": NAME,
        "version": env!("CARGO_PKG_VERSION"),
        "runtime": "subprocess",
        "runtimeConfig": {"platformCommand": [command]},
    });
    let files = [
        (MANIFEST_FILE, &manifest, to_yaml(&plugin)),
        (
            SCRIPT_FILE,
            &script,
            include_str!("post-renderer.sh").into(),
        ),
    ];
    for (kind, path, _) in &files {
        kind.check(path)
            .with_context(|| path.display().to_string())?;
    }
    if link.exists() && !link.is_symlink() {
        bail!(
            "{} is in the way, and is left as it is; give an empty folder",
            link.display()
        );
    }
    let write_all = || -> Result<()> {
        std::fs::create_dir_all(folder)?;
        if link.is_symlink() {
            std::fs::remove_file(&link)?;
        }
        std::os::unix::fs::symlink(std::env::current_exe()?, &link)?;
        for (kind, path, content) in &files {
            kind.replace(path, content)?;
        }
        let executable = std::fs::Permissions::from_mode(0o755);
        Ok(std::fs::set_permissions(&script, executable)?)
    };
    write_all().with_context(|| format!("cannot write the plugin to {}", folder.display()))
}
