//! The acceptance rate of one kind of guess, as a moving average with a prior.

/// Each guess multiplies the weight of the earlier ones by this.
const DECAY: f32 = 0.96;
/// The prior counts as this many guesses.
const PRIOR_WEIGHT: f32 = 2.0;

#[derive(Clone, Copy)]
pub struct AcceptanceRate {
    prior: f32,
    right: f32,
    guesses: f32,
}

impl AcceptanceRate {
    pub fn new(prior: f32) -> Self {
        Self { prior, right: 0.0, guesses: 0.0 }
    }

    pub fn chance(&self) -> f32 {
        (self.right + PRIOR_WEIGHT * self.prior) / (self.guesses + PRIOR_WEIGHT)
    }

    pub fn record(&mut self, was_right: bool) {
        self.decay(DECAY);
        self.right += f32::from(was_right);
        self.guesses += 1.0;
    }

    /// Moves the chance back towards the prior.
    pub fn decay(&mut self, factor: f32) {
        self.right *= factor;
        self.guesses *= factor;
    }
}
