//! Runs the transport's futures for blocking callers, and gives up on those that fall silent.

use std::io;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};

use super::retry::Failure;

const WORKERS: usize = 4;

pub struct Executor {
    /// Taken on drop.
    runtime: Option<Runtime>,
    pub handle: Handle,
    pub silence: Duration,
}

impl Executor {
    pub fn new(silence: Duration) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(WORKERS).enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime), silence })
    }

    /// Unlike tokio's `block_on`, this does not panic in a caller's own runtime.
    pub fn wait<F: Future>(&self, start: impl FnOnce() -> F) -> Result<F::Output, Failure> {
        let _context = self.handle.enter();
        let limited = tokio::time::timeout(self.silence, start());
        let silent = |_| Failure::Network(format!("nothing came for {} s", self.silence.as_secs()));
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
