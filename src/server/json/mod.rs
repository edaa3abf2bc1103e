//! JSON in and out, at a cost that is known.
//!
//! A tree takes up to a hundred times the memory of its text. So input stops at a number of values, token
//! ids stay out of the tree, and large output is kept as text.

mod input;
mod output;

pub use input::{BARE_ITEM_SHARE, JsonBudget, JsonError, TokenLists, tree_bytes};
pub use output::{RawJson, extended, merged, raw, without_nulls};
