//! A webhook's serving certificate: where its pods get it from, and reading it there.

mod discover;
mod kept;
mod mount;
mod names;
mod secret;
mod settings;
mod source;
mod volume;

pub use discover::{Hints, find};
pub use kept::Kept;
pub use mount::{
    NotInASecret, OwnCertificate, mounted_secrets, own_certificate, stored_certificate,
};
use names::KEY_NAMES;
pub use source::Source;
