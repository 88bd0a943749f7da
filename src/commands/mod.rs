//! A folder for each job. None imports another: what two of them need goes down a floor.

pub mod bench;
pub mod check;
pub mod demo;
pub mod inject;
pub mod redirect;
pub mod tail;
pub mod top;
pub mod trace;
pub mod view;
