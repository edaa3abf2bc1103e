//! Tools in the form of any protocol, and the choice among them.
//!
//! Invariant: every tool that the client runs reaches the model as a function, and its [`ClientTool`] says how a call
//! goes back. A tool that a hosted service would run is left out, with a warning.

mod builtins;
mod changes;
mod client;
mod declaration;
mod set;

pub use builtins::ItemTool;
pub use changes::ToolChanges;
pub use client::{
    CallDelivery, ClientTool, ClientTools, ToolForm, custom_arguments, custom_input, qualified_name,
};
pub use set::{ToolSet, announcement, list};
