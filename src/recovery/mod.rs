//! Whether a cluster comes back once webhooks' pods are lost. `drill` and `check` both ask this.
//!
//! Only `read` does I/O. The rest is a pure function of the objects that were read:
//!
//! 1. `model` finds each webhook's pods, and the pods that every node needs.
//! 2. `writes` has what the apiserver must admit for each of those to return.
//! 3. `gates` says which webhooks refuse such a write while they are down.
//! 4. `order` brings back whatever can return, and finds the cycles that keep the rest down.
//! 5. `outcome` breaks each cycle with an `exemption`, until all returns.

mod exemption;
mod gates;
mod model;
mod order;
mod outcome;
pub mod read;
#[cfg(test)]
mod tests;
mod writes;

pub use exemption::Exemption;
pub use gates::{delays_leader_election, gates_own_configuration, may_gate};
pub use model::{BackendAddress, ClusterModel};
pub use outcome::{Cycle, Loss, NodeGate, Outcome, Recovery, gates_new_nodes};
pub use writes::Stage;
