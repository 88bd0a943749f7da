//! Tests against the real thing. They are ignored unless `scripts/test` runs them.

mod backends;
mod conversion;
mod differential;
mod key_formats;
mod sidecar;
mod traces;
