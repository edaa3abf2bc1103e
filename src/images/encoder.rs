//! Runs the vision tower on the engine's thread, a little at a time.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ruminate_kernels::{Backend, FileWatcher, Matrix};
use ruminate_models::vision::{Tower, TowerRun};

use super::planner::PlannedImage;
use super::store::FeatureStore;
use crate::cache::Hash;
use crate::error::{Error, Result};

pub struct ImageEncoder {
    pub store: Arc<FeatureStore>,
    backend: Backend,
    files: Arc<FileWatcher>,
    slice_patches: usize,
    /// `None` until the first image.
    tower: Option<Tower>,
    /// The images that have been begun, by their keys.
    pub runs: HashMap<Hash, TowerRun>,
}

impl ImageEncoder {
    pub fn new(
        store: Arc<FeatureStore>,
        backend: Backend,
        files: Arc<FileWatcher>,
        slice_patches: usize,
    ) -> Self {
        Self { store, backend, files, slice_patches, tower: None, runs: HashMap::new() }
    }

    /// Works on an image for about `time`, and for one slice at least. Gives its features once they are done.
    pub fn advance(&mut self, image: &PlannedImage, time: Duration) -> Result<Option<Matrix>> {
        let started = Instant::now();
        loop {
            let features = self.run_slice(image)?;
            if features.is_some() || started.elapsed() >= time {
                return Ok(features);
            }
        }
    }

    fn run_slice(&mut self, image: &PlannedImage) -> Result<Option<Matrix>> {
        let vision = &self.store.vision;
        let Some(tower) = &mut self.tower else {
            let tower = self.files.read(|| Tower::new(vision.clone(), &self.backend));
            self.tower = Some(tower.map_err(Error::model_changed)?.map_err(Error::compute)?);
            return Ok(None);
        };
        if self.files.read(|| tower.load_more()).map_err(Error::model_changed)?.map_err(Error::compute)? {
            return Ok(None);
        }
        let run = match self.runs.entry(image.key) {
            Entry::Occupied(run) => run.into_mut(),
            Entry::Vacant(place) => {
                let run = TowerRun::new(tower, image.take_frames(vision)?, self.slice_patches);
                place.insert(run.map_err(Error::compute)?)
            }
        };
        let Some(features) = run.advance(tower).map_err(Error::compute)? else { return Ok(None) };
        self.runs.remove(&image.key);
        // Some devices read the weights from their files at each use.
        self.files.read(|| ()).map_err(Error::model_changed)?;
        self.store.encoded_images.fetch_add(1, Relaxed);
        Ok(Some(features))
    }
}
