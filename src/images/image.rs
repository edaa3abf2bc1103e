//! An image, as a caller gives it.

use std::fmt;
use std::sync::Arc;

use ruminate_models::vision::ImageFile;

use crate::error::{Error, Result};

/// A PNG, JPEG, WebP or GIF file's bytes. Clones share them.
#[derive(Clone)]
pub struct Image {
    pub(crate) file: Arc<ImageFile>,
    name: Arc<str>,
}

impl Image {
    /// Reads the header, and refuses other formats and absurd sizes. The pixels are decoded only if a model needs them.
    ///
    /// `name` is what errors call the image, such as its path. The model does not see it.
    pub fn new(name: &str, bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let file = ImageFile::new(bytes.into()).map_err(|problem| Error::invalid(name, problem))?;
        Ok(Self { file: Arc::new(file), name: name.into() })
    }

    /// The file's bytes.
    pub fn bytes(&self) -> &[u8] {
        self.file.bytes()
    }

    /// The type that those bytes have, such as `image/png`.
    pub fn media_type(&self) -> &'static str {
        self.file.media_type()
    }

    pub(crate) fn invalid(&self, problem: impl ToString) -> Error {
        Error::invalid(&*self.name, problem)
    }
}

/// Images with the same bytes are equal, whatever their names.
impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.file.hash == other.file.hash
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = self.file.size;
        write!(f, "Image({:?}, {} x {})", self.name, size.width, size.height)
    }
}
