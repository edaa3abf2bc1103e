//! Places a checkpoint on the devices, before any of its weights are read.

use std::ops::Range;

use ruminate_kernels::Backend;

use super::copy::QuantizedCopy;
use super::options::{LoadOptions, machine_memory};
use super::quantizer::Quantizer;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::placement::{LayerPlacement, MappedWeights, Placement, gigabytes};
use crate::progress::LoadObserver;

pub struct Loader<'a> {
    pub(super) checkpoint: &'a Checkpoint,
    pub quantizer: Quantizer<'a>,
    pub(super) placement: Placement,
    /// The cards that the placement's indices refer to, or just the CPU.
    devices: Vec<Backend>,
}

impl<'a> Loader<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        backend: &Backend,
        options: LoadOptions,
        copy: Option<&'a QuantizedCopy>,
        observer: &LoadObserver,
    ) -> Result<Self> {
        let summary = checkpoint.summary();
        let machine = machine_memory(backend)?;
        let placement = options.place(&summary, backend, &machine)?;
        let sizes = options.sizes(&summary, backend);
        let on_host = gigabytes(placement.usage(&sizes, None).weights);
        let spilled = placement.layers.iter().filter(|layer| layer.experts != layer.attention).count();
        if spilled > 0 {
            tracing::info!("the experts of {spilled} layers ({on_host}) stay on the host");
        }
        if placement.mapped != MappedWeights::Nothing {
            tracing::warn!(
                "the weights need {on_host} of host memory and {} is free, so they will be read from their \
                 files as needed, which is slow",
                gigabytes(machine.host)
            );
        }
        let backend = if placement.mapped == MappedWeights::Everything {
            backend.without_repacking()
        } else {
            backend.clone()
        };
        let quantizer = Quantizer::new(options, copy, observer, sizes.weights());
        Ok(Self { checkpoint, quantizer, placement, devices: backend.devices() })
    }

    /// Each device in use, with its run of layers.
    pub fn stages(&self) -> Vec<(&Backend, Range<usize>)> {
        let mut end = 0;
        let runs = self.placement.layers.chunk_by(|one, next| one.attention == next.attention).map(|run| {
            end += run.len();
            (self.device(run[0]), end - run.len()..end)
        });
        runs.collect()
    }

    pub(super) fn device(&self, layer: LayerPlacement) -> &Backend {
        &self.devices[layer.attention.unwrap_or(0)]
    }

    /// A tensor outside the layers, or after the last one, goes with the last layer.
    pub(super) fn layer_placement(&self, layer: Option<usize>) -> LayerPlacement {
        self.placement.layers[layer.unwrap_or(usize::MAX).min(self.placement.layers.len() - 1)]
    }
}
