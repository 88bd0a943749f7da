//! The parts of a URL that can hold a token or a password: its user, its query and its fragment.

use super::WITHHELD;

/// The URL without those parts. It need not be valid, since an error may quote what the user typed.
pub fn without_url_secrets(url: &str) -> String {
    let host_start = url.find("://").map_or(0, |at| at + "://".len());
    let (scheme, rest) = url.split_at(host_start);
    let query_start = rest.find(['?', '#']).unwrap_or(rest.len());
    match rest.rfind('@') {
        None => format!("{scheme}{}", &rest[..query_start]),
        Some(at) if at < query_start => format!("{scheme}{WITHHELD}{}", &rest[at..query_start]),
        // Either the password has a `?` or the query has an `@`.
        Some(_) => format!("{scheme}{WITHHELD}"),
    }
}

/// The password of each URL in the text, or its user if that stands alone, as a token does.
pub fn passwords_in_urls(text: &str) -> impl Iterator<Item = &str> {
    text.split("://").skip(1).filter_map(|rest| {
        let authority = rest.split(['/', ' ', '\n', '"']).next()?;
        let (user, _) = authority.rsplit_once('@')?;
        Some(user.split_once(':').map_or(user, |(_, password)| password))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_loses_its_user_and_its_query_however_it_is_written() {
        for (url, shown) in [
            ("https://a:1/b?token=c#d", "https://a:1/b"),
            ("https://u:p@s/s@a/b?c", "https://[withheld]@a/b"),
            ("https://u:p?s@a/b", "https://[withheld]"),
            ("u:p@a", "[withheld]@a"),
            ("policy.example.com", "policy.example.com"),
        ] {
            assert_eq!(without_url_secrets(url), shown);
        }
        let passwords: Vec<_> = passwords_in_urls("a://u:p@h/x@y b://t@h c://h").collect();
        assert_eq!(passwords, ["p", "t"]);
    }
}
