//! Keeps images' features, in memory and on disk, and remembers which images are known to decode.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use ruminate_kernels::Matrix;
use ruminate_models::vision::Vision;

use super::planner::PlannedImage;
use super::spans::ImageSpans;
use crate::cache::{ByteLru, DiskCache, Hash, Priority, Reuse, Roots};
use crate::error::Result;

/// The features of 131,072 tokens, 4,096 wide.
const FEATURE_BYTES: usize = 1 << 30;
/// Some 13,000 images.
const KNOWN_BYTES: usize = 4 << 20;

pub struct FeatureStore {
    pub vision: Arc<Vision>,
    /// Each with its root.
    features: ByteLru<(Hash, Matrix)>,
    /// The root of each image that has been decoded. An image's pages may outlast its features.
    known: ByteLru<Hash>,
    disk: Option<Arc<DiskCache>>,
    /// Held while a request's image is decoded, which may take hundreds of megabytes.
    decoding: Mutex<()>,
    pub decoded_images: AtomicU64,
    pub encoded_images: AtomicU64,
}

impl FeatureStore {
    pub fn new(vision: Arc<Vision>, disk: Option<Arc<DiskCache>>) -> Self {
        Self {
            vision,
            features: ByteLru::new(FEATURE_BYTES),
            known: ByteLru::new(KNOWN_BYTES),
            disk,
            decoding: Mutex::default(),
            decoded_images: AtomicU64::default(),
            encoded_images: AtomicU64::default(),
        }
    }

    /// Decodes the images that are new, so that a damaged one is refused before its reply starts, and stalls no other.
    /// The features of the rest count as used.
    pub fn admit(&self, spans: &ImageSpans) -> Result<()> {
        for image in spans.images() {
            self.features.get(&image.key);
            if let Some(disk) = &self.disk
                && disk.pages.is_indexed(&image.key)
            {
                disk.set_priorities(vec![(image.key, Priority::now(Reuse::Proven))]);
            } else if self.known.get(&image.key).is_none() {
                let _held = self.decoding.lock();
                image.decode(&self.vision)?;
                self.decoded_images.fetch_add(1, Relaxed);
                self.known.put(image.key, image.root.into(), 0);
            }
        }
        Ok(())
    }

    /// With `may_store`, features from the disk are kept in memory too.
    pub fn get(&self, image: &PlannedImage, may_store: bool) -> Option<Matrix> {
        if let Some(cached) = self.features.get(&image.key) {
            return Some(cached.1.clone());
        }
        let record = self.disk.as_ref()?.read_record(&image.key)?;
        let features = self.vision.features(&image.plan, &record.payload.into())?;
        if may_store {
            self.remember(image, &features);
        }
        Some(features)
    }

    pub fn put(&self, image: &PlannedImage, features: &Matrix) {
        self.remember(image, features);
        if let Some(disk) = &self.disk {
            disk.save_features(image.root, image.key, features.bytes().to_vec());
        }
    }

    fn remember(&self, image: &PlannedImage, features: &Matrix) {
        self.features.put(image.key, Arc::new((image.root, features.clone())), features.bytes().len());
    }

    pub fn bytes(&self) -> usize {
        self.features.bytes()
    }

    /// Drops these roots' entries from memory. Their files are the disk cache's to delete.
    pub fn forget(&self, roots: &Roots) {
        self.features.remove_if(|(root, _)| roots.contains(root));
        self.known.remove_if(|root| roots.contains(root));
    }
}
