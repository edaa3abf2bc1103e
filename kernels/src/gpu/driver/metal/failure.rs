//! What failed command buffers mean for the user, and whether the GPU can go on after them.

use super::api::CommandError;

/// Values of `MTLCommandBufferError`.
const TIMEOUT: isize = 2;
const ACCESS_REVOKED: isize = 4;
const OUT_OF_MEMORY: isize = 8;
/// The display's watchdog has no code of its own.
const WATCHDOG: &str = "ImpactingInteractivity";

/// The failures since the host last waited for the GPU.
pub struct Failure {
    /// The later ones mostly follow from this.
    first: CommandError,
    /// Whether macOS ignores this process's work, which it does until the process ends.
    is_ignored: bool,
    /// Whether the cache counts on rows that were never copied.
    has_lost_copies: bool,
}

impl Failure {
    /// Adds an error to the earlier ones, if there are any.
    pub fn record(failure: &mut Option<Self>, error: CommandError, has_cache_copies: bool) {
        let is_ignored = error.code == ACCESS_REVOKED;
        let failure = failure.get_or_insert(Self { first: error, is_ignored, has_lost_copies: false });
        failure.is_ignored |= is_ignored;
        failure.has_lost_copies |= has_cache_copies;
    }

    /// After any other failure, a step can simply be run again.
    pub fn is_final(&self) -> bool {
        self.is_ignored || self.has_lost_copies
    }

    pub fn message(&self) -> String {
        let CommandError { code, description } = &self.first;
        let consequence = if self.is_ignored {
            ", and macOS now ignores this process's work; restart ruminate"
        } else if self.has_lost_copies {
            " while it copied cached tokens; restart ruminate"
        } else {
            ""
        };
        let fix = match *code {
            OUT_OF_MEMORY => "close other programs, lower `--cache-tokens`, or use a smaller file",
            _ if *code == TIMEOUT || description.contains(WATCHDOG) => "lower `--prefill-chunk`",
            _ => "please report this line and the output of `ruminate doctor`",
        };
        format!("Metal failed ({description}){consequence}. If it fails again, {fix}")
    }
}
