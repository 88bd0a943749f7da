//! The live view and the report, each as one document.

use serde::Serialize;

use super::{Call, Report};
use crate::output::FileKind;
pub use crate::output::page::Page;
use crate::output::page::{Parts, starts_like};

pub const REPORT_FILE: FileKind = FileKind {
    name: "a report's page",
    starts_like: |start| starts_like(start, "report"),
};

/// Each comes after those that it imports.
const SHARED: [&str; 9] = [
    include_str!("assets/common.js"),
    include_str!("assets/time.js"),
    include_str!("assets/totals.js"),
    include_str!("assets/causes.js"),
    include_str!("assets/plot.js"),
    include_str!("assets/chart.js"),
    include_str!("assets/row.js"),
    include_str!("assets/detail.js"),
    include_str!("assets/list.js"),
];

/// The markup that both pages have, by the comment that it replaces.
const PIECES: [(&str, &str); 3] = [
    ("<!-- chart -->", include_str!("assets/chart.html")),
    ("<!-- calls -->", include_str!("assets/calls.html")),
    ("<!-- pane -->", include_str!("assets/pane.html")),
];

pub fn live() -> Page {
    assemble(
        "live",
        include_str!("assets/live.html"),
        &[
            include_str!("assets/filters.js"),
            include_str!("assets/status.js"),
            include_str!("assets/live.js"),
        ],
        "'self'",
    )
}

pub fn report(report: &Report) -> serde_json::Result<String> {
    #[derive(Serialize)]
    struct Data<'a> {
        #[serde(flatten)]
        report: &'a Report<'a>,
        examples: &'a [Call<'a>],
    }
    let examples = &report.examples;
    // Without a `<`, no name or message can end the element that holds the data.
    let data = serde_json::to_string(&Data { report, examples })?.replace('<', "\\u003c");
    let markup = include_str!("assets/report.html");
    let body = format!("{markup}<script type=\"application/json\" id=\"data\">{data}</script>\n");
    Ok(assemble(
        "report",
        &body,
        &[include_str!("assets/report.js")],
        "'none'",
    )
    .html)
}

fn assemble(name: &str, body: &str, scripts: &[&str], connect: &str) -> Page {
    // The modules become one, so their imports of each other go. Each must be on one line.
    let lines = SHARED
        .iter()
        .chain(scripts)
        .flat_map(|script| script.lines())
        .filter(|line| !line.starts_with("import "));
    let script = lines.collect::<Vec<_>>().join("\n");
    let body = (PIECES.iter()).fold(body.to_owned(), |body, (mark, piece)| {
        body.replacen(mark, piece, 1)
    });
    let parts = Parts {
        name,
        body: &body,
        style: include_str!("assets/view.css"),
        script: Some(&script),
        connect,
    };
    parts.assemble()
}
