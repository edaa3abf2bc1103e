//! The tensors of a checkpoint, by their names in its files.

use std::collections::HashMap;
use std::path::Path;
use std::sync::OnceLock;
use std::time::SystemTime;

use ruminate_kernels::{Blob, Format, Matrix};

use crate::error::{Error, Result};

/// Files up to this size are hashed whole; hashing a larger one would hold up the start.
const MAX_FULLY_HASHED_BYTES: usize = 512 << 20;
const FP8_BLOCK: usize = 128;

struct TensorFile {
    name: String,
    bytes: Blob,
    modified: Option<SystemTime>,
}

impl TensorFile {
    fn modified_nanos(&self) -> u128 {
        let since_epoch = self.modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        since_epoch.unwrap_or_default().as_nanos()
    }
}

struct StoredTensor {
    /// `Fp8` here means bare codes, with their scales in another tensor. The error is the name of a
    /// type that we cannot read, which matters only if a layer asks for the tensor.
    format: Result<Format, String>,
    dims: Vec<usize>,
    bytes: Blob,
    file: usize,
}

pub struct Tensors {
    location: String,
    /// The part of the config that is not in the tensors' files.
    config_bytes: Vec<u8>,
    files: Vec<TensorFile>,
    /// How many of the files the fingerprint covers, if not all.
    fingerprinted: Option<usize>,
    fingerprint: OnceLock<[u8; 32]>,
    by_name: HashMap<String, StoredTensor>,
}

impl Tensors {
    pub fn new(location: String, config_bytes: Vec<u8>) -> Self {
        Self {
            location,
            config_bytes,
            files: Vec::new(),
            fingerprinted: None,
            fingerprint: OnceLock::new(),
            by_name: HashMap::new(),
        }
    }

    /// The tensors that follow are in this file.
    pub fn begin_file(&mut self, name: String, bytes: Blob) {
        let modified = std::fs::metadata(&name).and_then(|metadata| metadata.modified()).ok();
        self.files.push(TensorFile { name, bytes, modified });
    }

    /// Files that are begun after this are left out of the fingerprint.
    pub fn end_fingerprint(&mut self) {
        self.fingerprinted.get_or_insert(self.files.len());
    }

    /// `dims` are outermost first.
    pub fn add(
        &mut self,
        name: String,
        format: Result<Format, String>,
        dims: Vec<usize>,
        start: usize,
        len: usize,
    ) -> Result<()> {
        let file = self.files.last().expect("a file was begun");
        let Some(bytes) = file.bytes.slice(start, len) else {
            let cause = format!(
                "the file ends at byte {}, before the end of tensor {name:?}; download it again",
                file.bytes.len()
            );
            return Err(Error::at(&file.name, cause));
        };
        self.by_name.insert(name, StoredTensor { format, dims, bytes, file: self.files.len() - 1 });
        Ok(())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn dims(&self, name: &str) -> Option<&[usize]> {
        self.by_name.get(name).map(|tensor| &tensor.dims[..])
    }

    /// The name, format, rows and columns of everything with two dimensions or more.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, Format, usize, usize)> {
        self.by_name.iter().filter(|(_, tensor)| tensor.dims.len() > 1).filter_map(|(name, tensor)| {
            let (&cols, leading) = tensor.dims.split_last()?;
            Some((name.as_str(), *tensor.format.as_ref().ok()?, leading.iter().product(), cols))
        })
    }

    /// A tensor of this shape, with all but its last dimension flattened.
    pub fn matrix(&self, name: &str, dims: &[usize]) -> Result<Matrix> {
        let tensor = self
            .by_name
            .get(name)
            .ok_or_else(|| Error::at(&self.location, format!("tensor {name:?} is missing")))?;
        let invalid =
            |cause: String| Error::at(&self.files[tensor.file].name, format!("tensor {name:?} {cause}"));
        let squeezed = |dims: &[usize]| dims.iter().copied().filter(|&dim| dim != 1).collect::<Vec<_>>();
        if squeezed(&tensor.dims) != squeezed(dims) || dims.contains(&0) {
            return Err(invalid(format!(
                "has the shape {:?}, but the config calls for {dims:?}",
                tensor.dims
            )));
        }
        let cols = dims.last().copied().unwrap_or(1);
        let rows = dims.iter().product::<usize>() / cols;
        let matrix = match &tensor.format {
            Ok(Format::Fp8) => {
                let scale = self.fp8_scales(name, dims).map_err(invalid)?;
                Matrix::from_fp8(cols, &tensor.bytes, scale)
            }
            Ok(format) => Matrix::new(*format, rows, cols, tensor.bytes.clone()),
            Err(kind) => return Err(invalid(format!("has the type {kind}, which is not supported"))),
        };
        matrix.map_err(|error| invalid(format!("is malformed: {error}")))
    }

