//! `test` against scripted webhooks.

mod bugs;
mod guide;
pub mod injector;
mod outputs;
mod sound;

use serde_json::Value;

use crate::bench::{CommandOutput, TestFolder};
use crate::support::webhook::Webhook;

fn tested(desk: &TestFolder, webhook: &Webhook, flags: &str) -> CommandOutput {
    CommandOutput::of(&mut desk.command(&format!("test {}/mutate {flags}", webhook.url())))
}

/// The checks with this result.
#[track_caller]
pub fn named<'a>(ran: &'a CommandOutput, result: &str) -> Vec<&'a str> {
    let checks = ran.json["checks"].as_array().expect(&ran.stderr).iter();
    let matching = checks.filter(|check| check["result"] == result);
    matching
        .map(|check| check["name"].as_str().unwrap())
        .collect()
}

#[track_caller]
pub fn check<'a>(ran: &'a CommandOutput, name: &str) -> &'a Value {
    let mut checks = ran.json["checks"].as_array().expect(&ran.stderr).iter();
    checks.find(|check| check["name"] == name).unwrap()
}

#[track_caller]
pub fn evidence<'a>(ran: &'a CommandOutput, name: &str) -> &'a str {
    check(ran, name)["evidence"].as_str().unwrap()
}
