//! Pages of HTML. Each is one document, whose Content-Security-Policy lets nothing run or load but
//! its own script and style.

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::Tone;
use crate::util::text::printable_lines;

const SHARED_STYLE: &str = include_str!("style.css");

/// A whole page of HTML.
pub struct Page {
    pub html: String,
    /// Its Content-Security-Policy, for a server to send as a header too.
    pub policy: String,
}

/// What one page has that the others do not.
pub struct PageParts<'a> {
    /// One word, for the title and the body's class.
    pub name: &'a str,
    pub body: &'a str,
    /// CSS beyond what all pages share.
    pub style: &'a str,
    pub script: Option<&'a str>,
    /// The policy's `connect-src`: where the script may connect to.
    pub connect: &'a str,
}

/// Whether a file that starts with this text is a page of this name.
pub fn starts_like(start: &str, name: &str) -> bool {
    start.starts_with("<!doctype html>") && start.contains(&title(name))
}

/// Text as an element's content. What would reorder a line is spelled out, as on a terminal.
pub fn escape(raw: &str) -> String {
    printable_lines(raw)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
}

/// An element round markup that is already escaped.
pub fn element(tag: &str, class: &str, markup: &str) -> String {
    format!("<{tag} class=\"{class}\">{markup}</{tag}>\n")
}

/// The top of a page: its name, what it is about, and its verdict. `verdict` is markup.
pub fn opening(name: &str, about: &str, tone: Tone, verdict: &str) -> String {
    let about = element("span", "dim", &escape(about));
    let verdict = element("div", &format!("card verdict {}", tone.class()), verdict);
    format!("<header><h1>webhook-tap {name}</h1>{about}</header>\n{verdict}")
}

fn title(name: &str) -> String {
    format!("<title>webhook-tap {name}</title>")
}

/// The source expression by which a policy allows this inline script or style.
fn hash_source(text: &str) -> String {
    let hash = BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes()));
    format!("'sha256-{hash}'")
}

impl PageParts<'_> {
    pub fn assemble(self) -> Page {
        let Self {
            name,
            body,
            connect,
            ..
        } = self;
        // A browser hashes the text after it has turned CRLF, which a checkout may have, into LF.
        let style = [SHARED_STYLE, self.style].concat().replace('\r', "");
        let style_source = hash_source(&style);
        let script_source = self.script.map_or("'none'".into(), hash_source);
        let policy = format!(
            "default-src 'none'; script-src {script_source}; style-src {style_source}; \
             img-src data:; connect-src {connect}; base-uri 'none'; form-action 'none'; \
             require-trusted-types-for 'script'"
        );
        let element = |script| format!("<script type=\"module\">{script}</script>\n");
        let script = self.script.map(element).unwrap_or_default();
        let title = title(name);
        let html = format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"{policy}\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             {title}\n<link rel=\"icon\" href=\"data:,\">\n<style>{style}</style>\n\
             <body class=\"{name}\">\n{body}{script}</body>\n</html>\n"
        );
        Page { html, policy }
    }
}
