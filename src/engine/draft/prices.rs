//! Measures what drafts cost on this machine, at each size of batch.
//!
//! A price is the time that one drafted token adds, in units of what a token costs without drafts. It is always
//! taken against recent plain steps of a like batch, so it stays true as contexts grow and the machine's speed drifts.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

/// A figure is the median of this many of the latest samples.
const SAMPLES: usize = 7;
/// Fewer samples than this could be one hiccup of the machine.
const LEAST_SAMPLES: usize = 3;
/// In steps. After this long a price is forgotten, or one that was too high would never be measured again.
const PRICE_LIFE: u64 = 4096;
/// In steps. Plain steps older than this are no measure for a new one.
const PLAIN_LIFE: u64 = 48;
/// Until it is measured. It is low, so that drafts get their try.
const FIRST_PRICE: f32 = 0.15;

/// The replies that decode together.
#[derive(Clone, Copy, Default)]
pub struct Batch {
    pub replies: usize,
    /// Their lengths, summed.
    pub context: usize,
}

impl Batch {
    fn is_like(self, other: Self) -> bool {
        let slack = self.context / 8 + 256 * self.replies;
        self.replies == other.replies && self.context.abs_diff(other.context) <= slack
    }
}

/// What is paid for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Item {
    /// A row of the model's step, where each reply that drafts has this many.
    Row(usize),
    /// A token from the draft layer.
    LayerToken,
}

/// Samples with the steps that they were taken in, oldest first.
#[derive(Default)]
struct Samples(VecDeque<(u64, f32)>);

impl Samples {
    fn push(&mut self, step: u64, value: f32) {
        if self.0.len() == SAMPLES {
            self.0.pop_front();
        }
        self.0.push_back((step, value));
    }

    /// Of those from step `since` on, if there are `least`. Noise only adds time, so a tie goes to the lower.
    fn median(&self, since: u64, least: usize) -> Option<f32> {
        let recent = self.0.iter().filter(|&&(step, _)| step >= since);
        let mut values: Vec<f32> = recent.map(|&(_, value)| value).collect();
        values.sort_by(f32::total_cmp);
        (values.len() >= least).then(|| values[(values.len() - 1) / 2])
    }
}

#[derive(Default)]
pub struct Prices {
    step: u64,
    /// The seconds that plain steps took, and the batch of the last.
    plain: Samples,
    plain_batch: Batch,
    prices: HashMap<(usize, Item), Samples>,
}

/// Small counts each have a price of their own. Larger ones share one with their neighbours.
fn size_class(count: usize) -> usize {
    if count <= 8 { count } else { count.next_multiple_of(count.next_power_of_two() / 4) }
}

fn key(replies: usize, item: Item) -> (usize, Item) {
    match item {
        Item::Row(count) => (size_class(replies), Item::Row(size_class(count))),
        Item::LayerToken => (size_class(replies), item),
    }
}

impl Prices {
    /// The seconds that this batch takes without drafts, if that is known.
    pub fn plain_time(&self, batch: Batch) -> Option<f32> {
        let time = self.plain.median(self.step.saturating_sub(PLAIN_LIFE), 1);
        time.filter(|&time| time > 0.0 && batch.is_like(self.plain_batch))
    }

    /// The price of a token from the draft layer.
    pub fn layer_token(&self, replies: usize) -> f32 {
        self.measured(replies, Item::LayerToken).unwrap_or(FIRST_PRICE)
    }

    /// The price of each row in a draft of 1, 2 and so on tokens. One that is not measured is as the one before.
    pub fn rows(&self, replies: usize, most: usize) -> Vec<f32> {
        let mut price = FIRST_PRICE;
        let of_count = |count| {
            price = self.measured(replies, Item::Row(count)).unwrap_or(price);
            price
        };
        (1..=most).map(of_count).collect()
    }

    fn measured(&self, replies: usize, item: Item) -> Option<f32> {
        self.prices.get(&key(replies, item))?.median(self.step.saturating_sub(PRICE_LIFE), LEAST_SAMPLES)
    }

    /// Notes a step that only decoded. `drafts` has the length of each draft in it.
    pub fn record_step(&mut self, batch: Batch, drafts: &[usize], time: Duration) {
        self.step += 1;
        if drafts.is_empty() {
            if !batch.is_like(self.plain_batch) {
                self.plain = Samples::default();
            }
            self.plain_batch = batch;
            self.plain.push(self.step, time.as_secs_f32());
        } else if let Some(plain) = self.plain_time(batch) {
            let rows: usize = drafts.iter().sum();
            self.record(batch, Item::Row(rows.div_ceil(drafts.len())), rows, time.as_secs_f32() - plain);
        }
    }

    /// Notes that the draft layer gave `tokens` tokens for this batch.
    pub fn record_layer(&mut self, batch: Batch, tokens: usize, time: Duration) {
        self.record(batch, Item::LayerToken, tokens, time.as_secs_f32());
    }

    fn record(&mut self, batch: Batch, item: Item, count: usize, seconds: f32) {
        let Some(plain) = self.plain_time(batch) else { return };
        let price = (seconds / count as f32) / (plain / batch.replies as f32);
        self.prices.entry(key(batch.replies, item)).or_default().push(self.step, price.max(0.0));
    }
}
