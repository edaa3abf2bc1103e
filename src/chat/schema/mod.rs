//! JSON Schemas of tools and answers: `resolver` reads them for the parser and the grammar, and `validator`
//! checks finished values against them.

mod copy;
mod resolver;
mod validator;

pub use copy::{CopySchema, Definitions, copy_type};
pub use resolver::{Branch, JsonTypes, Resolver};
pub use validator::{Validator, Validators};
