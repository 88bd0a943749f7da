//! A folder for each job. None imports another: what two of them need goes down a floor.

pub mod attach;
pub mod bench;
pub mod bypass;
pub mod check;
pub mod demo;
pub mod detach;
pub mod drill;
pub mod explain;
pub mod inject;
pub mod janitor;
pub mod proxy;
pub mod replay;
pub mod report;
pub mod status;
pub mod tail;
pub mod test;
pub mod top;
pub mod trace;
