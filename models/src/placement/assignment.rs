//! Which device has each layer, and the memory that this takes on each.

use super::sizes::Sizes;

#[derive(Clone, Debug)]
pub struct Plan {
    /// The head goes with the last.
    pub layers: Vec<Place>,
    pub mapped: Mapped,
}

/// Where a layer goes. Each is a card's index in the machine, or `None` for the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// And its cache.
    pub attention: Option<usize>,
    pub experts: Option<usize>,
}

/// Which of the host's weights are read from their file at each use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mapped {
    Nothing,
    Experts,
    Everything,
}

/// What a plan puts on one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub weights: u64,
    /// The cache of one token.
    pub token: u64,
    /// One slot of recurrent state.
    pub state: u64,
}

impl Plan {
    /// Of a card, or of the host. Mapped weights count too.
    pub fn usage(&self, sizes: &Sizes, device: Option<usize>) -> Usage {
        let mut usage = Usage::default();
        for (place, layer) in self.layers.iter().zip(&sizes.layers) {
            if place.attention == device {
                usage.weights += layer.attention;
                usage.token += layer.token;
                usage.state += layer.state;
            }
            if place.experts == device {
                usage.weights += layer.experts;
            }
        }
        if self.layers.last().is_some_and(|last| last.attention == device) {
            usage.weights += sizes.head;
        }
        usage
    }

    /// The weights that take a device's memory for good.
    pub fn resident(&self, sizes: &Sizes, device: Option<usize>) -> u64 {
        let on_host = self.layers.iter().all(|place| place.attention.is_none());
        match (device, self.mapped) {
            (Some(_), _) | (None, Mapped::Nothing) => self.usage(sizes, device).weights,
            (None, Mapped::Experts) if on_host => sizes.without_experts(),
            (None, _) => 0,
        }
    }
}
