//! kubectl's flags. They are global, so they may come before or after the name of any command. A
//! command that reaches a cluster reads them by flattening `ClusterFlags`.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::cluster::{Cluster, ClusterOptions};
use crate::util::units::parse_duration;

/// The id of `--namespace`. A command may have a flag of its own with this id, which then also gets
/// a value that comes before the command's name.
const NAMESPACE: &str = "namespace";
const AS_GROUP_HELP: &str = "A group to impersonate, with --as; repeatable";

// The flags that pick a cluster and an identity. It has no `Debug`, so that the token cannot be
// logged. This is no doc comment, because clap would show one as each command's description.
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
    user: Option<String>,
    /// The apiserver [default: the cluster's]
    #[arg(long, short, value_name = "URL")]
    server: Option<String>,
    /// A bearer token for the apiserver [default: the user's credentials]
    #[arg(long, allow_hyphen_values = true)]
    token: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", value_name = "USER")]
    impersonate: Option<String>,
    #[arg(long, value_name = "GROUP", help = AS_GROUP_HELP)]
    as_group: Vec<String>,
    // The top command's `--as-group`. kubectl adds up the groups on both sides of the command's
    // name, and under one id clap would keep only those after it.
    #[arg(long, value_name = "GROUP", hide = true)]
    leading_as_group: Vec<String>,
    /// How long one request to the apiserver may take; streams are not cut [default: 40s]
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    request_timeout: Option<Duration>,
    #[command(flatten)]
    namespace: NamespaceFlag,
}

impl ClusterFlags {
    /// What the flags say. As with kubectl, one that is empty or zero counts as not given.
    pub fn options(&self) -> ClusterOptions {
        let given = |value: &Option<String>| value.clone().filter(|text| !text.is_empty());
        let kubeconfig = self.kubeconfig.as_ref().filter(|path| !path.is_empty());
        ClusterOptions {
            kubeconfig: kubeconfig.map(Into::into),
            context: given(&self.context),
            cluster: given(&self.cluster),
            user: given(&self.user),
            server: given(&self.server),
            token: given(&self.token),
            impersonate: given(&self.impersonate),
            impersonate_groups: [&self.leading_as_group[..], &self.as_group].concat(),
            namespace: given(&self.namespace.0),
            request_timeout: self.request_timeout.filter(|time| !time.is_zero()),
        }
    }

    pub async fn connect(&self) -> Result<Cluster> {
        self.options().connect().await
    }

    /// Adds the flags to the top command as global ones, and completes each command below it.
    pub fn add_to(top: Command) -> Command {
        let as_global = |flag: Arg| match flag.get_id().as_str() {
            "as_group" => None,
            "leading_as_group" => Some(
                flag.long("as-group")
                    .help(AS_GROUP_HELP)
                    .hide(false)
                    .global(true),
            ),
            _ => Some(flag.global(true)),
        };
        top.args(definitions().into_iter().filter_map(as_global))
            .mut_subcommands(with_all_flags)
    }
}

// The value of `--namespace`. It defines no flag, because many commands define their own.
#[derive(Clone)]
struct NamespaceFlag(Option<String>);

