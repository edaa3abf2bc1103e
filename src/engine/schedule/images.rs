//! Gets the features that a step's prefills are about to need: from the store, or else a little further in the tower.
//!
//! This comes after prefixes are reused, so an image whose pages are cached costs nothing.

use std::time::Duration;

use super::background::Lane;
use super::scheduler::Scheduler;
use crate::engine::job::catch_panic;
use crate::engine::sequence::EndReason;

/// Beside replies, the tower gets as much time in a step as the model took in the last, within these bounds.
const MIN_TOWER_TIME: Duration = Duration::from_millis(20);
const MAX_TOWER_TIME: Duration = Duration::from_millis(500);

impl Scheduler {
    pub(super) fn prepare_images(&mut self, lane: Lane) {
        let Some(encoder) = self.cache.model.image_encoder() else { return };
        let mut wanted = Vec::new();
        for (index, sequence) in self.queue.sequences.iter_mut().enumerate() {
            let is_served = sequence.is_prewarm() == (lane == Lane::Prewarm);
            if !is_served || !sequence.is_prefilling() || sequence.is_restoring {
                continue;
            }
            let start = sequence.path.len();
            let ahead = start..start + sequence.pending().min(self.prefill_chunk);
            while let Some((image, _)) = sequence.images.first_missing(ahead.clone()) {
                let image = image.clone();
                let Some(features) = encoder.store.get(&image, !sequence.stats.is_forgotten) else {
                    wanted.push((index, image));
                    break;
                };
                sequence.images.hold(&image, features);
            }
        }
        // An image that was begun is finished first, as each holds memory on the device.
        let Some((index, image)) =
            wanted.iter().min_by_key(|(_, image)| !encoder.runs.contains_key(&image.key))
        else {
            return;
        };
        let time = match lane {
            Lane::Replies => self.model_time.clamp(MIN_TOWER_TIME, MAX_TOWER_TIME),
            Lane::Prewarm => Duration::ZERO,
        };
        let sequence = &mut self.queue.sequences[*index];
        match catch_panic(|| encoder.advance(image, time)) {
            Ok(None) => {}
            Ok(Some(features)) => {
                if !sequence.stats.is_forgotten {
                    encoder.store.put(image, &features);
                }
                sequence.images.hold(image, features);
            }
            Err(error) => {
                encoder.runs.remove(&image.key);
                sequence.end_reason = Some(EndReason::Failed(error));
                self.retire();
            }
        }
    }

    /// Gives up the images that no sequence has yet to compute.
    pub(super) fn drop_unwanted_tower_runs(&mut self) {
        let Some(encoder) = self.cache.model.image_encoder() else { return };
        encoder.runs.retain(|key, _| {
            self.queue.sequences.iter().any(|sequence| {
                let mut ahead = sequence.images.spans.within(sequence.path.len()..sequence.tokens.len());
                ahead.any(|span| span.image.key == *key)
            })
        });
    }
}
