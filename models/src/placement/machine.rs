//! The memory that a model may use.

/// Left free on each GPU, for a step's activations and the driver.
pub const WORKING_BYTES: u64 = 3 << 29;

#[derive(Clone, Debug)]
pub struct Card {
    /// As `--device` spells it.
    pub name: String,
    pub free: u64,
    /// Whether what it takes is taken from the host, as on a Mac.
    pub shares_host_memory: bool,
}

impl Card {
    pub fn dedicated(ordinal: usize, free: u64) -> Self {
        Self { name: format!("cuda:{ordinal}"), free, shares_host_memory: false }
    }

    /// What weights and cache may take.
    pub fn room(&self) -> u64 {
        self.free.saturating_sub(WORKING_BYTES)
    }
}

#[derive(Clone, Debug)]
pub struct Machine {
    /// None, for a model on the CPU.
    pub cards: Vec<Card>,
    /// Free bytes.
    pub host: u64,
}

impl Machine {
    pub fn room_on_cards(&self) -> u64 {
        self.cards.iter().map(Card::room).sum()
    }

    /// What weights may take on the host. The rest is for activations, and for other programs to grow.
    pub fn room_on_host(&self) -> u64 {
        self.host - self.host / 10
    }

    /// On the cards and the host together.
    pub fn room(&self) -> u64 {
        let dedicated = self.cards.iter().filter(|card| !card.shares_host_memory);
        self.room_on_host() + dedicated.map(Card::room).sum::<u64>()
    }
}

pub fn gigabytes(bytes: u64) -> String {
    format!("{:.1} GB", bytes as f64 / 1e9)
}
