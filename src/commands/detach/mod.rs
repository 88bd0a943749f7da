//! `detach`
