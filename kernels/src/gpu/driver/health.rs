//! Whether a device can still be used.

use std::sync::{Arc, OnceLock};

/// Any thread may ask, even while another waits for the device.
#[derive(Clone, Default)]
pub struct DeviceHealth(Arc<OnceLock<String>>);

impl DeviceHealth {
    /// Why the device is lost to this process, if it is.
    pub fn failure(&self) -> Option<&str> {
        self.0.get().map(String::as_str)
    }

    /// Keeps the first cause, and gives it.
    pub(super) fn fail(&self, cause: String) -> &str {
        self.0.get_or_init(|| cause)
    }
}
