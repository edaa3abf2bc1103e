//! The emulator's settings, which the README lists.

use std::env;
use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct EmulatorSettings {
    /// The file that gets a JSON line for each event.
    pub report: Option<PathBuf>,
    /// The file that gets a line for each barrier that ran.
    pub barriers: Option<PathBuf>,
    /// The `file:line` of the barriers to treat as absent.
    pub skip_barrier: Option<String>,
    /// Each device's memory, in bytes.
    pub memory: usize,
    pub devices: usize,
    pub multiprocessors: usize,
    /// Whether the devices share the host's memory.
    pub is_integrated: bool,
    /// The device memory that each node of an instantiated graph takes.
    pub graph_node_bytes: usize,
    /// Whether a graph leaves out its last node when it runs.
    pub has_broken_graphs: bool,
    /// Once this file exists, the next synchronisation finds the devices lost.
    pub reset_file: Option<PathBuf>,
    /// Whether kernels are accepted, but neither run nor reported.
    pub is_dry_run: bool,
}

impl Default for EmulatorSettings {
    fn default() -> Self {
        Self {
            report: None,
            barriers: None,
            skip_barrier: None,
            memory: 24 << 30,
            devices: 1,
            multiprocessors: 4,
            is_integrated: false,
            // The most that has been published: PyTorch's figure for drivers before 550.
            graph_node_bytes: 64 << 10,
            has_broken_graphs: false,
            reset_file: None,
            is_dry_run: false,
        }
    }
}

impl EmulatorSettings {
    pub fn from_environment() -> Result<Self, String> {
        let defaults = Self::default();
        Ok(Self {
            report: text("EMULATOR_REPORT").map(PathBuf::from),
            barriers: text("EMULATOR_BARRIERS").map(PathBuf::from),
            skip_barrier: source_line("EMULATOR_SKIP_BARRIER")?,
            memory: number("EMULATOR_MEMORY", defaults.memory)?,
            devices: number("EMULATOR_DEVICES", defaults.devices)?,
            multiprocessors: number("EMULATOR_MULTIPROCESSORS", defaults.multiprocessors)?,
            is_integrated: number("EMULATOR_INTEGRATED", 0)? > 0,
            graph_node_bytes: number("EMULATOR_GRAPH_NODE_BYTES", defaults.graph_node_bytes)?,
            has_broken_graphs: number("EMULATOR_BROKEN_GRAPHS", 0)? > 0,
            reset_file: text("EMULATOR_RESET_FILE").map(PathBuf::from),
            is_dry_run: number("EMULATOR_DRY_RUN", 0)? > 0,
        })
    }
}

fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn number(name: &str, default: usize) -> Result<usize, String> {
    match text(name) {
        Some(value) => value.parse().map_err(|_| format!("{name} is `{value}`; set it to a whole number")),
        None => Ok(default),
    }
}

fn source_line(name: &str) -> Result<Option<String>, String> {
    let Some(value) = text(name) else { return Ok(None) };
    match value.rsplit_once(':') {
        Some((_, line)) if line.parse::<u32>().is_ok() => Ok(Some(value)),
        _ => Err(format!("{name} is `{value}`; set it to a place such as `attention.cu:120`")),
    }
}
