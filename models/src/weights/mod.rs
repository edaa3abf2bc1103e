//! Turns a checkpoint's tensors into ops, deciding each one's format and device.
//!
//! Layers ask by the safetensors name and state the shape that they expect.

mod copy;
mod devices;
mod loader;
mod options;
mod quantizer;

use std::fmt::Display;
use std::ops::Range;

use ruminate_kernels::ops::{Experts, GatedMlp, Linear, Norm};
use ruminate_kernels::{Backend, Matrix};

pub use copy::{CopyFile, QuantizedCopy};
pub use loader::Loader;
pub use options::{LoadOptions, Quantize, machine_memory};

use crate::config::Config;
use crate::error::{Error, Result};
use crate::placement::MappedWeights;

/// Where a checkpoint keeps a mixture's tensors.
pub struct MixtureNames {
    pub gate: &'static str,
    pub bias: &'static str,
    pub experts: &'static str,
    /// An expert's gate, up and down projections.
    pub parts: [&'static str; 3],
}

impl MixtureNames {
    pub const DEFAULT: Self = Self {
        gate: "mlp.gate",
        bias: "mlp.gate.e_score_correction_bias",
        experts: "mlp.experts",
        parts: ["gate_proj", "up_proj", "down_proj"],
    };
}

/// The tensors of one block, or those outside the blocks.
pub struct Weights<'a> {
    loader: &'a Loader<'a>,
    layer: Option<usize>,
}

impl<'a> Weights<'a> {
    pub fn root(loader: &'a Loader<'a>) -> Self {
        Self { loader, layer: None }
    }

    pub fn layer(&self, index: usize) -> Self {
        Self { layer: Some(index), ..*self }
    }

    pub fn index(&self) -> usize {
        self.layer.expect("only blocks ask for their index")
    }

