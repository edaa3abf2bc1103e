//! How often one kind of guess has lately been right.

/// What each guess leaves of the weight of those before it.
const MEMORY: f32 = 0.96;
/// The first belief counts as this many guesses.
const PRIOR_WEIGHT: f32 = 2.0;

#[derive(Clone, Copy)]
pub struct Rate {
    prior: f32,
    right: f32,
    guesses: f32,
}

impl Rate {
    pub fn new(prior: f32) -> Self {
        Self { prior, right: 0.0, guesses: 0.0 }
    }

    pub fn chance(&self) -> f32 {
        (self.right + PRIOR_WEIGHT * self.prior) / (self.guesses + PRIOR_WEIGHT)
    }

    pub fn record(&mut self, was_right: bool) {
        self.fade(MEMORY);
        self.right += f32::from(was_right);
        self.guesses += 1.0;
    }

    /// Moves the chance back towards the first belief.
    pub fn fade(&mut self, kept: f32) {
        self.right *= kept;
        self.guesses *= kept;
    }
}
