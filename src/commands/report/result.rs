//! A report, as JSON gives it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::advice::Advice;
use super::requests::RequestLists;
use super::senders::UserCalls;
use crate::record::{Cause, Note};
use crate::view::call::RecordWithAdvice;
use crate::view::causes::{CauseSummary, FailingPod};
use crate::view::timeline::TimelinePoint;
use crate::view::totals::{CallTotals, TimeRange};

/// What the calls in some logs add up to.
#[derive(Serialize)]
pub struct CallReport<'a> {
    #[serde(flatten)]
    pub totals: CallTotals,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    pub skipped_lines: u64,
    pub duplicates: u64,
    /// What is approximate, cut or left out.
    pub caveats: Vec<String>,
    pub webhooks: Vec<GroupTotals<'a>>,
    pub kinds: Vec<GroupTotals<'a>>,
    pub failures: Vec<CauseSummary<'a>>,
    pub failing_pod: Option<FailingPod<'a>>,
    pub notes: &'a BTreeMap<Note, u64>,
    pub unchecked: Vec<UncheckedCalls<'a>>,
    pub senders: Vec<UserCalls<'a>>,
    pub slowest: Vec<RecordWithAdvice<'a>>,
    pub advice: Vec<Advice>,
    /// What only an audit log shows.
    #[serde(flatten)]
    pub requests: Option<RequestLists<'a>>,
    /// The report of the audit logs, if there are records of a proxy too. A call may be in both.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audit_log: Option<Box<Self>>,
    pub timeline: Vec<TimelinePoint>,
    /// What a slice of the page's chart opens.
    #[serde(skip)]
    pub examples: Vec<RecordWithAdvice<'a>>,
}

/// The totals of the calls to one webhook, or about one kind.
#[derive(Serialize)]
pub struct GroupTotals<'a> {
    pub name: &'a str,
    #[serde(flatten)]
    pub totals: CallTotals,
}

/// A request that was admitted although the call to its webhook failed.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct UncheckedRequest {
    pub namespace: Option<String>,
    pub kind: Option<String>,
    pub name: Option<String>,
    pub subresource: Option<String>,
    pub operation: Option<String>,
    pub user: Option<String>,
    pub webhook: Option<String>,
    pub cause: Option<Cause>,
}

/// How often and when one such request was admitted unchecked.
#[derive(Serialize)]
pub struct UncheckedCalls<'a> {
    #[serde(flatten)]
    pub object: &'a UncheckedRequest,
    pub calls: u64,
    #[serde(flatten)]
    pub period: TimeRange,
}
