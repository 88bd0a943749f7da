//! Sending reviews to a webhook, for `bench`, `replay` and `test`, without causing the outage that
//! they are meant to prevent.

mod defaults;
mod inputs;
mod live_reviews;
mod options;
mod schedule;
mod target;
mod template;

#[cfg(any(test, fuzzing))]
pub use defaults::before_mutation;
pub use inputs::{ReviewCounts, ReviewInputs};
pub use live_reviews::LiveReviewBuilder;
pub use options::LoadOptions;
pub use schedule::{LATE_AFTER, Schedule, SendCounts, StopWhen};
pub use target::{LoadTarget, UrlOrWebhook, unusable_ca_bundle};
pub use template::ReviewTemplate;
