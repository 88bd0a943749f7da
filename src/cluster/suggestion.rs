//! Commands that a message suggests. Pasted without the flags that this one was given, they would
//! go to another cluster.

use std::sync::OnceLock;

use super::ClusterOptions;
use crate::util::text::shell_word;

/// A process reaches one cluster.
static FLAGS: OnceLock<Vec<String>> = OnceLock::new();

pub(super) fn aim_at(access: &ClusterOptions) {
    FLAGS.get_or_init(|| access.flags());
}

/// `webhook-tap ARGUMENTS`, with the flags that picked the cluster, but no token.
pub fn suggest(arguments: &str) -> String {
    with_flags(arguments, FLAGS.get().map_or(&[], Vec::as_slice))
}

fn with_flags(arguments: &str, flags: &[String]) -> String {
    // After the name of some commands, `--user` is a filter.
    let (before, after): (Vec<_>, _) = flags.iter().partition(|flag| flag.starts_with("--user="));
    let words = |flags: Vec<&String>| -> String {
        let quoted = flags.into_iter().map(|flag| shell_word(flag));
        quoted.map(|word| format!(" {word}")).collect()
    };
    format!("webhook-tap{} {arguments}{}", words(before), words(after))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suggestion_picks_the_same_cluster_and_holds_no_secret() {
        let access = ClusterOptions {
            context: Some("my prod".into()),
            user: Some("ops".into()),
            server: Some("https://me:hunter2@a:6443".into()),
            token: Some("hunter2".into()),
            ..ClusterOptions::default()
        };
        assert_eq!(
            with_flags("tail a", &access.flags()),
            "webhook-tap --user=ops tail a '--context=my prod' --server=https://a:6443"
        );
    }
}
