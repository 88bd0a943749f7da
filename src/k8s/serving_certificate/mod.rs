//! A webhook's serving certificate: where its pods get it from, and reading it there.

mod discover;
mod mount;
mod secret;

pub use discover::{Hints, Source, find};
pub use mount::{Mount, certificate_mount, mounted_secrets};
use secret::KEY_NAMES;
