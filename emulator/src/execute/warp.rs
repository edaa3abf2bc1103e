//! The part of a warp that an instruction can read and write.

use super::registers::RegisterFile;
use crate::memory::AsyncCopies;

#[derive(Default)]
pub struct Warp {
    /// The warp's index in its block.
    pub index: usize,
    pub registers: RegisterFile,
    pub copies: AsyncCopies,
}
