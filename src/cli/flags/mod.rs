//! Groups of flags that several commands take, and the settings that they become.

mod cluster;
mod load;
mod pods;
mod records;

pub use cluster::ClusterFlags;
pub use load::{TargetFlags, parse_rate};
pub use pods::{OtlpFlags, PlacementFlags, ResourceFlags, default_image};
pub use records::{CaptureFlags, FilterFlags, LiveViewFlags};
