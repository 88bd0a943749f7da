//! Pods: the specs of ours, uploading the binary into one, their logs and their status.

pub mod logs;
pub mod spec;
pub mod status;
pub mod upload;

pub use status::PodFields;
