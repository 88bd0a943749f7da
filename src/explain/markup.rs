//! Undoing what chats, trackers and mail do to an error. They make a link of whatever looks like an
//! address.

use super::pattern;

/// The text without markup. Each link becomes the text that it shows, which is what was pasted.
pub fn removed(text: &str) -> String {
    let markdown = pattern!(r"\[([^\[\]]*)\]\s?\(\s*(?:https?|mailto):[^()]*\)");
    let slack = pattern!(r"<(?:https?|mailto):[^<>|]*\|([^<>]*)>");
    let jira = pattern!(r"\[([^\[\]|]*)\|https?:[^\[\]]*\]");
    // Mail puts the target after the text, and Markdown's autolink has only the target.
    let mail = pattern!(r"([A-Za-z0-9/])<https?://[^<>\s]*>");
    let autolink = pattern!(r"<(https?://[^<>]*)>");
    let line_break = pattern!(r"<br ?/?>");
    let styling = pattern!(r"</?(?:a|b|i|em|strong|code|pre|span)(?: [^<>]*=[^<>]*)?>|\*\*");
    let mut text = text.to_owned();
    for link in [markdown, slack, jira, mail, autolink] {
        text = link.replace_all(&text, "$1").into_owned();
    }
    styling
        .replace_all(&line_break.replace_all(&text, "\n"), "")
        .into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_becomes_its_text_and_other_brackets_stay() {
        for link in [
            "[https://a.svc:443/x](https://a.svc/x)",
            "<https://a.svc/x|https://a.svc:443/x>",
            "[https://a.svc:443/x|https://a.svc/x]",
            "https://a.svc:443/x<https://a.svc/x>",
            "<https://a.svc:443/x>",
            r#"**<a href="https://a.svc/x">https://a.svc:443/x</a>**"#,
        ] {
            assert_eq!(removed(link), "https://a.svc:443/x");
        }
        let plain = "[a] (b) <nil> []byte{0xa} [::1]:443";
        assert_eq!(removed(plain), plain);
    }
}
