//! The active sessions as a table.

use super::{ActiveSessions, WebhookInSession};
use crate::cluster::suggest;
use crate::output::Style;
use crate::output::table::table;
use crate::session::undo_record::SessionState;
use crate::util::text::printable;

/// The table, and then the command that ends each session that is overdue.
pub fn text(sessions: &ActiveSessions, style: Style) -> String {
    if sessions.active.is_empty() {
        return "Nothing is redirected or bypassed.\n".into();
    }
    let titles = ["WEBHOOK", "KIND", "BY", "EXPIRES", "STATE"];
    let mut text = table(&titles, sessions.active.iter().map(row), style);
    for overdue in sessions.active.iter().filter(|one| one.overdue) {
        let detach = suggest(&format!("detach {}", printable(&overdue.webhook)));
        text += &format!("OVERDUE: run `{detach}`\n");
    }
    text
}

fn row(one: &WebhookInSession) -> Vec<String> {
    let state = match one.state {
        _ if one.overdue => "OVERDUE",
        SessionState::Restored => "restored, cleaning up",
        state => state.as_str(),
    };
    let cells = [
        &one.webhook,
        one.kind.as_str(),
        &one.by,
        &one.expires,
        state,
    ];
    cells.map(String::from).into()
}
