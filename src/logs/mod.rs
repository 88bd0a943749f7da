//! Reading logs: cutting one into entries, and making records of what the apiserver wrote.

mod apiserver_log;
mod audit_event;
mod audit_reader;
mod audited_request;
mod call_failure;
pub mod chunks;
mod duplicates;
mod wrappings;

pub use audit_reader::{AuditCounts, AuditReader, EntryKind, may_hold_audit_events};
pub use audited_request::AuditedRequest;
pub use duplicates::DuplicateFilter;
