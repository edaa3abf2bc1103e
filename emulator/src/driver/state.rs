//! Everything that the driver remembers between calls.

use std::collections::HashMap;

use super::error::{CuResult, Error, Result};
use super::function::{Function, LoadedModule};
use super::graph::{Capture, Graph, StreamKey};
use super::handle::Handle;
use super::pinned::PinnedMemory;
use crate::execute::GridExecutor;
use crate::report::ReportFiles;
use crate::settings::EmulatorSettings;

/// The handles below this are the default streams and the contexts.
const FIRST_HANDLE: Handle = 1 << 20;

#[derive(Clone, Default)]
pub(super) struct DeviceState {
    pub used_bytes: usize,
    /// How many times the primary context has been retained and not released.
    pub context_retains: usize,
}

pub struct EmulatedDriver {
    pub(super) settings: EmulatorSettings,
    pub(super) report: ReportFiles,
    pub(super) executor: GridExecutor,
    pub(super) devices: Vec<DeviceState>,
    next_handle: Handle,
    pub(super) pinned: PinnedMemory,
    pub(super) modules: HashMap<Handle, LoadedModule>,
    pub(super) functions: HashMap<Handle, Function>,
    /// The device of each stream.
    pub(super) streams: HashMap<Handle, usize>,
    pub(super) captures: HashMap<StreamKey, Capture>,
    /// Both graphs and their instances.
    pub(super) graphs: HashMap<Handle, Graph>,
    /// The device of each instance of a graph, and the bytes that it takes there.
    pub(super) instances: HashMap<Handle, (usize, usize)>,
}

impl EmulatedDriver {
    pub fn new(settings: EmulatorSettings) -> Result<Self> {
        if settings.devices == 0 {
            return Err(Error::Refused(CuResult::NoDevice));
        }
        Ok(Self {
            report: ReportFiles::open(&settings)?,
            executor: GridExecutor::new(settings.report.is_some()),
            devices: vec![DeviceState::default(); settings.devices],
            next_handle: FIRST_HANDLE,
            pinned: PinnedMemory::default(),
            modules: HashMap::new(),
            functions: HashMap::new(),
            streams: HashMap::new(),
            captures: HashMap::new(),
            graphs: HashMap::new(),
            instances: HashMap::new(),
            settings,
        })
    }

    pub(crate) fn new_handle(&mut self) -> Handle {
        self.next_handle += 16;
        self.next_handle
    }
}
