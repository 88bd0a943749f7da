//! `janitor`
