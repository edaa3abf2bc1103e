//! Turns a conversation into tokens: `context` builds the template's variables, `renderer` runs the template
//! and splices in replayed replies, and `encoder` tokenises the rest. `change_notes` words the changes in a
//! history, and `layout` decides how each message reaches the template.

mod call_text;
mod canaries;
mod change_notes;
mod context;
mod encoder;
mod layout;
mod placeholders;
mod renderer;
mod resume_points;
mod thinking;
mod token_ring;

pub use encoder::Encoder;
pub use renderer::{PromptEnd, Renderer};
pub use resume_points::resume_points;
pub use thinking::{masked_reasoning, reasoning_opening, thinking_at_start};
