//! Streams, and the graphs that are captured from them.
//!
//! Invariant: a graph keeps the addresses and parameters that it was captured with, as on a card. They are
//! checked each time it runs, so a replay into freed memory is a fault.

use std::sync::Arc;

use super::cards::this_thread;
use super::memory::pinned_bytes;
use super::{Code, Driver, Error, Handle, Result, misuse, unknown};
use crate::machine::{Kernel, Launch};

// The handles of the default streams.
const LEGACY: [Handle; 2] = [0, 1];
const PER_THREAD: Handle = 2;

// The values of `CUstreamCaptureMode` that forbid calls: on every thread, and on the capturing one.
const GLOBAL: i32 = 0;
const THREAD_LOCAL: i32 = 1;

pub enum Work {
    Launch(Arc<Kernel>, Launch),
    Fill { to: u64, value: u8, len: usize },
    Copy { to: u64, from: u64, len: usize },
    Upload { to: u64, host: usize, len: usize },
    ReadBack { host: usize, from: u64, len: usize },
}

pub type Graph = Arc<Vec<Work>>;

/// A stream's handle, and for the per-thread stream its thread.
pub type StreamKey = (Handle, usize);

pub struct Capture {
    mode: i32,
    thread: usize,
    /// `None` once a forbidden call has spoilt the capture.
    work: Option<Vec<Work>>,
}

impl Driver {
    pub fn create_stream(&mut self) -> Result<Handle> {
        let card = self.current_card()?;
        let handle = self.new_handle();
        self.streams.insert(handle, card);
        Ok(handle)
    }

    pub fn destroy_stream(&mut self, stream: Handle) -> Result {
        if self.streams.remove(&stream).is_none() {
            return unknown("stream", stream);
        }
        self.captures.remove(&key(stream));
        Ok(())
    }

    pub fn synchronize_stream(&mut self, stream: Handle) -> Result {
        self.forbid_on_stream("a synchronisation", stream)?;
        Ok(self.report.event("sync")?)
    }

    pub fn synchronize(&mut self) -> Result {
        self.current_card()?;
        self.forbid_in_capture("a synchronisation")?;
        Ok(self.report.event("sync")?)
    }

    /// `mode` is a `CUstreamCaptureMode`.
    pub fn begin_capture(&mut self, stream: Handle, mode: i32) -> Result {
        if LEGACY.contains(&stream) {
            return misuse(
                Code::CaptureUnsupported,
                "the default stream cannot be captured; create a stream",
            );
        }
        if self.is_capturing(stream)? {
            return misuse(Code::IllegalState, "the stream is already being captured");
        }
        self.captures.insert(key(stream), Capture { mode, thread: this_thread(), work: Some(Vec::new()) });
        Ok(())
    }

    pub fn is_capturing(&self, stream: Handle) -> Result<bool> {
        self.stream_card(stream)?;
        Ok(self.captures.contains_key(&key(stream)))
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let Some(capture) = self.captures.remove(&key(stream)) else {
            return misuse(Code::IllegalState, "the stream is not being captured");
        };
        let work = capture.work.ok_or(Error::Refused(Code::CaptureInvalidated))?;
        self.report.event("capture")?;
        Ok(self.add_graph(Arc::new(work)))
    }

    pub fn instantiate_graph(&mut self, graph: Handle) -> Result<Handle> {
        Ok(self.add_graph(self.graph(graph)?))
    }

    pub fn launch_graph(&mut self, graph: Handle, stream: Handle) -> Result {
        self.forbid_on_stream("a graph launch", stream)?;
        let graph = self.graph(graph)?;
        self.report.event("graph_launch")?;
        graph.iter().try_for_each(|work| self.run(work, true))
    }

    pub fn destroy_graph(&mut self, graph: Handle) -> Result {
        if self.graphs.remove(&graph).is_some() { Ok(()) } else { unknown("graph", graph) }
    }

    fn add_graph(&mut self, graph: Graph) -> Handle {
        let handle = self.new_handle();
        self.graphs.insert(handle, graph);
        handle
    }

    fn graph(&self, handle: Handle) -> Result<Graph> {
        self.graphs.get(&handle).cloned().map_or_else(|| unknown("graph", handle), Ok)
    }

    pub(super) fn stream_card(&self, stream: Handle) -> Result<usize> {
        match self.streams.get(&stream) {
            Some(card) => Ok(*card),
            None if stream <= PER_THREAD => self.current_card(),
            None => unknown("stream", stream),
        }
    }

    /// Refuses a call that involves the host, if a capture's mode forbids this thread to make it.
    pub(crate) fn forbid_in_capture(&mut self, what: &str) -> Result {
        let thread = this_thread();
        let forbids = |capture: &&mut Capture| {
            capture.mode == GLOBAL || capture.mode == THREAD_LOCAL && capture.thread == thread
        };
        self.captures.values_mut().find(forbids).map_or(Ok(()), |capture| capture.spoil(what))
    }

    pub(super) fn forbid_on_stream(&mut self, what: &str, stream: Handle) -> Result {
        self.stream_card(stream)?;
        self.captures.get_mut(&key(stream)).map_or(Ok(()), |capture| capture.spoil(what))
    }

    /// Runs work now, or records it if its stream is being captured.
    pub(super) fn submit(&mut self, work: Work, stream: Handle) -> Result {
        self.stream_card(stream)?;
        match self.captures.get_mut(&key(stream)) {
            Some(capture) => {
                capture.work.as_mut().ok_or(Error::Refused(Code::CaptureInvalidated))?.push(work)
            }
            None => self.run(&work, false)?,
        }
        Ok(())
    }

    fn run(&mut self, work: &Work, in_graph: bool) -> Result {
        let memory = &mut self.machine.memory;
        let (event, bytes) = match *work {
            Work::Launch(ref kernel, ref launch) => {
                let tally = self.machine.launch(kernel, launch)?;
                self.report.barriers(kernel, &tally)?;
                return Ok(self.report.launch(kernel, &launch.shape, &tally, in_graph)?);
            }
            // An empty range may have any address.
            Work::Fill { len: 0, .. } | Work::Copy { len: 0, .. } => return Ok(()),
            Work::Fill { to, value, len } => {
                memory.fill(to, value, len)?;
                ("memset", len)
            }
            Work::Copy { to, from, len } => {
                memory.copy(to, from, len)?;
                ("copy", len)
            }
            Work::Upload { to, host, len } => {
                memory.upload(to, pinned_bytes(&mut self.pinned, host, len)?)?;
                ("upload", len)
            }
            Work::ReadBack { host, from, len } => {
                memory.read_back(from, pinned_bytes(&mut self.pinned, host, len)?)?;
                ("read_back", len)
            }
        };
        Ok(self.report.transfer(event, bytes, in_graph)?)
    }
}

impl Capture {
    fn spoil(&mut self, what: &str) -> Result {
        self.work = None;
        misuse(Code::CaptureUnsupported, format!("{what} is not allowed while a graph is being captured"))
    }
}

fn key(stream: Handle) -> StreamKey {
    (stream, if stream == PER_THREAD { this_thread() } else { 0 })
}
