//! Products with weights of one to three bits.
//!
//! These formats take far more work to read than to multiply, so a group is read once, in one piece. A lone token uses
//! it straight from the registers. For several, the band is unpacked, and all types share the same tiles.

mod product;
mod readers;
mod runs;

pub use product::multiply;
