//! The functions that gate one tensor by another.

use super::delta_rule::OutputGate;

/// How `x` is combined with its gate. A GELU is `x` gated by itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x * sigmoid(gate)`
    Sigmoid,
    /// `x * silu(gate)`, with the gate first capped at `limit`, and `x` at that on both sides.
    Silu { limit: f32 },
    /// `x` times the normal distribution function of the gate.
    Gelu,
    /// The same, with that function approximated by a tanh.
    GeluTanh,
}

impl From<OutputGate> for Activation {
    fn from(gate: OutputGate) -> Self {
        match gate {
            OutputGate::Sigmoid => Self::Sigmoid,
            OutputGate::Silu => Self::Silu { limit: f32::INFINITY },
        }
    }
}
