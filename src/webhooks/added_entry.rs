//! The names of the entries that a session adds to someone else's webhook configuration.

/// The ending of a copy's name, after the original's name and the session's id.
const COPY_DOMAIN: &str = ".copy.webhook-tap.invalid";
/// The ending of a marker's name, after a number and the session's id.
const MARKER_DOMAIN: &str = ".marker.webhook-tap.invalid";
/// The longest name that a webhook may have.
const MAX_NAME_LENGTH: usize = 253;

/// What the name of such an entry tells.
#[derive(Debug, PartialEq)]
pub struct AddedEntry<'a> {
    pub session: &'a str,
    /// The webhook whose calls it takes. A marker, which takes only our dry runs, has none.
    pub original: Option<&'a str>,
}

impl<'a> AddedEntry<'a> {
    /// `None` if the name is not one of ours.
    pub fn of(name: &'a str) -> Option<Self> {
        if let Some(rest) = name.strip_suffix(MARKER_DOMAIN) {
            let (_, session) = rest.rsplit_once('.')?;
            let original = None;
            return Some(Self { session, original });
        }
        let (original, session) = name.strip_suffix(COPY_DOMAIN)?.rsplit_once('.')?;
        let original = Some(original);
        Some(Self { session, original })
    }

    /// The name of a webhook's copy. A name that would be too long loses its end.
    pub fn copy_name(original: &str, session: &str) -> String {
        let ending = format!(".{session}{COPY_DOMAIN}");
        let room = MAX_NAME_LENGTH.saturating_sub(ending.len());
        let start = original.get(..room).unwrap_or(original);
        format!("{}{ending}", start.trim_end_matches(['.', '-']))
    }

    pub fn marker_name(number: usize, session: &str) -> String {
        format!("{number}.{session}{MARKER_DOMAIN}")
    }
}

/// The name of the webhook that this one is a copy of, or else its own.
pub fn original_name(name: &str) -> &str {
    let added = AddedEntry::of(name);
    added.and_then(|added| added.original).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_back_its_session_and_its_original() {
        let copy = AddedEntry::copy_name("a.example.com", "0a1b");
        assert_eq!(AddedEntry::of(&copy).unwrap().session, "0a1b");
        assert_eq!(original_name(&copy), "a.example.com");
        let marker = AddedEntry::marker_name(1, "0a1b");
        assert_eq!(AddedEntry::of(&marker).unwrap().session, "0a1b");
        assert_eq!(original_name(&marker), marker);
        assert_eq!(AddedEntry::of("a.copy.example.com"), None);
        let longest = AddedEntry::copy_name(&"a.".repeat(126), "0a1b2");
        assert!(longest.len() <= MAX_NAME_LENGTH && !longest.contains(".."));
    }
}
