//! A plan, or a refusal whose advice has been tried.

use std::fmt;

use super::assignment::Plan;
use super::machine::Machine;
use super::search::{Request, largest, place};
use super::sizes::Sizes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// Ask for no more tokens than these.
    Tokens(u64),
    /// Round the weights to Q4_K. Only a caller that knows their sizes then can give this.
    Quantize,
    /// Use weights that need no conversion.
    Gguf,
    Cpu,
    CpuAndGguf,
    /// No flag helps.
    SmallerModel,
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}; {advice}")]
pub struct Refusal {
    pub cause: String,
    pub advice: Advice,
}

pub fn plan(sizes: &Sizes, machine: &Machine, request: Request) -> Result<Plan, Refusal> {
    place(sizes, machine, request).map_err(|cause| Refusal { cause, advice: advise(sizes, machine, request) })
}

/// The least drastic change that works.
fn advise(sizes: &Sizes, machine: &Machine, request: Request) -> Advice {
    let works = |sizes: &Sizes, machine: &Machine, request| place(sizes, machine, request).is_ok();
    let unasked = Request { tokens: None, ..request };
    if let Some(asked) = request.tokens
        && works(sizes, machine, unasked)
    {
        let tokens =
            largest(asked, |tokens| works(sizes, machine, Request { tokens: Some(tokens), ..request }));
        return Advice::Tokens(tokens);
    }
    let gguf = Sizes { is_converted: false, ..sizes.clone() };
    let cpu = Machine { cards: Vec::new(), ..*machine };
    let changes =
        [(Advice::Gguf, &gguf, machine), (Advice::Cpu, sizes, &cpu), (Advice::CpuAndGguf, &gguf, &cpu)];
    let found = changes.into_iter().find(|(_, sizes, machine)| works(sizes, machine, request));
    found.map_or(Advice::SmallerModel, |(advice, ..)| advice)
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const GGUF: &str = "a GGUF file of the model, which need not fit in memory";
        match self {
            Self::Tokens(tokens) => write!(f, "keep `--ctx` and `--cache-tokens` to {tokens} or less"),
            Self::Quantize => write!(f, "use `--quantize q4_k`"),
            Self::Gguf => write!(f, "use {GGUF}"),
            Self::Cpu => write!(f, "use `--device cpu`, or a smaller model"),
            Self::CpuAndGguf => write!(f, "use `--device cpu` with {GGUF}"),
            Self::SmallerModel => write!(f, "use a smaller model and context, or free some memory"),
        }
    }
}
