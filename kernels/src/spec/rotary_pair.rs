//! What turns one pair of a head's values in RoPE.

/// One of a token's [`Coordinates`](super::Coordinates), in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Time,
    Row,
    Column,
}

/// A pair turns by its frequency times the token's coordinate on its axis.
#[derive(Clone, Copy, Debug)]
pub struct RotaryPair {
    pub frequency: f32,
    pub axis: Axis,
}
