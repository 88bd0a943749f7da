//! The live view and the report, each as one document.

use super::Report;
use crate::files::FileKind;
pub use crate::files::page::Page;
use crate::files::page::{Parts, starts_like};

pub const REPORT_FILE: FileKind = FileKind {
    name: "a report's page",
    starts_like: |start| starts_like(start, "report"),
};

const SHARED: [&str; 3] = [
    include_str!("assets/common.js"),
    include_str!("assets/chart.js"),
    include_str!("assets/detail.js"),
];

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

fn assemble(name: &str, body: &str, script: &str, connect: &str) -> Page {
    // The modules become one, so their imports of each other go. Each must be on one line.
    let lines = SHARED
        .into_iter()
        .chain([script])
        .flat_map(str::lines)
        .filter(|line| !line.starts_with("import "));
    let script = lines.collect::<Vec<_>>().join("\n");
    let parts = Parts {
        name,
        body,
        style: "",
        script: Some(&script),
        connect,
    };
    parts.assemble()
}
