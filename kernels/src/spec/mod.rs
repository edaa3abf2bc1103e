//! Plain descriptions of a step, and of the ops' parameters and results.
//!
//! Nothing here knows of a device, so the portable, CPU and GPU implementations can all share it.

mod activation;
mod delta_rule;
mod rotary_pair;
mod routing;
mod selection;
mod state_shape;
mod step;
mod stream_mixing;
mod top_logits;

pub use activation::Activation;
pub(crate) use delta_rule::UNIT_EPS;
pub use delta_rule::{Decay, DeltaInputs, DeltaRule, HeadOrder, OutputGate};
pub use rotary_pair::{Axis, RotaryPair};
pub use routing::{Gating, RouterConfig};
pub use selection::HostSelection;
pub(crate) use state_shape::STRIP;
pub use state_shape::StateShape;
pub use step::{Coordinates, PAGE_TOKENS, RowShape, Span, StateSave, StateSlots, Step};
pub use stream_mixing::StreamMixing;
pub(crate) use stream_mixing::check_streams;
pub use top_logits::{TOP_LOGITS, TopLogits};
