//! Streams, and the graphs that are captured from them.

use super::devices::this_thread;
use crate::driver::error::{CuResult, Error, Result, misuse};
use crate::driver::graph::{Capture, Graph, StreamKey, StreamOp};
use crate::driver::handle::{Handle, invalid_handle};
use crate::driver::state::EmulatedDriver;

// The handles of the default streams.
const LEGACY: [Handle; 2] = [0, 1];
const PER_THREAD: Handle = 2;

impl EmulatedDriver {
    pub fn create_stream(&mut self) -> Result<Handle> {
        let device = self.current_device()?;
        let handle = self.new_handle();
        self.streams.insert(handle, device);
        Ok(handle)
    }

    pub fn destroy_stream(&mut self, stream: Handle) -> Result {
        if self.streams.remove(&stream).is_none() {
            return invalid_handle("stream", stream);
        }
        self.captures.remove(&key(stream));
        Ok(())
    }

    pub fn synchronize_stream(&mut self, stream: Handle) -> Result {
        self.forbid_on_stream("a synchronisation", stream)?;
        self.finish_work()
    }

    pub fn synchronize(&mut self) -> Result {
        self.current_device()?;
        self.forbid_in_capture("a synchronisation")?;
        self.finish_work()
    }

    /// A program learns of a lost device when it next waits for it.
    fn finish_work(&mut self) -> Result {
        if self.settings.reset_file.as_ref().is_some_and(|file| file.exists()) {
            return Err(Error::Fault("reset: the card has lost its context".into()));
        }
        Ok(self.report.event("sync")?)
    }

    /// `mode` is a `CUstreamCaptureMode`.
    pub fn begin_capture(&mut self, stream: Handle, mode: i32) -> Result {
        if LEGACY.contains(&stream) {
            return misuse(
                CuResult::CaptureUnsupported,
                "the default stream cannot be captured; create a stream",
            );
        }
        if self.is_capturing(stream)? {
            return misuse(CuResult::IllegalState, "the stream is already being captured");
        }
        self.captures.insert(key(stream), Capture::new(mode, this_thread()));
        Ok(())
    }

    pub fn is_capturing(&self, stream: Handle) -> Result<bool> {
        self.stream_device(stream)?;
        Ok(self.captures.contains_key(&key(stream)))
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let Some(capture) = self.captures.remove(&key(stream)) else {
            return misuse(CuResult::IllegalState, "the stream is not being captured");
        };
        let graph = capture.finish()?;
        self.report.event("capture")?;
        Ok(self.add_graph(graph))
    }

    pub fn instantiate_graph(&mut self, graph: Handle) -> Result<Handle> {
        let graph = self.graph(graph)?;
        let bytes = graph.len().saturating_mul(self.settings.graph_node_bytes);
        self.take_memory(bytes)?;
        self.report.allocation("graph_alloc", bytes)?;
        let instance = self.add_graph(graph);
        self.instances.insert(instance, (self.current_device()?, bytes));
        Ok(instance)
    }

    pub fn launch_graph(&mut self, graph: Handle, stream: Handle) -> Result {
        self.forbid_on_stream("a graph launch", stream)?;
        let graph = self.graph(graph)?;
        self.report.event("graph_launch")?;
        let nodes = graph.len().saturating_sub(self.settings.has_broken_graphs.into());
        graph[..nodes].iter().try_for_each(|op| self.run(op, true))
    }

    pub fn destroy_graph(&mut self, graph: Handle) -> Result {
        if let Some((device, bytes)) = self.instances.remove(&graph) {
            self.devices[device].used_bytes -= bytes;
            self.report.allocation("graph_free", bytes)?;
        }
        if self.graphs.remove(&graph).is_some() { Ok(()) } else { invalid_handle("graph", graph) }
    }

    fn add_graph(&mut self, graph: Graph) -> Handle {
        let handle = self.new_handle();
        self.graphs.insert(handle, graph);
        handle
    }

    fn graph(&self, handle: Handle) -> Result<Graph> {
        self.graphs.get(&handle).cloned().map_or_else(|| invalid_handle("graph", handle), Ok)
    }

    pub(super) fn stream_device(&self, stream: Handle) -> Result<usize> {
        match self.streams.get(&stream) {
            Some(device) => Ok(*device),
            None if stream <= PER_THREAD => self.current_device(),
            None => invalid_handle("stream", stream),
        }
    }

    /// Refuses a call that involves the host, if a capture's mode forbids this thread to make it.
    pub(crate) fn forbid_in_capture(&mut self, what: &str) -> Result {
        let thread = this_thread();
        let capture = self.captures.values_mut().find(|capture| capture.restricts(thread));
        capture.map_or(Ok(()), |capture| capture.invalidate(what))
    }

    /// Refuses a call on a stream that is being captured.
    pub(super) fn forbid_on_stream(&mut self, what: &str, stream: Handle) -> Result {
        self.stream_device(stream)?;
        self.captures.get_mut(&key(stream)).map_or(Ok(()), |capture| capture.invalidate(what))
    }

    /// Runs an operation now, or records it if its stream is being captured.
    pub(super) fn submit(&mut self, op: StreamOp, stream: Handle) -> Result {
        self.stream_device(stream)?;
        match self.captures.get_mut(&key(stream)) {
            Some(capture) => capture.record(op),
            None => self.run(&op, false),
        }
    }

    fn run(&mut self, op: &StreamOp, in_graph: bool) -> Result {
        let memory = &mut self.executor.memory;
        let (event, bytes) = match *op {
            StreamOp::Launch(..) if self.settings.is_dry_run => return Ok(()),
            StreamOp::Launch(ref kernel, ref launch) => {
                let stats = self.executor.launch(kernel, launch)?;
                self.report.barriers(kernel, &stats)?;
                return Ok(self.report.launch(kernel, &launch.config, &stats, in_graph)?);
            }
            // An empty range may have any address.
            StreamOp::Fill { len: 0, .. } | StreamOp::Copy { len: 0, .. } => return Ok(()),
            StreamOp::Fill { to, value, len } => {
                memory.fill(to, value, len)?;
                ("memset", len)
            }
            StreamOp::Copy { to, from, len } => {
                memory.copy(to, from, len)?;
                ("copy", len)
            }
            StreamOp::Upload { to, host, len } => {
                memory.upload(to, self.pinned.bytes(host, len)?)?;
                ("upload", len)
            }
            StreamOp::ReadBack { host, from, len } => {
                memory.read_back(from, self.pinned.bytes(host, len)?)?;
                ("read_back", len)
            }
        };
        Ok(self.report.transfer(event, bytes, in_graph)?)
    }
}

fn key(stream: Handle) -> StreamKey {
    (stream, if stream == PER_THREAD { this_thread() } else { 0 })
}
