//! kubectl's flags. A command gets them all by flattening `ClusterFlags`, and they may then also
//! come before its name.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use clap::{Arg, ArgAction, Args, Command};

use crate::cluster::{Cluster, ClusterOptions};
use crate::util::units::parse_duration;

/// The ids of the two flags whose usual names a command may have taken for something else.
const USER: &str = "kube_user";
const NAMESPACE: &str = "kube_namespace";

// It has no `Debug`, so that the token cannot be logged.
#[derive(Clone, Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    kubeconfig: Option<OsString>,
    /// The context in it [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The cluster in it [default: the context's]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// The user in it [default: the context's]
    #[arg(long, value_name = "NAME")]
    kube_user: Option<String>,
    /// The apiserver [default: the cluster's]
    #[arg(long, short, value_name = "URL")]
    server: Option<String>,
    /// A bearer token for the apiserver [default: the user's credentials]
    #[arg(long, allow_hyphen_values = true)]
    token: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", value_name = "USER")]
    impersonate: Option<String>,
    /// A group to impersonate, with --as; repeatable
    #[arg(long, value_name = "GROUP")]
    as_group: Vec<String>,
    /// The namespace of objects that name none [default: the context's]
    #[arg(long, value_name = "NS")]
    kube_namespace: Option<String>,
    /// How long one request to the apiserver may take; streams are not cut [default: 40s]
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    request_timeout: Option<Duration>,
}

impl ClusterFlags {
    /// As with kubectl, a flag that is empty or zero counts as not given.
    pub fn access(&self) -> ClusterOptions {
        let given = |value: &Option<String>| value.clone().filter(|text| !text.is_empty());
        let kubeconfig = self.kubeconfig.as_ref().filter(|path| !path.is_empty());
        ClusterOptions {
            kubeconfig: kubeconfig.map(Into::into),
            context: given(&self.context),
            cluster: given(&self.cluster),
            user: given(&self.kube_user),
            server: given(&self.server),
            token: given(&self.token),
            impersonate: given(&self.impersonate),
            impersonate_groups: self.as_group.clone(),
            namespace: given(&self.kube_namespace),
            request_timeout: self.request_timeout.filter(|time| !time.is_zero()),
        }
    }

    pub async fn connect(&self) -> Result<Cluster> {
        self.access().connect().await
    }

    /// Adds the flags to the top command, and settles their names there and in each command below.
    pub fn everywhere(top: Command) -> Command {
        let top = top.args(Self::augment_args(Command::new("ours")).get_arguments());
        with_usual_names(top).mut_subcommands(with_usual_names)
    }

    /// Repeats the flags that come before the command's name just after it, unless that command
    /// reaches no cluster. A line that does not parse is left for `top` to explain.
    pub fn repeated_after_name(top: &Command, line: Vec<OsString>) -> Vec<OsString> {
        let opening = Command::new("opening")
            .args(top.get_arguments())
            .disable_help_flag(true)
            .allow_external_subcommands(true);
        let Ok(matches) = opening.try_get_matches_from(&line) else {
            return line;
        };
        let Some((name, rest)) = matches.subcommand() else {
            return line;
        };
        if !top.find_subcommand(name).is_some_and(has_flags) {
            return line;
        }
        let mut repeated = Vec::new();
        for flag in top.get_arguments().filter(|flag| !flag.is_global_set()) {
            let long = match flag.get_id().as_str() {
                USER => "kube-user",
                _ => flag.get_long().unwrap_or_default(),
            };
            for value in matches
                .get_raw(flag.get_id().as_str())
                .into_iter()
                .flatten()
            {
                repeated.push(OsString::from_iter([format!("--{long}=").as_ref(), value]));
            }
        }
        let after_name = line.len() - rest.get_raw("").map_or(0, |words| words.len());
        [&line[..after_name], &repeated, &line[after_name..]].concat()
    }
}

fn has_flags(command: &Command) -> bool {
    command.get_arguments().any(|flag| flag.get_id() == USER)
}

/// `--user` and `--namespace` are ours unless the command has a flag of that name.
fn with_usual_names(command: Command) -> Command {
    if !has_flags(&command) {
        return command;
    }
    let is_free = |name: &str| !command.get_arguments().any(|flag| is_called(flag, name));
    let (user_is_free, namespace_is_free) = (is_free("user"), is_free("namespace"));
    let ours = ClusterFlags::augment_args(Command::new("ours"));
    command.mut_args(|flag| {
        let id = flag.get_id().clone();
        let is_ours = ours.get_arguments().any(|one| *one.get_id() == id);
        let takes_one = matches!(flag.get_action(), ArgAction::Set);
        // As with kubectl the last wins, so that a flag in an alias can be overridden.
        let flag = if takes_one && (is_ours || is_called(&flag, "namespace")) {
            flag.overrides_with(&id)
        } else {
            flag
        };
        match id.as_str() {
            USER if user_is_free => flag.long("user").alias("kube-user"),
            NAMESPACE if namespace_is_free => flag.long("namespace").short('n'),
            NAMESPACE => flag.hide(true),
            _ => flag,
        }
    })
}

fn is_called(flag: &Arg, name: &str) -> bool {
    flag.get_long() == Some(name)
        || flag
            .get_all_aliases()
            .is_some_and(|all| all.contains(&name))
}

/// A bare number is seconds, as in kubectl.
fn parse_timeout(text: &str) -> Result<Duration, String> {
    match text.parse::<u64>() {
        Ok(seconds) => parse_duration(&format!("{seconds}s")),
        Err(_) => parse_duration(text),
    }
}
