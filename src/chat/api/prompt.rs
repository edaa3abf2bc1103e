//! A rendered request.

use crate::images::ImageSpans;

/// Exactly what the model is given.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Prompt {
    /// The token ids.
    pub tokens: Vec<u32>,
    /// The text of the tokens.
    pub text: String,
    pub(crate) images: ImageSpans,
    /// For each message, about how many tokens precede its text. Zero where that is not known.
    pub(crate) offsets: Vec<usize>,
    /// For each message, the bytes between those tokens and its text.
    pub(crate) leads: Vec<usize>,
    /// The escaped text from the last assistant tag on.
    pub(crate) opening: String,
}

impl Prompt {
    /// The tokens as the cache knows them.
    pub(crate) fn keys(&self) -> Vec<u32> {
        self.images.keyed(&self.tokens)
    }
}
