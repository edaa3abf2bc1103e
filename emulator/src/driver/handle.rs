//! The numbers by which a program names what the driver has made.

use super::error::{CuResult, Result, misuse};

/// A context, module, function, stream, event or graph. For a stream, zero is the default one.
pub type Handle = usize;

pub fn invalid_handle<T>(kind: &str, handle: Handle) -> Result<T> {
    misuse(CuResult::InvalidHandle, format!("{handle:#x} is not a live {kind}"))
}
