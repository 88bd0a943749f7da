//! The pages of the live view and of `report`. Their scripts import each other, so they stay in one
//! folder.

use crate::output::page::{Page, PageParts};

/// The scripts that both pages have, each after those that it imports.
const SHARED_SCRIPTS: [&str; 9] = [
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
const SHARED_MARKUP: [(&str, &str); 3] = [
    ("<!-- chart -->", include_str!("assets/chart.html")),
    ("<!-- calls -->", include_str!("assets/calls.html")),
    ("<!-- pane -->", include_str!("assets/pane.html")),
];

/// The page of the live view, which polls `/calls`.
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

/// The page of `report`, with the JSON that its script shows.
pub fn report(json: &str) -> Page {
    // Without a `<`, no name or message can end the element that holds the data.
    let data = json.replace('<', "\\u003c");
    let markup = include_str!("assets/report.html");
    let body = format!("{markup}<script type=\"application/json\" id=\"data\">{data}</script>\n");
    let script = include_str!("assets/report.js");
    assemble("report", &body, &[script], "'none'")
}

fn assemble(name: &str, body: &str, scripts: &[&str], connect: &str) -> Page {
    // The modules become one, so their imports of each other go. Each must be on one line.
    let lines = SHARED_SCRIPTS
        .iter()
        .chain(scripts)
        .flat_map(|script| script.lines())
        .filter(|line| !line.starts_with("import "));
    let script = lines.collect::<Vec<_>>().join("\n");
    let mut body = body.to_owned();
    for (comment, markup) in SHARED_MARKUP {
        body = body.replacen(comment, markup, 1);
    }
    let parts = PageParts {
        name,
        body: &body,
        style: include_str!("assets/view.css"),
        script: Some(&script),
        connect,
    };
    parts.assemble()
}
