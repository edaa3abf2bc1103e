//! Says which mode was cheaper, if the repeats show that.

/// With fewer repeats, the spread of the runs is itself a guess.
const MIN_REPEATS: usize = 3;
/// However steady, saving a smaller share of the time is no reason to choose a mode.
const MIN_SAVING: f64 = 0.03;
/// Student's t for 95% on both sides, from two degrees of freedom on. For more, the last value errs towards caution.
const CRITICAL_T: [f64; 9] = [4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];

/// Takes each mode's seconds in each repeat. A repeat's two runs were close in time, so they are compared as a pair.
pub fn verdict(preserved: &[f64], interleaved: &[f64]) -> String {
    let repeats = preserved.len();
    if repeats < MIN_REPEATS {
        return format!("It takes `--repeat {MIN_REPEATS}` or more to tell a cheaper mode from noise");
    }
    let differences: Vec<f64> =
        preserved.iter().zip(interleaved).map(|(kept, cleared)| kept - cleared).collect();
    let difference = mean(&differences);
    let squares: f64 = differences.iter().map(|each| (each - difference).powi(2)).sum();
    let standard_error = (squares / (repeats * (repeats - 1)) as f64).sqrt();
    let t = CRITICAL_T[(repeats - MIN_REPEATS).min(CRITICAL_T.len() - 1)];

    let slower = mean(preserved).max(mean(interleaved));
    let saving = difference.abs() / slower;
    let noise = t * standard_error / slower;
    let figures = format!("{:.0}% ± {:.0}% of the time", 100.0 * saving, 100.0 * noise);
    if saving > noise && saving >= MIN_SAVING {
        let winner = if difference < 0.0 { "Preserved" } else { "Interleaved" };
        return format!("{winner} was cheaper here, by {figures}");
    }
    format!("Neither mode was clearly cheaper here, as they differ by {figures}")
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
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
