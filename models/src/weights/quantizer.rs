//! Gives each matrix in the format that it is loaded in, and counts it towards the load's progress.

use ruminate_kernels::{Backend, Format, Matrix};

use super::copy::QuantizedCopy;
use super::options::LoadOptions;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::progress::{LoadObserver, LoadStage, StageMeter};

/// Progress is reported after this many values, which is still enough work for every thread.
const PIECE_VALUES: usize = 16 << 20;

pub struct Quantizer<'a> {
    options: LoadOptions,
    copy: Option<&'a QuantizedCopy>,
    meter: StageMeter,
    total_bytes: u64,
}

impl<'a> Quantizer<'a> {
    pub fn new(
        options: LoadOptions,
        copy: Option<&'a QuantizedCopy>,
        observer: &LoadObserver,
        total_bytes: u64,
    ) -> Self {
        let must_round = options.quantize.is_some() && copy.and_then(QuantizedCopy::file).is_none();
        let stage = if must_round { LoadStage::Quantizing } else { LoadStage::Reading };
        Self { options, copy, meter: StageMeter::begin(observer, stage, total_bytes), total_bytes }
    }

    /// `read` gives the matrix as the checkpoint has it, and is not called if the copy has one under `key`.
    pub fn matrix(
        &self,
        key: &str,
        is_head: bool,
        backend: &Backend,
        read: impl FnOnce() -> Result<Matrix>,
    ) -> Result<Matrix> {
        let matrix = self.copy.and_then(|copy| copy.find(key, backend)).map_or_else(read, Ok)?;
        let format = self.options.format(matrix.format(), matrix.cols(), is_head);
        if format == matrix.format() {
            self.meter.advance(matrix.bytes().len());
            return Ok(matrix);
        }
        let rounded = self.round(&matrix, format, backend)?;
        if let Some(copy) = self.copy {
            copy.add(key, &rounded, backend, self.total_bytes);
        }
        Ok(rounded)
    }

    fn round(&self, matrix: &Matrix, format: Format, backend: &Backend) -> Result<Matrix> {
        let mut bytes = Vec::with_capacity(matrix.rows() * format.row_bytes(matrix.cols()));
        for piece in matrix.chunks(PIECE_VALUES.div_ceil(matrix.cols())) {
            let rounded = backend.convert(&piece, format)?;
            bytes.extend_from_slice(rounded.bytes());
            self.meter.advance(rounded.bytes().len());
        }
        Ok(Matrix::new(format, matrix.rows(), matrix.cols(), bytes.into())?)
    }

    /// Call this once the whole model has loaded.
    pub fn save_copy(&self, checkpoint: &Checkpoint) {
        if let Some(copy) = self.copy {
            copy.save(checkpoint);
        }
    }
}
