//! What each call of the API does to the driver's state.

mod devices;
mod memory;
mod modules;
mod streams;
