//! Each page is one document. Its policy lets nothing run or load but its own script and style.

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::Report;
use crate::files::FileKind;

pub const REPORT_FILE: FileKind = FileKind {
    name: "a report's page",
    starts_like: |start| {
        start.starts_with("<!doctype html>") && start.contains("<title>webhook-tap report</title>")
    },
};

const STYLE: &str = include_str!("assets/style.css");
const SHARED: [&str; 3] = [
    include_str!("assets/common.js"),
    include_str!("assets/chart.js"),
    include_str!("assets/detail.js"),
];

pub struct Page {
    pub html: String,
    pub policy: String,
}

pub fn live() -> Page {
    assemble(
        "live",
        include_str!("assets/live.html"),
        include_str!("assets/live.js"),
        "'self'",
    )
}

pub fn report(report: &Report) -> serde_json::Result<String> {
    // Without a `<`, no name or message can end the element that holds the data.
    let data = serde_json::to_string(report)?.replace('<', "\\u003c");
    let markup = include_str!("assets/report.html");
    let body = format!("{markup}<script type=\"application/json\" id=\"data\">{data}</script>\n");
    Ok(assemble("report", &body, include_str!("assets/report.js"), "'none'").html)
}

fn assemble(title: &str, body: &str, script: &str, connect: &str) -> Page {
    // The modules become one, so their imports of each other go. Each must be on one line.
    let lines = SHARED
        .into_iter()
        .chain([script])
        .flat_map(str::lines)
        .filter(|line| !line.starts_with("import "));
    let script = lines.collect::<Vec<_>>().join("\n");
    // A browser hashes the text after it has turned CRLF, which a checkout may have, into LF.
    let style = STYLE.replace('\r', "");
    let [script_hash, style_hash] =
        [&script, &style].map(|text| BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes())));
    let policy = format!(
        "default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'sha256-{style_hash}'; img-src data:; \
         connect-src {connect}; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    );
    let html = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"{policy}\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>webhook-tap {title}</title>\n<link rel=\"icon\" href=\"data:,\">\n<style>{style}</style>\n\
         <body class=\"{title}\">\n{body}<script type=\"module\">{script}</script>\n</body>\n</html>\n"
    );
    Page { html, policy }
}
