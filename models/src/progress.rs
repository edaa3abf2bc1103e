//! How far a load has got.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use indicatif::DecimalBytes;

/// A part of loading that can take long.
// ruminate re-exports this file's public items, so they are frozen: more may be added, and nothing renamed or removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadStage {
    /// The model's files come from the hub.
    Downloading,
    /// The weights are rounded, and go to their device.
    Quantizing,
    /// The weights go to their device.
    Reading,
}

/// How far a stage has got. It prints as a short sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadProgress {
    /// What is being done.
    pub stage: LoadStage,
    /// The bytes that have been downloaded, or the loaded size of the weights so far.
    pub done_bytes: u64,
    /// What `done_bytes` will come to.
    pub total_bytes: u64,
    /// True in a stage's last report, whether it succeeded or not.
    pub has_ended: bool,
}

impl fmt::Display for LoadStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Downloading => "downloading",
            Self::Quantizing => "quantising",
            Self::Reading => "reading the weights",
        })
    }
}

impl fmt::Display for LoadProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = (100.0 * self.done_bytes as f64 / self.total_bytes.max(1) as f64).floor();
        write!(f, "{}, {percent}% of {}", self.stage, DecimalBytes(self.total_bytes))
    }
}

/// Is told how far a load has got. The default does nothing with that.
#[derive(Clone, Default)]
pub struct LoadObserver(Option<Arc<dyn Fn(LoadProgress) + Send + Sync>>);

impl LoadObserver {
    /// The load waits for each call, and makes many a second.
    pub fn new(observe: impl Fn(LoadProgress) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(observe)))
    }

    /// Passes a report on, as one observer may to another.
    pub fn report(&self, progress: LoadProgress) {
        if let Some(observe) = &self.0 {
            observe(progress);
        }
    }
}

impl fmt::Debug for LoadObserver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LoadObserver")
    }
}

/// Reports one stage, which ends when this is dropped.
pub(crate) struct StageMeter {
    observer: LoadObserver,
    progress: Cell<LoadProgress>,
}

impl StageMeter {
    pub fn begin(observer: &LoadObserver, stage: LoadStage, total_bytes: u64) -> Self {
        let progress = LoadProgress { stage, done_bytes: 0, total_bytes, has_ended: false };
        observer.report(progress);
        Self { observer: observer.clone(), progress: Cell::new(progress) }
    }

    pub fn advance(&self, bytes: usize) {
        let mut progress = self.progress.get();
        progress.done_bytes = progress.total_bytes.min(progress.done_bytes + bytes as u64);
        self.progress.set(progress);
        self.observer.report(progress);
    }
}

impl Drop for StageMeter {
    fn drop(&mut self) {
        self.observer.report(LoadProgress { has_ended: true, ..self.progress.get() });
    }
}
