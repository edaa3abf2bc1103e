//! Shows how far a measurement is, on standard error: as a bar in a terminal, and as lines in a pipe or a log.

use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::cli::shared::terminal::printable;

/// Within a stage, a pipe gets at most one line in this time.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    unit: &'static str,
    last_line: Instant,
}

impl Progress {
    pub fn new(steps: usize, unit: &'static str) -> Self {
        let template = format!("{{msg:26}} {{wide_bar}} {{pos}}/{{len}} {unit}, {{elapsed}}");
        let style = ProgressStyle::with_template(&template).expect("the template is well formed");
        let bar = ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        Self { bar, unit, last_line: Instant::now() }
    }

    pub fn stage(&mut self, name: impl Into<String>) {
        self.bar.set_message(name.into());
        self.write_line();
    }

    pub fn advance(&mut self) {
        self.bar.inc(1);
        if self.last_line.elapsed() >= LINE_INTERVAL {
            self.write_line();
        }
    }

    /// Writes a line that stays, above any bar.
    pub fn say(&mut self, line: &str) {
        self.bar.suspend(|| _ = writeln!(std::io::stderr(), "{}", printable(line)));
        self.last_line = Instant::now();
    }

    fn write_line(&mut self) {
        let Self { bar, unit, .. } = &*self;
        if bar.is_hidden() {
            let steps = bar.length().unwrap_or(0);
            let seconds = bar.elapsed().as_secs();
            self.say(&format!("{}: {}/{steps} {unit}, {seconds} s", bar.message(), bar.position()));
        }
    }
}