impl FromArgMatches for NamespaceFlag {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.try_get_one(NAMESPACE).ok().flatten().cloned()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for NamespaceFlag {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

/// Every flag of `ClusterFlags`, and `--namespace`.
fn definitions() -> Vec<Arg> {
    let namespace = Arg::new(NAMESPACE)
        .long("namespace")
        .short('n')
        .value_name("NS")
        .help("The namespace of objects that name none [default: the context's]");
    let holder = ClusterFlags::augment_args(Command::new("holder")).arg(namespace);
    holder.get_arguments().cloned().map(last_wins).collect()
}

/// Gives a command the flags that it lacks. One that reaches no cluster ignores them, as
/// `kubectl completion` does, so its help leaves them out.
fn with_all_flags(mut command: Command) -> Command {
    let has = |command: &Command, id: &str| command.get_arguments().any(|one| one.get_id() == id);
    let reaches_cluster = has(&command, "kubeconfig");
    for flag in definitions() {
        let id = flag.get_id().clone();
        command = if has(&command, id.as_str()) {
            command.mut_args(|own| {
                if *own.get_id() == id {
                    last_wins(own)
                } else {
                    own
                }
            })
        } else {
            command.arg(flag.hide(!reaches_cluster))
        };
    }
    command
}

/// Lets a flag with one value be given again, as kubectl does, so that one in an alias can be
/// overridden.
fn last_wins(flag: Arg) -> Arg {
    let id = flag.get_id().clone();
    match flag.get_action() {
        ArgAction::Set => flag.overrides_with(id),
        _ => flag,
    }
}

/// Reads a duration. A bare number is seconds, as in kubectl.
fn parse_timeout(text: &str) -> Result<Duration, String> {
    match text.parse::<u64>() {
        Ok(seconds) => parse_duration(&format!("{seconds}s")),
        Err(_) => parse_duration(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::whole_command;

    /// Each command that reaches a cluster, with the arguments that it requires.
    const COMMANDS: [&str; 12] = [
        "attach a",
        "bench a",
        "bypass a",
        "check",
        "detach a",
        "inject a",
        "replay a --to a",
        "status",
        "tail a",
        "test a",
        "top",
        "trace deploy/a",
    ];

    fn matches_of(line: &str) -> ArgMatches {
        let words = format!("webhook-tap {line}");
        let parsed = whole_command().try_get_matches_from(words.split(' '));
        let mut matches = parsed.unwrap_or_else(|error| panic!("{line}: {error}"));
        matches.remove_subcommand().unwrap().1
    }

    fn options_of(line: &str) -> ClusterOptions {
        ClusterFlags::from_arg_matches(&matches_of(line))
            .unwrap()
            .options()
    }

    #[test]
    fn user_and_namespace_reach_every_command_from_either_side_and_the_last_wins() {
        for command in COMMANDS {
            // `bypass` requires a command to run.
            let ending = if command == "bypass a" {
                " -- true"
            } else {
                ""
            };
            for line in [
                format!("--user ops -n shop {command}"),
                format!("--user old --user older -n shop {command} --user ops"),
                format!("-nshop {command} --user old --user=ops"),
            ] {
                let options = options_of(&format!("{line}{ending}"));
                assert_eq!(options.user.as_deref(), Some("ops"), "{line}");
                assert_eq!(options.namespace.as_deref(), Some("shop"), "{line}");
            }
        }
    }

    #[test]
    fn user_filters_no_call_and_has_no_other_name() {
        for command in ["attach a", "tail a"] {
            let filtering = options_of(&format!("{command} --request-user ann"));
            assert_eq!(filtering.user, None);
            let matches = matches_of(&format!("{command} --user ops"));
            assert!(!matches.contains_id("request_user"));
            let old_name = format!("webhook-tap {command} --kube-user ops");
            assert!(
                whole_command()
                    .try_get_matches_from(old_name.split(' '))
                    .is_err()
            );
        }
    }

    #[test]
    fn groups_on_both_sides_of_the_name_add_up() {
        for line in [
            "--as-group a status --as-group b",
            "--as-group a --as-group b status",
            "status --as-group a --as-group b",
        ] {
            assert_eq!(options_of(line).impersonate_groups, ["a", "b"], "{line}");
        }
    }

    #[test]
    fn a_command_that_reaches_no_cluster_accepts_the_flags_and_does_not_show_them() {
        matches_of("--context a version --user b");
        let mut top = whole_command();
        top.build();
        for (name, is_shown) in [("version", false), ("status", true)] {
            let help = top
                .find_subcommand_mut(name)
                .unwrap()
                .render_long_help()
                .to_string();
            assert_eq!(help.contains("--kubeconfig"), is_shown, "{help}");
            assert_eq!(help.contains("--namespace"), is_shown, "{help}");
            assert!(!help.contains("leading"), "{help}");
        }
    }
}
