//! Says which mode was cheaper, if the repeats show that.

use statrs::statistics::Statistics;

use super::statistics::Estimate;
use crate::ThinkingMode;

/// With fewer repeats, the spread of the runs is itself a guess.
const MIN_REPEATS: usize = 3;
/// However steady, saving a smaller share of the time is no reason to choose a mode.
const MIN_SAVING: f64 = 0.03;

/// The difference in time between the modes, as a share of the slower one's.
pub struct Saving {
    /// The faster mode, if the difference is beyond the noise.
    pub winner: Option<ThinkingMode>,
    share: f64,
    noise: f64,
}

impl Saving {
    /// Takes each mode's seconds in each repeat. A repeat's two runs were close in time, so they are a pair.
    pub fn of(preserved: &[f64], interleaved: &[f64]) -> Option<Self> {
        let differences: Vec<f64> =
            preserved.iter().zip(interleaved).map(|(kept, cleared)| kept - cleared).collect();
        if differences.len() < MIN_REPEATS {
            return None;
        }
        let difference = Estimate::of_mean(&differences);
        let slower = preserved.mean().max(interleaved.mean());
        let share = difference.mean.abs() / slower;
        let noise = difference.margin()? / slower;
        let faster = ThinkingMode::from_clear_thinking(difference.mean > 0.0);
        Some(Self { winner: (share > noise && share >= MIN_SAVING).then_some(faster), share, noise })
    }

    pub fn figures(&self) -> String {
        format!("{:.0}% ± {:.0}% of the time", 100.0 * self.share, 100.0 * self.noise)
    }
}

/// The saving as the start of a sentence.
pub fn verdict(preserved: &[f64], interleaved: &[f64]) -> String {
    let Some(saving) = Saving::of(preserved, interleaved) else {
        return format!("It takes `--repeat {MIN_REPEATS}` or more to tell a cheaper mode from noise");
    };
    match saving.winner {
        Some(mode) => format!("{mode:?} was cheaper here, by {}", saving.figures()),
        None => format!("Neither mode was clearly cheaper here, as they differ by {}", saving.figures()),
    }
}

#[cfg(test)]
mod tests {
    use super::verdict;

    #[test]
    fn a_mode_is_named_only_beyond_the_noise() {
        // Differences of 1, 2 and 3 have a mean of 2 and a standard error of 1/√3, so the interval is ±2.48.
        assert!(verdict(&[9.0, 8.0, 7.0], &[10.0; 3]).ends_with("differ by 20% ± 25% of the time"));
        assert_eq!(
            verdict(&[8.1, 8.0, 7.9], &[10.0; 3]),
            "Preserved was cheaper here, by 20% ± 2% of the time"
        );
        assert!(verdict(&[10.0; 3], &[8.1, 8.0, 7.9]).starts_with("Interleaved was cheaper"));
        assert!(verdict(&[9.9; 3], &[10.0; 3]).starts_with("Neither"));
        assert!(verdict(&[1.0; 2], &[10.0; 2]).contains("--repeat 3"));
    }

    #[test]
    fn equal_modes_seldom_get_a_winner() {
        let mut rng = fastrand::Rng::with_seed(0);
        for repeats in [3, 5, 20] {
            let mut runs =
                || -> Vec<f64> { (0..repeats).map(|_| 10.0 + 3.0 * (rng.f64() + rng.f64())).collect() };
            let winners = (0..2000).filter(|_| !verdict(&runs(), &runs()).starts_with("Neither")).count();
            assert!(winners < 2000 * 7 / 100, "{winners} with {repeats} repeats");
        }
    }
}
