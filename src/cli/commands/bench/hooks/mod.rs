//! All that the benchmark does inside the engine: it forces a reply's tokens, and the share of accepted drafts.
//!
//! Each hook wraps a job's handler or drafter, so the product's own paths have no branch for it.

pub mod draft_acceptance;
pub mod scripted;
