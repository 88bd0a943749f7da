//! The flags that say which records are shown and kept, and where.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::capture;
use crate::output::{RecordFormat, ResultFormat};
use crate::record::{Outcome, RecordFilter};
use crate::util::units::{parse_duration, parse_size};
use crate::view::{LiveAddress, LiveView};

impl ValueEnum for ResultFormat {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Text, Self::Json]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(match self {
            Self::Text => "text",
            Self::Json => "json",
        }))
    }
}

impl ValueEnum for RecordFormat {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Table, Self::Json]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(match self {
            Self::Table => "table",
            Self::Json => "json",
        }))
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Filters, which must all hold")]
pub struct FilterFlags {
    /// Only calls that failed
    #[arg(long)]
    failed: bool,
    /// Only calls with this outcome; repeatable
    #[arg(long, value_name = "OUTCOME")]
    outcome: Vec<Outcome>,
    /// Only calls that took longer
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slower_than: Option<Duration>,
    /// Only objects of this kind or resource, such as Pod or pods; repeatable
    #[arg(long)]
    kind: Vec<String>,
    /// Only objects in this namespace; repeatable
    #[arg(long, value_name = "NAMESPACE")]
    object_namespace: Vec<String>,
    /// Only requests by this user; repeatable
    #[arg(long, value_name = "USER")]
    request_user: Vec<String>,
}

impl From<FilterFlags> for RecordFilter {
    fn from(flags: FilterFlags) -> Self {
        Self {
            failed: flags.failed,
            outcomes: flags.outcome,
            slower_than: flags.slower_than,
            kinds: flags.kind,
            namespaces: flags.object_namespace,
            users: flags.request_user,
        }
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Capture")]
pub struct CaptureFlags {
    /// Also keep redacted requests and answers in this file, for `replay` and `bench`
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// Stop capturing at this size
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = parse_size)]
    capture_limit: u64,
    /// One more place in the object to redact, such as /spec/users/*/password; repeatable
    #[arg(long, value_name = "PATH")]
    redact: Vec<String>,
    /// A place in the object whose free text is kept, such as /data or /spec; repeatable
    #[arg(long, value_name = "PATH")]
    keep: Vec<String>,
    /// Keep `env` values in the capture, passwords too. For a test cluster
    #[arg(long)]
    keep_env: bool,
}

impl From<CaptureFlags> for capture::CaptureOptions {
    fn from(flags: CaptureFlags) -> Self {
        Self {
            file: flags.capture,
            size_limit: flags.capture_limit,
            redact: flags.redact,
            keep: flags.keep,
            keep_env: flags.keep_env,
        }
    }
}

#[derive(Clone, clap::Args)]
pub struct LiveViewFlags {
    /// Serve the live view here: PORT on loopback, or HOST:PORT. It has no login
    #[arg(long, value_name = "ADDR")]
    ui_listen: Option<LiveAddress>,
}

impl LiveViewFlags {
    pub fn start(&self) -> Result<LiveView> {
        LiveView::at(self.ui_listen.clone())
    }
}
