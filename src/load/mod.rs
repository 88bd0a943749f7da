//! Sending reviews to a webhook, for `bench`, `replay` and `test`, without causing the outage that
//! they are meant to prevent.

mod defaults;
pub mod inputs;
pub mod live_reviews;
mod options;
pub mod schedule;
mod target;
mod template;

#[cfg(any(test, fuzzing))]
pub use defaults::before_mutation;
pub use inputs::{ReviewInputs, SentReviews};
pub use live_reviews::LiveReviewBuilder;
pub use options::LoadOptions;
pub use schedule::{Schedule, SendCounts, StopWhen};
pub use target::{LoadTarget, UrlOrWebhook, unusable_ca_bundle};
pub use template::ReviewTemplate;

// TRANSITIONAL: use LoadOptions, ReviewInputs, UrlOrWebhook, LoadTarget. The modules need no `pub`.
pub use self::{LoadOptions as Guards, ReviewInputs as Inputs, UrlOrWebhook as Where};
pub mod destination {
    pub use super::{LoadOptions as Guards, LoadTarget as Destination};
}
