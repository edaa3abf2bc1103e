//! The engine: scheduling, speculative decoding, and replies that are the same to the bit.

mod agent_events;
mod determinism;
mod drafts;
mod scheduling;
