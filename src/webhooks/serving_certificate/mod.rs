//! A webhook's serving certificate: where its key may be, finding it there, and following it.

mod locate;
mod mirror;
mod secret;
mod sources;

pub use locate::{
    NotInASecret, OwnCertificate, SecretAccess, locate_key, own_certificate, stored_certificate,
};
pub use mirror::{KeySearch, MirrorTask};
pub use secret::why_unusable;
pub use sources::{KeyHints, KeySources};
