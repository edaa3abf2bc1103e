//! Which device has each layer, and the memory that this takes on each.

use super::sizes::ModelSizes;

#[derive(Clone, Debug)]
pub struct Placement {
    /// The output head goes with the last layer.
    pub layers: Vec<LayerPlacement>,
    pub mapped: MappedWeights,
}

/// A layer's devices. Each is an index into `MachineMemory::cards`, or `None` for the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerPlacement {
    /// The device of all but the routed experts, and of the layer's cache.
    pub attention: Option<usize>,
    pub experts: Option<usize>,
}

/// Which of the host's weights are read from their file at each use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MappedWeights {
    Nothing,
    Experts,
    Everything,
}

/// The bytes that a placement puts on one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceUsage {
    pub weights: u64,
    /// The cache of one token.
    pub token_bytes: u64,
    /// One slot of recurrent state.
    pub state_bytes: u64,
}

impl Placement {
    /// The usage of a card, or of the host for `None`. Mapped weights count too.
    pub fn usage(&self, sizes: &ModelSizes, device: Option<usize>) -> DeviceUsage {
        let mut usage = DeviceUsage::default();
        for (devices, layer) in self.layers.iter().zip(&sizes.layers) {
            if devices.attention == device {
                usage.weights += layer.attention;
                usage.token_bytes += layer.token_bytes;
                usage.state_bytes += layer.state_bytes;
            }
            if devices.experts == device {
                usage.weights += layer.experts;
            }
        }
        if self.layers.last().is_some_and(|last| last.attention == device) {
            usage.weights += sizes.head;
        }
        usage
    }

    /// The bytes of weights that stay in a device's memory, and so are not mapped.
    pub fn resident(&self, sizes: &ModelSizes, device: Option<usize>) -> u64 {
        let on_host = self.layers.iter().all(|devices| devices.attention.is_none());
        match (device, self.mapped) {
            (Some(_), _) | (None, MappedWeights::Nothing) => self.usage(sizes, device).weights,
            (None, MappedWeights::Experts) if on_host => sizes.without_experts(),
            (None, _) => 0,
        }
    }
}
