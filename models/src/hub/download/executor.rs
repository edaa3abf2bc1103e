//! Runs the transport's futures for blocking callers, and gives up on those that fall silent.

use std::io;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};

use super::retry::HubError;

const WORKERS: usize = 4;

pub struct Executor {
    /// The runtime, until `drop` takes it to shut it down.
    runtime: Option<Runtime>,
    pub handle: Handle,
    pub idle_timeout: Duration,
}

impl Executor {
    pub fn new(idle_timeout: Duration) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(WORKERS).enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime), idle_timeout })
    }

    /// Unlike tokio's `block_on`, this does not panic in a caller's own runtime.
    pub fn wait<F: Future>(&self, start: impl FnOnce() -> F) -> Result<F::Output, HubError> {
        let _context = self.handle.enter();
        let limited = tokio::time::timeout(self.idle_timeout, start());
        let silent = |_| HubError::Network(format!("nothing came for {} s", self.idle_timeout.as_secs()));
        pollster::block_on(tokio::task::unconstrained(limited)).map_err(silent)
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
