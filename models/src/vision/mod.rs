//! Turns an image into *features*: rows that stand in for the embeddings of its placeholder tokens.
//!
//! An [`ImageFile`]'s header is enough to `plan` its size in tokens. Only if its features are not cached is it decoded
//! and resized into [`Frames`], which the [`Tower`] takes through its blocks in a [`TowerRun`].
//!
//! Invariant: opening a tower reads headers alone. Its weights are read when the first image comes.

mod block;
mod config;
mod files;
mod frames;
mod image_file;
mod jpeg;
mod markup;
mod merger;
mod patch_embedding;
mod plan;
mod resize;
mod run;
mod tensors;
mod tower;

pub use files::{Vision, VisionOptions};
pub use frames::Frames;
pub use image_file::ImageFile;
pub use plan::{ImagePlan, Size};
pub use run::TowerRun;
pub use tower::Tower;
