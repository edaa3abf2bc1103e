//! Confidence intervals and tests, all at 95% on both sides.

use serde::Serialize;
use statrs::distribution::{Binomial, ContinuousCDF, DiscreteCDF, Normal, StudentsT};
use statrs::statistics::Statistics;

const ALPHA: f64 = 0.05;
/// With fewer pairs, the sign test cannot rule out chance even if all point the same way.
pub const MIN_DECISIVE_PAIRS: u16 = 6;

/// The median and the range of some repeats.
#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    /// There must be a value.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            min: values[0],
            max: values[last],
        }
    }
}

/// A mean and its confidence interval. One value gives no interval.
#[derive(Clone, Copy, Serialize)]
pub struct Estimate {
    pub mean: f64,
    pub interval: Option<[f64; 2]>,
}

impl Estimate {
    /// By Student's t.
    pub fn of_mean(values: &[f64]) -> Self {
        let count = values.len() as f64;
        let mean = values.mean();
        let margin = StudentsT::new(0.0, 1.0, count - 1.0)
            .map(|t| t.inverse_cdf(1.0 - ALPHA / 2.0) * values.std_dev() / count.sqrt());
        Self { mean, interval: margin.ok().map(|margin| [mean - margin, mean + margin]) }
    }

    /// Wilson's score interval, which holds at 0% and 100% too.
    pub fn of_share(hits: usize, trials: usize) -> Self {
        let z = Normal::standard().inverse_cdf(1.0 - ALPHA / 2.0);
        let trials = trials as f64;
        let share = hits as f64 / trials;
        let weight = z * z / trials;
        let centre = (share + weight / 2.0) / (1.0 + weight);
        let margin = (weight * share * (1.0 - share) + weight * weight / 4.0).sqrt() / (1.0 + weight);
        Self { mean: share, interval: Some([(centre - margin).max(0.0), (centre + margin).min(1.0)]) }
    }

    /// Half the interval's width.
    pub fn margin(&self) -> Option<f64> {
        self.interval.map(|[low, high]| (high - low) / 2.0)
    }
}

/// The exact sign test on the pairs that differ: how often chance alone gives a split this uneven.
pub struct SignTest {
    pub p: f64,
}

impl SignTest {
    pub fn new(wins: usize, losses: usize) -> Self {
        let tosses = Binomial::new(0.5, (wins + losses) as u64).expect("a half is a probability");
        Self { p: (2.0 * tosses.cdf(wins.min(losses) as u64)).min(1.0) }
    }

    pub fn rules_out_chance(&self) -> bool {
        self.p < ALPHA
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_near(actual: [f64; 2], expected: [f64; 2]) {
        assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3), "{actual:?}");
    }

    /// The expected values are SciPy's: `ttest_1samp`, `binomtest` and its `proportion_ci(method="wilson")`.
    #[test]
    fn intervals_and_tests_agree_with_scipy() {
        assert_near(Estimate::of_mean(&[1.0, 2.0, 3.0]).interval.unwrap(), [-0.4841, 4.4841]);
        assert_near(Estimate::of_share(8, 10).interval.unwrap(), [0.4902, 0.9433]);
        assert_near(Estimate::of_share(0, 6).interval.unwrap(), [0.0, 0.3903]);
        assert_near([SignTest::new(9, 1).p, SignTest::new(3, 7).p], [0.0215, 0.3438]);
        assert!(Estimate::of_mean(&[1.0]).interval.is_none());
        assert!(!SignTest::new(0, 0).rules_out_chance());
    }

    #[test]
    fn the_fewest_decisive_pairs_are_just_enough() {
        let pairs = usize::from(MIN_DECISIVE_PAIRS);
        assert!(SignTest::new(pairs, 0).rules_out_chance());
        assert!(!SignTest::new(pairs - 1, 0).rules_out_chance());
    }
}
