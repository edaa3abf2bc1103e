//! The gated delta rule: a recurrent layer, from its projections to its normed and gated output.

mod portable;

use bytemuck::cast_slice_mut;
use candle_core::{Result, bail};

use crate::backend::{Backend, Implementation, Op};
use crate::cpu::{self, on_host, with_views};
use crate::gpu::DeviceDelta;
use crate::spec::{DeltaInputs, DeltaRule};
use crate::storage::{RecurrentStates, StateStore, StepMetadata, Tensor};

enum DeltaImpl {
    Cpu(cpu::Delta),
    Gpu(Box<DeviceDelta>),
    Portable,
}

/// For each token and value head, with `S` a matrix of `[key, value]`:
///
/// ```text
/// q, k, v = silu(convolution(queries, keys, values))
/// q = q / |q| / sqrt(key_width)        k = k / |k|
/// S = decay * S
/// S = S + k (sigmoid(beta) (v - Sᵀ k))ᵀ
/// output = norm(Sᵀ q) * activation(gate)
/// ```
pub struct GatedDelta {
    rule: DeltaRule,
    implementation: DeltaImpl,
}

impl GatedDelta {
    pub fn new(backend: &Backend, rule: DeltaRule) -> Result<Self> {
        rule.check()?;
        let implementation = match backend.implementation(Op::Delta) {
            Implementation::Cpu => DeltaImpl::Cpu(cpu::Delta::new(backend.cpu.clone(), &rule)),
            Implementation::Gpu(gpu) => DeltaImpl::Gpu(Box::new(DeviceDelta::new(gpu, &rule)?)),
            Implementation::Portable => DeltaImpl::Portable,
        };
        Ok(Self { rule, implementation })
    }

    /// Gives `[tokens, value_heads * value_width]`. Each span reads and saves the slots that it names.
    pub fn forward(
        &self,
        inputs: DeltaInputs<&Tensor>,
        states: &mut RecurrentStates,
        step: &StepMetadata,
    ) -> Result<Tensor> {
        self.check(&inputs, states, step)?;
        let host_inputs = || inputs.try_map(|input| input.on_host());
        Ok(match (&self.implementation, &mut states.store) {
            (DeltaImpl::Cpu(delta), StateStore::Host(slots)) => {
                let run = |views: DeltaInputs<cpu::View>| {
                    delta.forward(&self.rule, views, cast_slice_mut(slots), step.step)
                };
                on_host(with_all_views(&host_inputs()?, run)?, inputs.gate.shape())?.into()
            }
            (DeltaImpl::Gpu(delta), StateStore::Device(slots)) => {
                let inputs = inputs.try_map(|input| input.on_gpu(delta.gpu()))?;
                delta.forward(&inputs, slots, step.on_device()?)?.into()
            }
            (DeltaImpl::Portable, StateStore::Host(slots)) => {
                portable::forward(&self.rule, &host_inputs()?, cast_slice_mut(slots), step.step)?.into()
            }
            _ => bail!("a recurrent layer and its slots are on different devices"),
        })
    }

    fn check(
        &self,
        inputs: &DeltaInputs<&Tensor>,
        states: &RecurrentStates,
        step: &StepMetadata,
    ) -> Result<()> {
        if states.shape != self.rule.shape {
            bail!("a recurrent layer of {:?} was given slots of {:?}", self.rule.shape, states.shape);
        }
        let tokens = step.step.tokens().len();
        for (input, &width) in inputs.each().into_iter().zip(self.rule.input_widths().each()) {
            if input.dims() != [tokens, width] {
                bail!("a recurrent layer was given {:?} where it needs [{tokens}, {width}]", input.shape());
            }
        }
        states.check(step.step)
    }
}

fn with_all_views<R>(
    inputs: &DeltaInputs<candle_core::Tensor>,
    read: impl FnOnce(DeltaInputs<cpu::View>) -> R,
) -> Result<R> {
    with_views(&inputs.queries, &inputs.keys, |queries, keys| {
        with_views(&inputs.values, &inputs.decay, |values, decay| {
            with_views(&inputs.beta, &inputs.gate, |beta, gate| {
                read(DeltaInputs { queries, keys, values, decay, beta, gate })
            })
        })?
    })?
}
