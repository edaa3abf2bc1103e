//! Parses PTX text into instructions whose names are resolved. What an instruction does is left to `decode`.

mod body;
mod entry;
mod module;
mod source_map;
mod special;
mod text;

pub use body::{InstructionLine, KernelBody, Operand, VariableKind};
pub use entry::ParsedKernel;
pub use module::PtxModule;
pub use source_map::SourceMap;
pub use special::SPECIAL_REGISTERS;
