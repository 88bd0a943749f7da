//! Naming a conversion webhook, whose errors give a kind where commands take a CRD.

/// The caveat that is added to an error whose webhook was named by `webhook`.
pub const PLURAL_IS_GUESSED: &str =
    " The CRD's plural is guessed from the kind; `kubectl get crd` has the real one.";

/// The name by which commands know a kind's conversion webhook. `kind` is in lower case.
pub fn webhook(group: &str, kind: &str) -> String {
    let is_consonant_y = |stem: &&str| !stem.ends_with(['a', 'e', 'i', 'o', 'u']);
    let plural = match kind.strip_suffix('y').filter(is_consonant_y) {
        Some(stem) => format!("{stem}ies"),
        None if ["ss", "us", "is", "as", "x", "z", "ch", "sh"]
            .iter()
            .any(|end| kind.ends_with(end)) =>
        {
            format!("{kind}es")
        }
        None if kind.ends_with('s') => kind.to_owned(),
        None => format!("{kind}s"),
    };
    format!("conversion/{plural}.{group}")
}
