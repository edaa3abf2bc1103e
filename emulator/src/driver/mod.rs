//! The state behind the C entry points: cards, modules, streams and graphs.
//!
//! Invariant: work that is not being captured finishes before its call returns, so streams need no queues.
//! No handle is used twice, so a stale one is always refused.

mod cards;
mod error;
mod memory;
mod modules;
mod streams;

use std::collections::{BTreeMap, HashMap};

use memmap2::MmapMut;

use crate::machine::Machine;
use crate::memory::Memory;
use crate::report::Report;
use crate::settings::Settings;
use cards::Card;
pub use error::{Code, Error, Result, misuse};
use modules::{Function, LoadedModule};
use streams::{Capture, Graph, StreamKey};

/// A context, module, function, stream, event or graph. For a stream, zero is the default one.
pub type Handle = usize;

/// The handles below this are the default streams and the contexts.
const FIRST_HANDLE: Handle = 1 << 20;

pub struct Driver {
    settings: Settings,
    report: Report,
    machine: Machine,
    cards: Vec<Card>,
    next_handle: Handle,
    /// Page-locked host memory, by address.
    pinned: BTreeMap<usize, MmapMut>,
    modules: HashMap<Handle, LoadedModule>,
    functions: HashMap<Handle, Function>,
    /// The card of each stream.
    streams: HashMap<Handle, usize>,
    captures: HashMap<StreamKey, Capture>,
    /// Both graphs and their instances.
    graphs: HashMap<Handle, Graph>,
}

impl Driver {
    pub fn new(settings: Settings) -> Result<Self> {
        if settings.devices == 0 {
            return Err(Error::Refused(Code::NoDevice));
        }
        Ok(Self {
            report: Report::open(&settings)?,
            machine: Machine::new(Memory::new(settings.report.is_some())),
            cards: vec![Card::default(); settings.devices],
            next_handle: FIRST_HANDLE,
            pinned: BTreeMap::new(),
            modules: HashMap::new(),
            functions: HashMap::new(),
            streams: HashMap::new(),
            captures: HashMap::new(),
            graphs: HashMap::new(),
            settings,
        })
    }

    pub(crate) fn new_handle(&mut self) -> Handle {
        self.next_handle += 16;
        self.next_handle
    }
}

fn unknown<T>(kind: &str, handle: Handle) -> Result<T> {
    misuse(Code::InvalidHandle, format!("{handle:#x} is not a live {kind}"))
}
