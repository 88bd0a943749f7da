//! Sending reviews to a webhook, for `bench`, `replay` and `test`, without causing the outage that
//! they are meant to prevent.

mod defaults;
pub mod destination;
pub mod inputs;
pub mod live_reviews;
pub mod schedule;

#[cfg(any(test, fuzzing))]
pub use defaults::before_mutation;
pub use destination::{Guards, Where};
pub use inputs::Inputs;
