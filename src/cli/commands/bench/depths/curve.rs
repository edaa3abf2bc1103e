//! The time of a step, by its depth and its tokens: measured at some points, and linear between them.

use super::DepthSpeed;
use crate::cli::commands::bench::statistics::Spread;

/// Steps of several sizes were timed, as a small one reads the same weights for fewer tokens.
#[derive(Clone)]
pub struct SpeedCurve {
    /// The tokens of each kind of step, rising from one to a whole chunk.
    pub sizes: Vec<usize>,
    /// In rising order.
    pub depths: Vec<DepthSamples>,
}

#[derive(Clone)]
pub struct DepthSamples {
    pub depth: usize,
    /// Where the steps started. That is the depth, unless they would then have passed the end of the context.
    pub start: usize,
    /// For each size, a step's seconds in each round.
    pub seconds: Vec<Vec<f64>>,
}

impl DepthSamples {
    fn median(&self, size: usize) -> f64 {
        Spread::of(self.seconds[size].iter().copied()).median
    }
}

impl SpeedCurve {
    pub fn speeds(&self) -> Vec<DepthSpeed> {
        let speed = |samples: &DepthSamples| DepthSpeed {
            depth: samples.depth,
            prefill_tokens_per_second: self.chunk() as f64 / samples.median(self.sizes.len() - 1),
            decode_tokens_per_second: Some(1.0 / samples.median(0)),
        };
        self.depths.iter().map(speed).collect()
    }

    /// The greatest depth, if there are two to draw a line through.
    pub fn reach(&self) -> Option<usize> {
        let [first, .., last] = &self.depths[..] else { return None };
        (first.start < last.start).then_some(last.depth)
    }

    pub fn prefill_seconds(&self, cached: usize, prompt: usize) -> f64 {
        let starts = (cached..prompt).step_by(self.chunk());
        starts.map(|start| self.step_seconds(start, self.chunk().min(prompt - start))).sum()
    }

    pub fn decode_speed(&self, depth: usize) -> f64 {
        1.0 / self.step_seconds(depth, 1)
    }

    fn chunk(&self) -> usize {
        self.sizes[self.sizes.len() - 1]
    }

    /// A step's tokens attend, on average, to as many as lie before its middle.
    fn step_seconds(&self, start: usize, tokens: usize) -> f64 {
        let middle = |start: usize, tokens: usize| start as f64 + tokens as f64 / 2.0;
        let at_this_depth = |(index, &size): (usize, &usize)| {
            let point = |samples: &DepthSamples| (middle(samples.start, size), samples.median(index));
            (size as f64, interpolate(self.depths.iter().map(point).collect(), middle(start, tokens)))
        };
        interpolate(self.sizes.iter().enumerate().map(at_this_depth).collect(), tokens as f64)
    }
}

/// Past the last point the line goes on, but never falls, as only noise makes a deeper step quicker.
fn interpolate(mut points: Vec<(f64, f64)>, x: f64) -> f64 {
    points.dedup_by_key(|point| point.0);
    if points.len() == 1 {
        return points[0].1;
    }
    let next = points.partition_point(|point| point.0 < x).clamp(1, points.len() - 1);
    let (x0, y0) = points[next - 1];
    let (x1, y1) = points[next];
    let y = y0 + (y1 - y0) * (x - x0) / (x1 - x0);
    match x {
        _ if x > x1 => y.max(y1),
        // Attention is at most all of a step's time, so that shrinks at most in proportion.
        _ if x < x0 => y.clamp(y0 * x / x0, y0),
        _ => y,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A model whose step takes 10 ms, and for each token 1 ms and 1 µs for each token that it attends to.
    fn true_seconds(start: usize, tokens: usize) -> f64 {
        0.01 + (start..start + tokens).map(|position| 1e-3 + 1e-6 * (position as f64 + 0.5)).sum::<f64>()
    }

    fn curve(depths: &[usize]) -> SpeedCurve {
        let sizes = vec![1, 32, 512];
        let samples = |&depth: &usize| DepthSamples {
            depth,
            start: depth,
            // The median leaves out a round that was disturbed.
            seconds: sizes
                .iter()
                .map(|&size| [1.0, 3.0, 1.0].map(|k| k * true_seconds(depth, size)).into())
                .collect(),
        };
        SpeedCurve { depths: depths.iter().map(samples).collect(), sizes }
    }

    #[test]
    fn a_linear_cost_is_recovered_between_the_depths_and_beyond_them() {
        for depths in [&[0, 4000][..], &[2000, 4000, 16_000]] {
            let curve = curve(depths);
            for cached in [0, 1000, 9000, 100_000] {
                let expected = true_seconds(cached, 512) + true_seconds(cached + 512, 200);
                assert!((curve.prefill_seconds(cached, cached + 712) / expected - 1.0).abs() < 1e-6);
                assert!((curve.decode_speed(cached) * true_seconds(cached, 1) - 1.0).abs() < 1e-6);
            }
        }
    }

    #[test]
    fn noise_gives_no_time_below_zero_and_one_depth_no_line() {
        assert_eq!(interpolate(vec![(0.0, 2.0), (10.0, 1.0)], 1000.0), 1.0);
        assert_eq!(interpolate(vec![(100.0, 1.0), (101.0, 2.0)], 50.0), 0.5);
        assert_eq!(curve(&[4000]).reach(), None);
    }
}
