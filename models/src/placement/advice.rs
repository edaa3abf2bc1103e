//! Gives a placement, or an error with advice that is known to work.

use std::fmt;

use super::assignment::Placement;
use super::machine::MachineMemory;
use super::search::{PlacementOptions, largest, try_place};
use super::sizes::ModelSizes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// Ask for at most this many tokens.
    Tokens(u64),
    /// Quantise the weights to Q4_K. Only a caller that knows their quantised sizes can give this advice.
    Quantize,
    /// Use weights that need no conversion.
    Gguf,
    /// The CPU would work too, but only by reading the weights from their file again and again.
    SmallerFile,
    Cpu,
    CpuAndGguf,
    /// No flag helps.
    SmallerModel,
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}; {advice}")]
pub struct PlacementError {
    pub cause: String,
    pub advice: Advice,
}

pub fn place(
    sizes: &ModelSizes,
    machine: &MachineMemory,
    options: PlacementOptions,
) -> Result<Placement, PlacementError> {
    try_place(sizes, machine, options)
        .map_err(|cause| PlacementError { cause, advice: advise(sizes, machine, options) })
}

/// The least drastic change that works.
fn advise(sizes: &ModelSizes, machine: &MachineMemory, options: PlacementOptions) -> Advice {
    let works =
        |sizes: &ModelSizes, machine: &MachineMemory, options| try_place(sizes, machine, options).is_ok();
    let with_default_tokens = PlacementOptions { tokens: None, ..options };
    if let Some(asked) = options.tokens
        && works(sizes, machine, with_default_tokens)
    {
        let tokens = largest(asked, |tokens| {
            works(sizes, machine, PlacementOptions { tokens: Some(tokens), ..options })
        });
        return Advice::Tokens(tokens);
    }
    let gguf = ModelSizes { is_converted: false, ..sizes.clone() };
    let cpu = MachineMemory { cards: Vec::new(), ..*machine };
    let on_cpu = if machine.is_unified() { Advice::SmallerFile } else { Advice::Cpu };
    let changes = [(Advice::Gguf, &gguf, machine), (on_cpu, sizes, &cpu), (Advice::CpuAndGguf, &gguf, &cpu)];
    let found = changes.into_iter().find(|(_, sizes, machine)| works(sizes, machine, options));
    found.map_or(Advice::SmallerModel, |(advice, ..)| advice)
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const GGUF: &str = "a GGUF file of the model, which need not fit in memory";
        match self {
            Self::Tokens(tokens) => write!(f, "keep `--ctx` and `--cache-tokens` to {tokens} or less"),
            Self::Quantize => write!(f, "use `--quantize q4_k`"),
            Self::Gguf => write!(f, "use {GGUF}"),
            Self::SmallerFile => {
                write!(
                    f,
                    "use a smaller quantisation, close other programs, or run it slowly with `--device cpu`"
                )
            }
            Self::Cpu => write!(f, "use `--device cpu`, or a smaller model"),
            Self::CpuAndGguf => write!(f, "use `--device cpu` with {GGUF}"),
            Self::SmallerModel => write!(f, "use a smaller model and context, or free some memory"),
        }
    }
}
