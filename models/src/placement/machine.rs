//! The memory that a model may use.

/// Left free on each GPU, for a step's activations and the driver.
pub const WORKING_BYTES: u64 = 3 << 29;

#[derive(Clone, Debug)]
pub struct CardMemory {
    /// The card's name, as `--device` spells it.
    pub name: String,
    pub free: u64,
    /// Whether the card's memory is the host's, as on a Mac.
    pub shares_host_memory: bool,
}

impl CardMemory {
    #[cfg(test)]
    pub(crate) fn dedicated(ordinal: usize, free: u64) -> Self {
        Self { name: format!("cuda:{ordinal}"), free, shares_host_memory: false }
    }

    /// What weights and cache may take.
    pub fn room(&self) -> u64 {
        self.free.saturating_sub(WORKING_BYTES)
    }
}

#[derive(Clone, Debug)]
pub struct MachineMemory {
    /// The GPUs; a model on the CPU has none.
    pub cards: Vec<CardMemory>,
    /// The host's free bytes.
    pub host: u64,
}

impl MachineMemory {
    pub fn room_on_cards(&self) -> u64 {
        self.cards.iter().map(CardMemory::room).sum()
    }

    /// What weights may take on the host. The rest is for activations, and for other programs to grow.
    pub fn room_on_host(&self) -> u64 {
        self.host - self.host / 10
    }

    /// Whether a card's memory is the host's, so that moving weights between them frees nothing.
    pub fn is_unified(&self) -> bool {
        self.cards.iter().any(|card| card.shares_host_memory)
    }

    /// The room on the cards and the host together.
    pub fn room(&self) -> u64 {
        self.room_on_cards() + if self.is_unified() { 0 } else { self.room_on_host() }
    }
}

pub fn gigabytes(bytes: u64) -> String {
    format!("{:.1} GB", bytes as f64 / 1e9)
}
