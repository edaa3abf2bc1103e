//! Decides an image's tokens and its key.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use ruminate_models::vision::{Frames, ImagePlan, Vision};

use super::image::Image;
use crate::cache::{Hash, derive};
use crate::error::Result;

/// The most images in a prompt.
const MAX_IMAGES: usize = 1000;

/// An image as one model sees it under one salt.
pub struct PlannedImage {
    /// Names the image's features.
    pub key: Hash,
    pub root: Hash,
    pub plan: ImagePlan,
    image: Image,
    /// The pixels, from their decoding until the tower takes them.
    frames: Mutex<Option<Frames>>,
}

impl PlannedImage {
    /// Decodes the image ahead of the tower.
    pub fn decode(&self, vision: &Vision) -> Result<()> {
        *self.frames.lock() = Some(self.take_frames(vision)?);
        Ok(())
    }

    pub fn take_frames(&self, vision: &Vision) -> Result<Frames> {
        let decode =
            || vision.frames(&self.image.file, self.plan).map_err(|problem| self.image.invalid(problem));
        self.frames.lock().take().map_or_else(decode, Ok)
    }
}

#[derive(Clone)]
pub struct ImagePlanner {
    pub vision: Arc<Vision>,
    /// Whether keys outlive the process, and so must tell one tower from another.
    pub are_keys_stored: bool,
}

impl ImagePlanner {
    /// The planner, if the model has one and these images are not too many. `None` if there are no images.
    pub fn for_images<'a>(
        planner: Option<&Self>,
        images: impl IntoIterator<Item = &'a Image>,
    ) -> Result<Option<&Self>> {
        let mut images = images.into_iter();
        let Some(first) = images.next() else { return Ok(None) };
        if let Some(surplus) = images.nth(MAX_IMAGES - 1) {
            return Err(
                surplus.invalid(format_args!("is past the limit of {MAX_IMAGES} images; drop older ones"))
            );
        }
        let problem = "is an image, but this model reads text only; leave it out, or load a model that sees";
        planner.map(Some).ok_or_else(|| first.invalid(problem))
    }

    pub fn plan(&self, image: &Image, root: &Hash) -> Arc<PlannedImage> {
        self.with_plan(image, self.vision.plan(image.file.size), root)
    }

    /// Plans an image for the first of these runs of placeholders, or for as many as it has tiles.
    pub fn plan_for_runs(
        &self,
        image: &Image,
        runs: &[Range<usize>],
        root: &Hash,
    ) -> Result<Arc<PlannedImage>> {
        let usual = self.vision.plan(image.file.size);
        let fits = |runs: &[Range<usize>]| runs.iter().all(|run| run.len() == usual.grid.area());
        if runs.get(..usual.frames()).is_some_and(fits) {
            return Ok(self.with_plan(image, usual, root));
        }
        let found = runs.first().map_or(0, Range::len);
        let plan = self.vision.plan_with_tokens(image.file.size, found).ok_or_else(|| {
            let (runs, tokens) = (usual.frames(), usual.grid.area());
            image.invalid(format_args!(
                "takes {runs} run(s) of {tokens} placeholders, but the prompt has {found} there; \
                 `/tokenize` gives a chat's tokens"
            ))
        })?;
        Ok(self.with_plan(image, plan, root))
    }

    fn with_plan(&self, image: &Image, plan: ImagePlan, root: &Hash) -> Arc<PlannedImage> {
        let tower = if self.are_keys_stored { self.vision.fingerprint() } else { Default::default() };
        let key = derive(&derive(root, &tower), self.vision.identity(&image.file, &plan).as_bytes());
        Arc::new(PlannedImage { key, root: *root, plan, image: image.clone(), frames: Mutex::default() })
    }

    /// The runs of placeholders in a raw prompt.
    pub fn placeholder_runs(&self, tokens: &[u32]) -> Vec<Range<usize>> {
        let mut runs = Vec::new();
        let mut start = 0;
        for run in tokens.chunk_by(|one, next| one == next) {
            if run[0] == self.vision.placeholder {
                runs.push(start..start + run.len());
            }
            start += run.len();
        }
        runs
    }
}
