//! The operations that a stream takes, and their capture into a graph.
//!
//! Invariant: a graph keeps the addresses and parameters that it was captured with, as on a GPU. They are
//! checked each time it runs, so a replay into freed memory is a fault.

use std::sync::Arc;

use super::error::{CuResult, Error, Result, misuse};
use super::handle::Handle;
use crate::execute::{DecodedKernel, GridLaunch};

// The values of `CUstreamCaptureMode` that forbid calls: on every thread, and on the capturing one.
const GLOBAL: i32 = 0;
const THREAD_LOCAL: i32 = 1;

pub enum StreamOp {
    Launch(Arc<DecodedKernel>, GridLaunch),
    Fill { to: u64, value: u8, len: usize },
    Copy { to: u64, from: u64, len: usize },
    Upload { to: u64, host: usize, len: usize },
    ReadBack { host: usize, from: u64, len: usize },
}

pub type Graph = Arc<Vec<StreamOp>>;

/// A stream's handle, and for the per-thread stream its thread.
pub type StreamKey = (Handle, usize);

pub struct Capture {
    mode: i32,
    thread: usize,
    /// The operations so far, or `None` once a forbidden call has invalidated the capture.
    ops: Option<Vec<StreamOp>>,
}

impl Capture {
    pub fn new(mode: i32, thread: usize) -> Self {
        Self { mode, thread, ops: Some(Vec::new()) }
    }

    /// Whether the capture's mode forbids a thread the calls that involve the host.
    pub fn restricts(&self, thread: usize) -> bool {
        self.mode == GLOBAL || self.mode == THREAD_LOCAL && self.thread == thread
    }

    pub fn record(&mut self, op: StreamOp) -> Result {
        self.ops.as_mut().ok_or(Error::Refused(CuResult::CaptureInvalidated))?.push(op);
        Ok(())
    }

    /// Refuses the forbidden call that `what` names. The capture can then only fail.
    pub fn invalidate(&mut self, what: &str) -> Result {
        self.ops = None;
        misuse(CuResult::CaptureUnsupported, format!("{what} is not allowed while a graph is being captured"))
    }

    pub fn finish(self) -> Result<Graph> {
        self.ops.map(Arc::new).ok_or(Error::Refused(CuResult::CaptureInvalidated))
    }
}
