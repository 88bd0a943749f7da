//! Naming a conversion webhook, whose errors give a kind where commands take a CRD.

use crate::util::text::plural_of;

/// The caveat that is added to an error whose webhook was named by `webhook`.
pub const PLURAL_IS_GUESSED: &str =
    " The CRD's plural is guessed from the kind; `kubectl get crd` has the real one.";

/// The name by which commands know a kind's conversion webhook.
pub fn webhook(group: &str, kind: &str) -> String {
    format!("conversion/{}.{group}", plural_of(kind))
}
