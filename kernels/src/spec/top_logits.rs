//! The top of a row of logits, which is nearly always all that a sampler needs.

/// How many logits of a row a GPU sends.
pub const TOP_LOGITS: usize = 256;

/// The highest logits of a row, and the softmax mass of the others.
#[derive(Clone, Debug)]
pub struct TopLogits {
    /// Tokens and their logits, in the order of the tokens. Of equal logits, the first are kept.
    pub best: Vec<(u32, f32)>,
    /// The sum of `exp((logit - highest) / temperature)` over the other logits, or NaN if any of them is NaN.
    pub rest: f32,
}

impl TopLogits {
    /// The portable implementation.
    pub fn of(logits: &[f32], count: usize, temperature: f32) -> Self {
        let mut best: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
        best.sort_by(|a, b| b.1.total_cmp(&a.1));
        let highest = best[0].1;
        let others = best.split_off(count.min(logits.len()));
        let shares = others.iter().map(|(_, logit)| f64::from(((logit - highest) / temperature).exp()));
        let rest = shares.sum::<f64>() as f32;
        best.sort_by_key(|&(token, _)| token);
        Self { best, rest }
    }
}