    /// There is one scale for a matrix, for each row, or for each 128 x 128 block. In a stack each matrix has its own.
    fn fp8_scales(&self, name: &str, dims: &[usize]) -> Result<impl Fn(usize, usize) -> f32, String> {
        let (count, rows, cols) = match *dims {
            [count, rows, cols] => (count, rows, cols),
            [rows, cols] => (1, rows, cols),
            _ => (1, 1, dims.iter().product()),
        };
        let found = [format!("{name}_scale_inv"), format!("{name}_scale")]
            .into_iter()
            .find_map(|name| self.by_name.get_key_value(&name));
        let (name, tensor) =
            found.filter(|(_, tensor)| tensor.format != Ok(Format::Fp8)).ok_or("is FP8 but has no scales")?;
        let mut scale_dims = tensor.dims.iter().copied().skip(usize::from(dims.len() == 3));
        let scale_rows = scale_dims.next().unwrap_or(1);
        let scale_cols = scale_dims.next().unwrap_or(1);
        let step = |len: usize, count: usize, steps: &[usize]| {
            let step = steps.iter().copied().find(|&step| len.div_ceil(step) == count);
            step.ok_or_else(|| {
                format!("is {rows} x {cols}, which scales of shape {:?} do not cover", tensor.dims)
            })
        };
        let row_step = step(rows, scale_rows, &[1, FP8_BLOCK, rows])?;
        let col_step = step(cols, scale_cols, &[FP8_BLOCK, cols])?;
        let scales =
            self.matrix(name, &[count, scale_rows, scale_cols]).and_then(|scales| Ok(scales.values()?));
        let scales = scales.map_err(|error| format!("has unusable scales ({error})"))?;
        Ok(move |row: usize, col: usize| {
            let scale_row = row / rows * scale_rows + row % rows / row_step;
            scales[scale_row * scale_cols + col / col_step]
        })
    }

    pub fn files(&self) -> impl Iterator<Item = &Blob> {
        self.files.iter().map(|file| &file.bytes)
    }

    pub fn fingerprint(&self) -> [u8; 32] {
        *self.fingerprint.get_or_init(|| {
            let mut hasher = blake3::Hasher::new();
            hasher.update(&self.config_bytes);
            self.hash_files(&mut hasher);
            hasher.finalize().into()
        })
    }

    /// Together with the fingerprint, identifies a tensor's values. A file that it leaves out goes by size and time.
    pub fn identity(&self, name: &str) -> String {
        let file = self.by_name.get(name).map(|tensor| tensor.file);
        let Some(file) = file.filter(|&file| file >= self.fingerprinted.unwrap_or(usize::MAX)) else {
            return name.to_owned();
        };
        let file = &self.files[file];
        format!("{name} {} {}", file.bytes.len(), file.modified_nanos())
    }

    /// A large file is identified by its size, its modification time, and a thousand samples of its bytes.
    fn hash_files(&self, hasher: &mut blake3::Hasher) {
        let files = &self.files[..self.fingerprinted.unwrap_or(self.files.len())];
        let is_fully_hashed =
            files.iter().map(|file| file.bytes.len()).sum::<usize>() <= MAX_FULLY_HASHED_BYTES;
        for file in files {
            let bytes = &file.bytes;
            hasher.update(&(bytes.len() as u64).to_le_bytes());
            if is_fully_hashed {
                hasher.update(bytes);
            } else {
                hasher.update(&file.modified_nanos().to_le_bytes());
                let samples = samples(bytes);
                samples.iter().for_each(Blob::prefetch);
                for sample in samples {
                    hasher.update(&sample);
                    // Each read maps the pages around it too, which would add up to much of the file.
                    bytes.release();
                }
            }
            bytes.release();
        }
    }
}

/// The first kilobyte of each thousandth.
fn samples(bytes: &Blob) -> Vec<Blob> {
    let stride = bytes.len().div_ceil(1000);
    let sample = |start: usize| bytes.slice(start, stride.min(1024).min(bytes.len() - start));
    (0..bytes.len()).step_by(stride).filter_map(sample).collect()
}

/// The layer that a tensor belongs to. Draft layers are numbered from `layers`, after the model's own.
pub fn layer_of(name: &str, layers: usize) -> Option<usize> {
    let number: Option<usize> = name.split('.').find_map(|part| part.parse().ok());
    if name.starts_with("mtp.") { Some(layers.saturating_add(number.unwrap_or(0))) } else { number }
}

/// Maps a file, and names the commonest reason that it is not what it should be.
pub fn map_file(path: &Path) -> Result<Blob> {
    let bytes = Blob::map(path).map_err(|error| Error::at(path.display(), error))?;
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::at(
            path.display(),
            "this is a Git LFS pointer, not the file itself; run `git lfs pull`",
        ));
    }
    Ok(bytes)
}
