//! Reads what the protocols spell alike, or nearly, into the library's request.
//!
//! `field` reads a body's values, and `parsed` joins the other parts into one chat request.

pub mod caller;
pub mod changes;
pub mod constraint;
pub mod content;
pub mod field;
pub mod history;
pub mod images;
pub mod limits;
pub mod parsed;
pub mod sampling;
mod thinking;
pub mod tools;
pub mod warning;
