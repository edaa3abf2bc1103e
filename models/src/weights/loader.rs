//! Places a checkpoint on the devices, before any of its weights are read.

use std::ops::Range;

use ruminate_kernels::Backend;

use super::options::{LoadOptions, machine};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::placement::{Mapped, Place, Plan, gigabytes};

pub struct Loader<'a> {
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) options: LoadOptions,
    pub(super) plan: Plan,
    /// The cards that the plan counts, or just the CPU.
    devices: Vec<Backend>,
}

impl<'a> Loader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, backend: &Backend, options: LoadOptions) -> Result<Self> {
        let outline = checkpoint.outline();
        let machine = machine(backend)?;
        let plan = options.plan(&outline, backend, &machine)?;
        let on_host = gigabytes(plan.usage(&options.sizes(&outline, backend), None).weights);
        let spilled = plan.layers.iter().filter(|place| place.experts != place.attention).count();
        if spilled > 0 {
            tracing::info!("the experts of {spilled} layers ({on_host}) stay on the host");
        }
        if plan.mapped != Mapped::Nothing {
            tracing::warn!(
                "the weights need {on_host} of host memory and {} is free, so they will be read from their \
                 files as needed, which is slow",
                gigabytes(machine.host)
            );
        }
        let backend =
            if plan.mapped == Mapped::Everything { backend.without_repacking() } else { backend.clone() };
        Ok(Self { checkpoint, options, plan, devices: backend.devices() })
    }

    /// Each device in use, with its run of layers.
    pub fn stages(&self) -> Vec<(&Backend, Range<usize>)> {
        let mut end = 0;
        let runs = self.plan.layers.chunk_by(|one, next| one.attention == next.attention).map(|run| {
            end += run.len();
            (self.device(run[0]), end - run.len()..end)
        });
        runs.collect()
    }

    pub(super) fn device(&self, place: Place) -> &Backend {
        &self.devices[place.attention.unwrap_or(0)]
    }

    /// What is in no layer, or after the last, goes with the last.
    pub(super) fn place(&self, layer: Option<usize>) -> Place {
        self.plan.layers[layer.unwrap_or(usize::MAX).min(self.plan.layers.len() - 1)]
    }
}
