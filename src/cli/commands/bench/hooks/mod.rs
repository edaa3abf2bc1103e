//! All that the benchmark does inside the runtime: it forces a reply's tokens and the share of accepted drafts, runs
//! the engine without a model, and times the model without an engine.
//!
//! Each hook wraps or replaces a part, so the product's own paths have no branch for it.

pub mod counting;
pub mod depth_probe;
pub mod draft_acceptance;
pub mod scripted;
