//! Measures what drafts cost on this machine, at each size of batch.
//!
//! A cost is the time that one drafted token adds, in units of what a token costs without drafts. It is always
//! taken against recent plain steps of a like batch, so it stays true as contexts grow and the machine's speed drifts.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

/// A figure is the median of this many of the latest samples.
const SAMPLES: usize = 7;
/// Fewer samples than this could be one hiccup of the machine.
const MIN_SAMPLES: usize = 3;
/// After this many steps a cost is forgotten, or one that was too high would never be measured again.
const COST_LIFETIME: u64 = 4096;
/// Plain steps older than this many steps are no measure for a new one.
const PLAIN_LIFETIME: u64 = 48;
/// A cost that has not been measured is taken to be low, so that drafts are tried.
const DEFAULT_COST: f32 = 0.15;

/// The replies that decode together.
#[derive(Clone, Copy, Default)]
pub struct DecodeLoad {
    pub replies: usize,
    /// The replies' lengths, summed.
    pub context: usize,
}

impl DecodeLoad {
    fn is_similar(self, other: Self) -> bool {
        let slack = self.context / 8 + 256 * self.replies;
        self.replies == other.replies && self.context.abs_diff(other.context) <= slack
    }
}

/// What is paid for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum CostItem {
    /// A row of the model's step, where each reply that drafts has this many.
    Row(usize),
    /// A token from the draft layer.
    LayerToken,
}

/// Samples with the steps that they were taken in, oldest first.
#[derive(Default)]
struct RecentSamples(VecDeque<(u64, f32)>);

impl RecentSamples {
    fn push(&mut self, step: u64, value: f32) {
        if self.0.len() == SAMPLES {
            self.0.pop_front();
        }
        self.0.push_back((step, value));
    }

    /// The median of the samples from step `since` on, if there are `least`. Noise only adds time, so of two
    /// middle values the lower is taken.
    fn median(&self, since: u64, least: usize) -> Option<f32> {
        let recent = self.0.iter().filter(|&&(step, _)| step >= since);
        let mut values: Vec<f32> = recent.map(|&(_, value)| value).collect();
        values.sort_by(f32::total_cmp);
        (values.len() >= least).then(|| values[(values.len() - 1) / 2])
    }
}

#[derive(Default)]
pub struct CostModel {
    step: u64,
    /// The seconds that plain steps took, which are those without drafts.
    plain: RecentSamples,
    /// The load of the last plain step.
    plain_load: DecodeLoad,
    costs: HashMap<(usize, CostItem), RecentSamples>,
}

/// Small counts each have a cost of their own. Larger ones share one with their neighbours.
fn size_class(count: usize) -> usize {
    if count <= 8 { count } else { count.next_multiple_of(count.next_power_of_two() / 4) }
}

fn key(replies: usize, item: CostItem) -> (usize, CostItem) {
    match item {
        CostItem::Row(count) => (size_class(replies), CostItem::Row(size_class(count))),
        CostItem::LayerToken => (size_class(replies), item),
    }
}

impl CostModel {
    /// The seconds that this batch takes without drafts, if that is known.
    pub fn plain_time(&self, load: DecodeLoad) -> Option<f32> {
        let time = self.plain.median(self.step.saturating_sub(PLAIN_LIFETIME), 1);
        time.filter(|&time| time > 0.0 && load.is_similar(self.plain_load))
    }

    /// The cost of a token from the draft layer.
    pub fn layer_cost(&self, replies: usize) -> f32 {
        self.measured(replies, CostItem::LayerToken).unwrap_or(DEFAULT_COST)
    }

    /// The cost of all the rows of a draft of 1, 2 and so on tokens.
    ///
    /// A row past the lengths that are measured is never taken to be free, though a dense model's first few are.
    pub fn draft_costs(&self, replies: usize, most: usize) -> Vec<f32> {
        let mut total = 0.0;
        let mut next_row = DEFAULT_COST;
        let of_count = |count| {
            total += next_row;
            if let Some(row) = self.measured(replies, CostItem::Row(count)) {
                total = row * count as f32;
                next_row = row.max(DEFAULT_COST);
            }
            total
        };
        (1..=most).map(of_count).collect()
    }

    fn measured(&self, replies: usize, item: CostItem) -> Option<f32> {
        self.costs.get(&key(replies, item))?.median(self.step.saturating_sub(COST_LIFETIME), MIN_SAMPLES)
    }

    /// Notes a step that only decoded. `drafts` has the length of each draft in it.
    pub fn record_step(&mut self, load: DecodeLoad, drafts: &[usize], time: Duration) {
        self.step += 1;
        if drafts.is_empty() {
            if !load.is_similar(self.plain_load) {
                self.plain = RecentSamples::default();
            }
            self.plain_load = load;
            self.plain.push(self.step, time.as_secs_f32());
        } else if let Some(plain) = self.plain_time(load) {
            let rows: usize = drafts.iter().sum();
            self.record(load, CostItem::Row(rows.div_ceil(drafts.len())), rows, time.as_secs_f32() - plain);
        }
    }

    /// Notes that the draft layer gave `tokens` tokens for this batch.
    pub fn record_layer(&mut self, load: DecodeLoad, tokens: usize, time: Duration) {
        self.record(load, CostItem::LayerToken, tokens, time.as_secs_f32());
    }

    fn record(&mut self, load: DecodeLoad, item: CostItem, count: usize, seconds: f32) {
        let Some(plain) = self.plain_time(load) else { return };
        let cost = (seconds / count as f32) / (plain / load.replies as f32);
        self.costs.entry(key(load.replies, item)).or_default().push(self.step, cost.max(0.0));
    }
}
