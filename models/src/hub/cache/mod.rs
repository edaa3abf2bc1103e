//! The hub's cache on disk: finds, lists, verifies and removes models, without the network.

pub mod copies;
pub mod digest;
pub mod inventory;
pub mod layout;
pub mod removal;
