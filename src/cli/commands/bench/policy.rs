//! The ways in which a session or a task is run.

use crate::ThinkingMode;

/// The policies that are just a mode, with the cache as it is set.
pub const MODES: [BenchPolicy; 2] = [BenchPolicy::Preserved, BenchPolicy::Interleaved];

/// A thinking mode, and how much of the cache it may use.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum BenchPolicy {
    Preserved,
    Interleaved,
    #[value(alias = "interleaved-cold")]
    InterleavedCold,
    #[value(alias = "no-cache")]
    NoCache,
}

impl BenchPolicy {
    pub fn mode(self) -> ThinkingMode {
        ThinkingMode::from_clear_thinking(self != Self::Preserved)
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Preserved => "preserved",
            Self::Interleaved => "interleaved",
            Self::InterleavedCold => "interleaved, no pre-warm",
            Self::NoCache => "interleaved, no cache",
        }
    }
}
