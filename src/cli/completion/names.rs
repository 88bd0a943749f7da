//! Webhooks' names, from the cluster that the line selects.
//!
//! A child process fetches them after `setsid`. A credential plugin then has no terminal
//! to prompt on or write to, and ends with the child when the time is up.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::FromArgMatches;
use clap::error::ErrorKind;
use rustix::process::{Signal, kill_current_process_group, setsid};

use super::{PROGRAM, TypedLine, whole_command};
use crate::cli::flags::ClusterFlags;
use crate::cluster::kinds;
use crate::util::text::lossy;
use crate::webhooks::Registration;

/// The child's only argument.
pub const CHILD_ARGUMENT: &str = "__complete-webhooks";
/// The limit on the child, during which the shell is frozen. A cloud's credential plugin takes a
/// second or two of this.
const TIMEOUT: Duration = Duration::from_secs(3);

/// The names that fit the word at the cursor, one a line.
pub fn ask_cluster(line: &TypedLine) -> Result<String> {
    let mut child = Command::new(std::env::current_exe()?)
        .arg0(PROGRAM)
        .arg(CHILD_ARGUMENT)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let stdin = child.stdin.take();
    stdin
        .context("the child has no stdin")?
        .write_all(&serde_json::to_vec(line)?)?;
    Ok(lossy(&child.wait_with_output()?.stdout).into_owned())
}

/// The child's side of [`ask_cluster`].
pub fn fetch(request: &str) -> Result<String> {
    setsid()?;
    std::thread::spawn(|| {
        std::thread::sleep(TIMEOUT);
        crate::cluster::finish_token_refresh();
        kill_current_process_group(Signal::KILL)
    });
    let line: TypedLine = serde_json::from_str(request)?;
    let flags = cluster_flags(&line)?;
    let (_, typed) = line.flag_and_value();
    let _ = crate::tls::provider().as_ref().clone().install_default();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let webhooks = runtime.block_on(async {
        let cluster = flags.connect().await?.without_retries();
        // CRDs are many and large, so they are listed only on request.
        if typed.starts_with("conversion/") {
            let crds = cluster.configurations_of(kinds::CRDS).await?;
            Ok(Registration::all_in(&crds))
        } else {
            cluster.webhooks(None).await
        }
    });
    runtime.shutdown_background();
    let names = names_for(typed, &webhooks?);
    Ok(names.iter().map(|name| format!("{name}\n")).collect())
}

/// kubectl's flags on the line, also those after the cursor.
fn cluster_flags(line: &TypedLine) -> Result<ClusterFlags> {
    let stand_in = format!("{}name", line.flag_and_value().0);
    let after = line.after.iter().map(String::as_str);
    let words: Vec<_> = line.up_to(&stand_in).chain(after).collect();
    // Parsing stops at a wrong word, and a `--context` after it would be missed.
    if let Err(error) = whole_command().try_get_matches_from(&words)
        && error.kind() != ErrorKind::MissingRequiredArgument
    {
        return Err(error.into());
    }
    let matches = whole_command()
        .ignore_errors(true)
        .try_get_matches_from(&words)?;
    let (_, of_command) = matches.subcommand().context("no command is named")?;
    Ok(ClusterFlags::from_arg_matches(of_command)?)
}

/// The plainest way of naming webhooks that fits what is typed.
fn names_for(typed: &str, webhooks: &[Registration]) -> BTreeSet<String> {
    let forms: [fn(&Registration) -> String; 4] = [
        |webhook| webhook.name.clone(),
        |webhook| webhook.configuration.clone(),
        |webhook| format!("{}/{}", webhook.configuration, webhook.name),
        Registration::to_string,
    ];
    let fits = |name: &String| name.starts_with(typed) && name.split('/').all(is_plain);
    let mut lists = forms.iter().map(|form| {
        webhooks
            .iter()
            .map(form)
            .filter(fits)
            .collect::<BTreeSet<_>>()
    });
    lists.find(|names| !names.is_empty()).unwrap_or_default()
}

/// Whether a name needs no quotes, which bash does not add to a choice. That holds for every name
/// that an apiserver accepts.
fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_plainest_form_that_fits_is_offered_and_nothing_that_a_shell_would_run() {
        let names = ["a.io", "b.io", "a$(id).io", "a b", "a\nb", "a*", "--all"];
        let configuration = |kind: &str, name: &str, names: &[&str]| {
            let entry = |name| json!({"name": name, "clientConfig": {"url": "https://a"}});
            json!({
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": format!("{kind}WebhookConfiguration"),
                "metadata": {"name": name},
                "webhooks": names.iter().map(entry).collect::<Vec<_>>(),
            })
        };
        let webhooks = Registration::in_manifests(&[
            configuration("Validating", "policy", &names),
            configuration("Mutating", "labels", &["a.io"]),
        ]);
        assert_eq!(webhooks.len(), 8);
        for (typed, offered) in [
            ("", "a.io b.io"),
            ("a", "a.io"),
            ("po", "policy"),
            ("policy/", "policy/a.io policy/b.io"),
            ("mut", "mutating/labels/a.io"),
            ("z", ""),
        ] {
            let names = names_for(typed, &webhooks).into_iter().collect::<Vec<_>>();
            assert_eq!(names.join(" "), offered, "{typed}");
        }
    }
}
