//! Images, from a request to the rows that the model reads in their place.
//!
//! An [`Image`] is planned into [`ImageSpans`] of a prompt by its header alone. In all that the cache sees, its tokens
//! are *keys* made from its content. The [`ImageEncoder`] computes its features only if the model must read it and the
//! [`FeatureStore`] lacks them.
//!
//! Invariant: two images that differ in a byte, a size or a tower have different keys, and so share no page.

mod encoder;
mod image;
mod planner;
mod spans;
mod store;

pub use encoder::ImageEncoder;
pub use image::Image;
pub use planner::{ImagePlanner, PlannedImage};
pub use spans::{ImageSpans, is_image_key};
pub use store::FeatureStore;
