//! A sequence's images, with the features of those that it is about to compute.

use std::ops::Range;
use std::sync::Arc;

use ruminate_kernels::Matrix;

use crate::cache::Hash;
use crate::images::{ImageSpans, PlannedImage};

#[derive(Default)]
pub struct HeldImages {
    pub spans: ImageSpans,
    /// By their images' keys. They are held here, as the store may drop them at any time.
    features: Vec<(Hash, Matrix)>,
}

impl HeldImages {
    pub fn new(spans: ImageSpans) -> Self {
        Self { spans, features: Vec::new() }
    }

    pub fn hold(&mut self, image: &PlannedImage, features: Matrix) {
        self.features.push((image.key, features));
    }

    /// Lets go of the features that none of these tokens needs.
    pub fn keep_for(&mut self, tokens: Range<usize>) {
        self.features.retain(|(key, _)| self.spans.within(tokens.clone()).any(|span| span.image.key == *key));
    }

    /// The first image among these tokens whose features are not held, and the first of the tokens that needs them.
    pub fn first_missing(&self, tokens: Range<usize>) -> Option<(&Arc<PlannedImage>, usize)> {
        let span = self.spans.within(tokens.clone()).find(|span| self.held(&span.image).is_none())?;
        Some((&span.image, span.tokens.start.max(tokens.start)))
    }

    /// The rows that stand for the images among these tokens, each run with its offset in them.
    pub fn rows_for(&self, tokens: Range<usize>) -> Vec<(usize, Matrix)> {
        let mut rows = Vec::new();
        for span in self.spans.within(tokens.clone()) {
            let features =
                self.held(&span.image).expect("a token is scheduled only once its features are held");
            let start = span.tokens.start.max(tokens.start);
            let first = span.first_feature + start - span.tokens.start;
            let count = span.tokens.end.min(tokens.end) - start;
            rows.push((start - tokens.start, features.slice(first..first + count)));
        }
        rows
    }

    fn held(&self, image: &PlannedImage) -> Option<&Matrix> {
        self.features.iter().find(|(key, _)| *key == image.key).map(|(_, features)| features)
    }
}
