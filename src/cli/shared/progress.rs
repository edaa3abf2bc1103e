//! Shows how far a model has loaded: as a bar on a terminal, or else as a line in the log now and then.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::{LoadObserver, LoadProgress};

/// A quicker stage is not worth a bar.
const BAR_DELAY: Duration = Duration::from_millis(200);
/// The time between lines is a tenth of the stage's time so far, within these bounds.
const MIN_LINE_INTERVAL: Duration = Duration::from_secs(2);
const MAX_LINE_INTERVAL: Duration = Duration::from_secs(30);
const WAIT_LINE_INTERVAL: Duration = Duration::from_secs(5);
const BAR_TEMPLATE: &str =
    "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static HAS_BARS: LazyLock<bool> = LazyLock::new(|| !BARS.is_hidden());

pub fn observer() -> LoadObserver {
    let shown = Mutex::new(None);
    LoadObserver::new(move |progress| {
        let mut shown = shown.lock();
        if progress.has_ended {
            *shown = None;
        } else {
            shown.get_or_insert_with(StageDisplay::new).show(progress);
        }
    })
}

/// Says what is being waited for: in place on a terminal, where dropping it clears it, or else in the log.
pub struct WaitLine {
    spinner: ProgressBar,
    last_line: Option<Instant>,
}

impl WaitLine {
    pub fn new() -> Self {
        Self { spinner: BARS.add(ProgressBar::new_spinner()), last_line: None }
    }

    pub fn show(&mut self, text: &str) {
        self.spinner.set_message(text.to_owned());
        self.spinner.tick();
        if !*HAS_BARS && self.last_line.is_none_or(|last| last.elapsed() >= WAIT_LINE_INTERVAL) {
            self.last_line = Some(Instant::now());
            tracing::info!(target: "loading", "{text}");
        }
    }
}

struct StageDisplay {
    began: Instant,
    last_line: Instant,
    /// Dropping the bar clears it.
    bar: Option<ProgressBar>,
}

impl StageDisplay {
    fn new() -> Self {
        let now = Instant::now();
        Self { began: now, last_line: now, bar: None }
    }

    fn show(&mut self, progress: LoadProgress) {
        let elapsed = self.began.elapsed();
        if !*HAS_BARS {
            if self.last_line.elapsed() >= (elapsed / 10).clamp(MIN_LINE_INTERVAL, MAX_LINE_INTERVAL) {
                self.last_line = Instant::now();
                tracing::info!(target: "loading", "{progress}");
            }
        } else if elapsed >= BAR_DELAY {
            self.bar.get_or_insert_with(|| new_bar(progress, elapsed)).set_position(progress.done_bytes);
        }
    }
}

fn new_bar(progress: LoadProgress, elapsed: Duration) -> ProgressBar {
    let style = ProgressStyle::with_template(BAR_TEMPLATE).expect("the template is valid");
    let bar = BARS.add(ProgressBar::new(progress.total_bytes));
    bar.with_style(style).with_message(progress.stage.to_string()).with_elapsed(elapsed)
}

/// Standard error, where a line goes above any bar and not into it.
pub struct StderrAboveBars;

impl Write for StderrAboveBars {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A pipe may block, and must not hold the bars' lock meanwhile.
        if !*HAS_BARS {
            return io::stderr().write(bytes);
        }
        BARS.suspend(|| io::stderr().write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