    pub fn config(&self) -> &'a Config {
        &self.loader.checkpoint.config
    }

    pub fn backend(&self) -> &'a Backend {
        self.loader.device(self.loader.layer_placement(self.layer))
    }

    pub fn is_gguf(&self) -> bool {
        self.loader.checkpoint.is_gguf()
    }

    pub fn invalid(&self, cause: impl Display) -> Error {
        Error::at(&self.loader.checkpoint.place, cause)
    }

    fn full_name(&self, name: &str) -> String {
        self.loader.checkpoint.tensor_name(self.layer, name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.loader.checkpoint.tensors.contains(&self.full_name(name))
    }

    /// A tensor by its whole name, in the checkpoint's own format.
    pub fn tensor(&self, name: &str, dims: &[usize]) -> Result<Matrix> {
        self.loader.checkpoint.tensors.matrix(&self.full_name(name), dims)
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        Ok(self.tensor(name, &[len])?.values()?)
    }

    /// The decay rates `exp(A_log)`. GGUF stores them negated, in place of `A_log`.
    pub fn decay_rates(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let rate = |stored: f32| if self.is_gguf() { -stored } else { stored.exp() };
        Ok(self.vector(name, len)?.into_iter().map(rate).collect())
    }

    /// A module's weight, in the checkpoint's own format.
    pub fn stored(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        self.tensor(&format!("{module}.weight"), &[rows, cols])
    }

    /// The matrices of a three-dimensional weight.
    pub fn stack(&self, module: &str, count: usize, rows: usize, cols: usize) -> Result<Vec<Matrix>> {
        Ok(self.tensor(&format!("{module}.weight"), &[count, rows, cols])?.chunks(rows).collect())
    }

    /// Names a tensor in the quantised copy.
    fn key(&self, name: &str) -> String {
        self.loader.checkpoint.tensors.identity(&self.full_name(name))
    }

    /// A tensor by its whole name, after `--quantize`.
    fn quantized(&self, name: &str, dims: &[usize]) -> Result<Matrix> {
        self.loader.quantizer.matrix(&self.key(name), false, self.backend(), || self.tensor(name, dims))
    }

    pub fn norm(&self, module: &str, len: usize) -> Result<Norm> {
        self.norm_with_eps(module, len, self.config().eps())
    }

    pub fn norm_with_eps(&self, module: &str, len: usize, eps: f32) -> Result<Norm> {
        let mut weight = self.vector(&format!("{module}.weight"), len)?;
        if self.loader.checkpoint.arch.has_zero_centered_norms && !self.is_gguf() {
            for value in &mut weight {
                *value += 1.0;
            }
        }
        Ok(Norm::rms(self.backend(), weight, eps)?)
    }

    /// A projection, with its bias if the checkpoint has one.
    pub fn linear(&self, module: &str, rows: usize, cols: usize) -> Result<Linear> {
        self.linear_part(module, rows, cols, 0..rows)
    }

    /// A small projection that `--quantize` leaves alone, as its errors would count for much.
    pub fn unquantized(&self, module: &str, rows: usize, cols: usize) -> Result<Linear> {
        Ok(Linear::new(self.backend(), self.stored(module, rows, cols)?)?)
    }

    /// One projection of a fused module, by its rows.
    fn linear_part(&self, module: &str, rows: usize, cols: usize, part: Range<usize>) -> Result<Linear> {
        let key = format!("{} {part:?}", self.key(&format!("{module}.weight")));
        let read = || Ok(self.stored(module, rows, cols)?.slice(part.clone()));
        let weight = self.loader.quantizer.matrix(&key, false, self.backend(), read)?;
        let bias = format!("{module}.bias");
        let bias = self.has(&bias).then(|| self.vector(&bias, rows)).transpose()?;
        Ok(Linear::with_bias(self.backend(), vec![weight], bias.as_ref().map(|bias| &bias[part]))?)
    }

    /// The projections of queries, keys and values, which may be fused in that order.
    pub fn qkv(&self, query_rows: usize, kv_rows: usize) -> Result<[Linear; 3]> {
        let width = self.config().hidden_size;
        let is_fused = self.has("self_attn.qkv_proj.weight");
        let part = |name: &str, start: usize, rows: usize| {
            if is_fused {
                return self.linear_part(
                    "self_attn.qkv_proj",
                    query_rows + 2 * kv_rows,
                    width,
                    start..start + rows,
                );
            }
            self.linear(&format!("self_attn.{name}_proj"), rows, width)
        };
        Ok([
            part("q", 0, query_rows)?,
            part("k", query_rows, kv_rows)?,
            part("v", query_rows + kv_rows, kv_rows)?,
        ])
    }

    /// Two projections of a layer's input, by name and row count. The module `fused` may hold both, in that order.
    pub fn fused_or_separate(&self, fused: &str, parts: [(&str, usize); 2]) -> Result<[Linear; 2]> {
        let width = self.config().hidden_size;
        let [(first, first_rows), (second, second_rows)] = parts;
        if !self.has(&format!("{fused}.weight")) {
            return Ok([self.linear(first, first_rows, width)?, self.linear(second, second_rows, width)?]);
        }
        let rows = first_rows + second_rows;
        let part = |range| self.linear_part(fused, rows, width, range);
        Ok([part(0..first_rows)?, part(first_rows..rows)?])
    }

    pub fn head(&self, module: &str) -> Result<Linear> {
        let key = self.key(&format!("{module}.weight"));
        let read = || self.stored(module, self.config().vocab_size, self.config().hidden_size);
        Ok(Linear::new(self.backend(), self.loader.quantizer.matrix(&key, true, self.backend(), read)?)?)
    }

    /// A matrix for each head, made from the weight of `module`. `part` tells two stacks of one weight apart.
    pub fn per_head(&self, module: &str, part: &str, stack: Vec<Matrix>) -> Result<Linear> {
        let weight = self.key(&format!("{module}.weight"));
        let quantized = stack.into_iter().enumerate().map(|(head, matrix)| {
            let key = format!("{weight} {part} {head} {}", matrix.format());
            self.loader.quantizer.matrix(&key, false, self.backend(), || Ok(matrix))
        });
        Ok(Linear::per_head(self.backend(), quantized.collect::<Result<_>>()?)?)
    }

    /// A gated MLP, whose gate and up projections may be fused, gate first.
    pub fn gated_mlp(&self, module: &str, hidden: usize) -> Result<GatedMlp> {
        let width = self.config().hidden_size;
        let part = |name: &str, rows, cols| self.quantized(&format!("{module}.{name}.weight"), &[rows, cols]);
        let has = |name: &str| self.has(&format!("{module}.{name}.weight"));
        let (gate, up) = if !has("gate_proj") && has("gate_up_proj") {
            let both = part("gate_up_proj", 2 * hidden, width)?;
            (both.slice(0..hidden), both.slice(hidden..2 * hidden))
        } else {
            (part("gate_proj", hidden, width)?, part("up_proj", hidden, width)?)
        };
        let mlp = GatedMlp::new(self.backend(), [gate, up, part("down_proj", width, hidden)?])?;
        Ok(mlp.with_limit(self.config().swiglu_limit))
    }

    /// The routed experts. A checkpoint has a tensor for each, or stacks them, perhaps with gate and up fused.
    pub fn experts(&self, names: &MixtureNames, hidden: usize) -> Result<Experts> {
        let count = self.config().n_routed_experts;
        let width = self.config().hidden_size;
        let stack_name = |part: &str| match self.is_gguf() {
            true => format!("experts.{part}.weight"),
            false => format!("{}.{part}_proj", names.experts),
        };
        let stack = |part: &str, rows, cols| -> Result<Vec<Matrix>> {
            Ok(self.quantized(&stack_name(part), &[count, rows, cols])?.chunks(rows).collect())
        };
        let part = |index: usize, rows, cols| {
            let part = ["gate", "up", "down"][index];
            if self.is_gguf() || self.has(&stack_name(part)) {
                return stack(part, rows, cols);
            }
            let name = |expert| format!("{}.{expert}.{}.weight", names.experts, names.parts[index]);
            (0..count).map(|expert| self.quantized(&name(expert), &[rows, cols])).collect()
        };
        let (gate, up) = if self.has(&stack_name("gate_up")) {
            let both = stack("gate_up", 2 * hidden, width)?;
            both.iter().map(|both| (both.slice(0..hidden), both.slice(hidden..2 * hidden))).unzip()
        } else {
            (part(0, hidden, width)?, part(1, hidden, width)?)
        };
        let stacks = [gate, up, part(2, width, hidden)?];
        let experts = match self.loader.layer_placement(self.layer).experts {
            Some(_) => Experts::new(self.backend(), stacks)?,
            None if self.loader.placement.mapped == MappedWeights::Nothing => {
                Experts::offloaded(self.backend(), stacks)?
            }
            None => Experts::offloaded(&self.backend().without_repacking(), stacks)?,
        };
        Ok(experts.with_limit(self.config().swiglu_limit))
    }
}
