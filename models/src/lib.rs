//! Finds and reads a model's files, places its weights on devices, and runs its forward pass.
//!
//! A model loads in this order: `hub` turns its name into files, `checkpoint` reads their headers into a `config`,
//! `placement` chooses the devices, and its `arch` builds `layers` from `weights`. `vision` turns an
//! image into rows that stand in for embeddings.
//!
//! This crate is internal to ruminate and makes no promise of a stable API, apart from [`Quantize`] and the
//! reports of a [`LoadObserver`].

#![forbid(unsafe_code)]

mod arch;
mod checkpoint;
mod config;
mod error;
mod hub;
mod kv_cache;
mod layers;
mod model;
pub mod placement;
mod progress;
pub mod vision;
mod weights;

pub use checkpoint::gguf::header as gguf_header;
pub use checkpoint::gguf::synthetic::write_synthetic_gguf;
pub use checkpoint::tokenizer::{AddedToken, Tokenizer};
pub use checkpoint::{Checkpoint, DraftLayerUse, GenerationConfig, ModelSummary};
pub use error::{Error, Result};
pub use hub::{StoredModel, list_stored, pull, remove_stored};
pub use kv_cache::KvCache;
pub use model::{DeviceShare, DraftChunk, Model};
pub use progress::{LoadObserver, LoadProgress, LoadStage};
pub use weights::{LoadOptions, Quantize, QuantizedCopy, machine_memory};
