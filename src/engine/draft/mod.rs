//! Speculative decoding: guesses a reply's next tokens, so that one step can yield several.
//!
//! Invariant: a draft is no part of its sequence. It only decides which rows of logits a step computes in advance.
//! `Sequence::sample` hands the handler a row only if the handler itself chose every token before it, so no drafter
//! can change a reply. `runtime/tests.rs` checks that with perfect, wrong and random drafters.
//!
//! `propose.rs` is the step's part. The drafters are in `ngram.rs`, `grammar.rs` and `mtp.rs`. `policy.rs` decides
//! how much to draft, from the rates of `acceptance.rs` and the costs of `cost_model.rs`.

mod acceptance;
mod cost_model;
mod grammar;
mod mtp;
mod ngram;
mod policy;
mod propose;

pub use cost_model::DecodeLoad;
pub use grammar::GrammarDrafter;
pub use mtp::MtpDrafter;
pub use ngram::{NgramDrafter, PromptIndex};
pub use policy::{DraftPolicy, MAX_DRAFT};
pub use propose::{AcceptedRange, propose};
