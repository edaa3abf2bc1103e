//! Speculative decoding: guesses a reply's next tokens, so that one step can yield several.
//!
//! Invariant: a draft is no part of its sequence. It only decides which rows of logits a step computes in advance.
//! `Sequence::sample` hands the client a row only if the client itself chose every token before it, so no drafter
//! can change a reply. `runtime/tests.rs` checks that with perfect, wrong and random drafters.
//!
//! The drafters are in `lookup.rs`, `forced.rs` and `mtp.rs`. `policy.rs` decides how much to draft, and `prices.rs`
//! measures what that costs.

mod forced;
mod lookup;
mod mtp;
mod policy;
mod prices;
mod rate;

pub use forced::Forced;
pub use lookup::{Corpus, Lookup};
pub use mtp::Mtp;
pub use policy::{MAX_DRAFT, Order, Policy};
pub use prices::Batch;
