//! The files that say what ran: the report of events, and the list of barriers.
//!
//! Invariant: each line is appended by one unbuffered write, so a test can read a file while the program
//! runs, and several programs can share one.

use std::collections::HashSet;
use std::fmt::Arguments;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::execute::{DecodedKernel, LaunchConfig, LaunchStats};
use crate::settings::EmulatorSettings;

pub struct ReportFiles {
    events: Option<File>,
    barriers: Option<File>,
    listed_barriers: HashSet<String>,
}

impl ReportFiles {
    pub fn open(settings: &EmulatorSettings) -> Result<Self, String> {
        Ok(Self {
            events: settings.report.as_deref().map(open).transpose()?,
            barriers: settings.barriers.as_deref().map(open).transpose()?,
            listed_barriers: HashSet::new(),
        })
    }

    pub fn event(&mut self, event: &str) -> Result<(), String> {
        self.write(event, format_args!(""))
    }

    pub fn context(&mut self, device: usize) -> Result<(), String> {
        self.write("context", format_args!(r#","device":{device}"#))
    }

    pub fn allocation(&mut self, event: &str, bytes: usize) -> Result<(), String> {
        self.write(event, format_args!(r#","bytes":{bytes}"#))
    }

    pub fn transfer(&mut self, event: &str, bytes: usize, in_graph: bool) -> Result<(), String> {
        self.write(event, format_args!(r#","bytes":{bytes},"in_graph":{in_graph}"#))
    }

    /// A kernel's name is a PTX identifier, which needs no escaping.
    pub fn launch(
        &mut self,
        kernel: &DecodedKernel,
        config: &LaunchConfig,
        stats: &LaunchStats,
        in_graph: bool,
    ) -> Result<(), String> {
        if self.events.is_none() {
            return Ok(());
        }
        let list = |[x, y, z]: [u32; 3]| format!("[{x},{y},{z}]");
        let rounds = kernel.source_files.iter().zip(&stats.load_rounds).filter(|(_, rounds)| **rounds > 0);
        let rounds: Vec<_> = rounds.map(|(file, rounds)| format!("{file:?}:{rounds}")).collect();
        let fields = [
            format!(r#""kernel":"{}""#, kernel.name),
            format!(r#""grid":{}"#, list(config.grid)),
            format!(r#""block":{}"#, list(config.block)),
            format!(r#""shared_bytes":{}"#, kernel.static_shared() + config.dynamic_shared),
            format!(r#""warp_instructions":{}"#, stats.warp_instructions),
            format!(r#""matrix_instructions":{}"#, stats.matrix_instructions),
            format!(r#""matrix_blocks":{}"#, stats.matrix_blocks),
            format!(r#""most_loads":{}"#, stats.most_loads),
            format!(r#""load_rounds":{{{}}}"#, rounds.join(",")),
            format!(r#""bytes_read":{}"#, stats.traffic.bytes_read),
            format!(r#""block_bytes_read":{}"#, stats.traffic.block_bytes_read),
            format!(r#""distinct_bytes_read":{}"#, stats.traffic.distinct_bytes_read),
            format!(r#""shared_bytes_read":{}"#, stats.traffic.shared_bytes_read),
            format!(r#""barriers":{}"#, stats.barriers_passed),
            format!(r#""bank_conflicts":{}"#, stats.traffic.bank_conflicts),
            format!(r#""in_graph":{in_graph}"#),
        ];
        self.write("launch", format_args!(",{}", fields.join(",")))
    }

    /// Lists the barriers of a launch that are not listed yet.
    pub fn barriers(&mut self, kernel: &DecodedKernel, stats: &LaunchStats) -> Result<(), String> {
        let Some(file) = &mut self.barriers else { return Ok(()) };
        for &pc in &stats.barriers {
            let line = kernel.source_map.chain(pc).join(" < ") + "\n";
            if !self.listed_barriers.contains(&line) {
                append(file, &line)?;
                self.listed_barriers.insert(line);
            }
        }
        Ok(())
    }

    fn write(&mut self, event: &str, fields: Arguments) -> Result<(), String> {
        match &mut self.events {
            Some(file) => append(file, &format!("{{\"event\":\"{event}\"{fields}}}\n")),
            None => Ok(()),
        }
    }
}

fn open(path: &Path) -> Result<File, String> {
    let file = File::options().create(true).append(true).open(path);
    file.map_err(|error| format!("cannot append to {}: {error}", path.display()))
}

fn append(file: &mut File, line: &str) -> Result<(), String> {
    file.write_all(line.as_bytes()).map_err(|error| format!("cannot write the report: {error}"))
}
