//! The values that ops take and give.

use candle_core::shape::{Dim, ShapeWithOneHole};
use candle_core::{Device, Result, Shape, bail};

use crate::backend::Backend;
use crate::gpu::{DeviceTensor, Gpu};

/// Up to three dimensions of f32, on the host or on a GPU. A tensor only offers views; all arithmetic is in the
/// ops.
///
/// An op takes a tensor from anywhere and moves it to where its own weights are.
#[derive(Clone)]
pub struct Tensor(TensorData);

#[derive(Clone)]
enum TensorData {
    Host(candle_core::Tensor),
    Device(DeviceTensor),
}

impl From<candle_core::Tensor> for Tensor {
    fn from(tensor: candle_core::Tensor) -> Self {
        Self(TensorData::Host(tensor))
    }
}

impl From<DeviceTensor> for Tensor {
    fn from(tensor: DeviceTensor) -> Self {
        Self(TensorData::Device(tensor))
    }
}

impl Tensor {
    /// Makes a tensor on the backend's device.
    pub fn new(backend: &Backend, values: Vec<f32>, shape: impl ShapeWithOneHole) -> Result<Self> {
        let tensor = Self::from(candle_core::Tensor::from_vec(values, shape, &Device::Cpu)?);
        match &backend.gpu {
            Some(gpu) => Ok(tensor.on_gpu(gpu)?.into()),
            None => Ok(tensor),
        }
    }

    /// Makes a tensor of `[rows, width]` on the backend's device.
    pub fn from_rows(backend: &Backend, values: Vec<f32>, width: usize) -> Result<Self> {
        Self::new(backend, values, ((), width))
    }

    /// Waits for the device, and gives the values in row-major order.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        match &self.0 {
            TensorData::Host(tensor) => tensor.flatten_all()?.to_vec1(),
            TensorData::Device(tensor) => tensor.download(),
        }
    }

    pub fn shape(&self) -> &Shape {
        match &self.0 {
            TensorData::Host(tensor) => tensor.shape(),
            TensorData::Device(tensor) => tensor.shape(),
        }
    }

    pub fn dims(&self) -> &[usize] {
        self.shape().dims()
    }

    pub fn dim(&self, dim: impl Dim) -> Result<usize> {
        self.shape().dim(dim)
    }

    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Result<Self> {
        Ok(match &self.0 {
            TensorData::Host(tensor) => tensor.narrow(dim, start, len)?.into(),
            TensorData::Device(tensor) => tensor.narrow(dim, start, len)?.into(),
        })
    }

    pub fn reshape(&self, shape: impl ShapeWithOneHole) -> Result<Self> {
        let shape = shape.into_shape(self.shape().elem_count())?;
        if shape.elem_count() != self.shape().elem_count() {
            bail!("a tensor of {:?} cannot be reshaped to {shape:?}", self.shape());
        }
        Ok(match &self.0 {
            _ if &shape == self.shape() => self.clone(),
            TensorData::Host(tensor) => tensor.reshape(shape)?.into(),
            TensorData::Device(tensor) => tensor.reshape(shape)?.into(),
        })
    }

    /// Maps `[tokens, heads, width]` to `[tokens, heads * width]`.
    pub fn join_heads(&self) -> Result<Self> {
        self.reshape((self.dim(0)?, ()))
    }

    /// Maps `[tokens, heads * width]` to `[tokens, heads, width]`.
    pub fn split_heads(&self, width: usize) -> Result<Self> {
        self.reshape((self.dim(0)?, (), width))
    }

    /// These rows of a matrix, in this order.
    pub fn select_rows(&self, rows: &[u32]) -> Result<Self> {
        let (count, _) = self.shape().dims2()?;
        if rows.is_empty() || rows.iter().any(|&row| row as usize >= count) {
            bail!("the rows {rows:?} cannot be taken from {count}");
        }
        if rows.windows(2).all(|pair| pair[0] + 1 == pair[1]) {
            return self.narrow(0, rows[0] as usize, rows.len());
        }
        Ok(match &self.0 {
            TensorData::Host(tensor) => {
                let rows = candle_core::Tensor::new(rows, &Device::Cpu)?;
                tensor.contiguous()?.index_select(&rows, 0)?.into()
            }
            TensorData::Device(tensor) => tensor.select_rows(rows)?.into(),
        })
    }

    /// Two matrices side by side.
    pub fn join_columns(&self, right: &Self) -> Result<Self> {
        if self.shape().dims2()?.0 != right.shape().dims2()?.0 {
            bail!("{:?} and {:?} cannot stand side by side", self.shape(), right.shape());
        }
        Ok(match &self.0 {
            TensorData::Host(left) => candle_core::Tensor::cat(&[left, &right.on_host()?], 1)?.into(),
            TensorData::Device(left) => left.join_columns(&right.on_gpu(left.gpu())?)?.into(),
        })
    }

    pub(crate) fn on_host(&self) -> Result<candle_core::Tensor> {
        match &self.0 {
            TensorData::Host(tensor) => Ok(tensor.clone()),
            TensorData::Device(_) => {
                candle_core::Tensor::from_vec(self.to_vec()?, self.shape(), &Device::Cpu)
            }
        }
    }

    pub(crate) fn on_gpu(&self, gpu: &Gpu) -> Result<DeviceTensor> {
        match &self.0 {
            TensorData::Device(tensor) if tensor.gpu() == gpu => Ok(tensor.clone()),
            _ => DeviceTensor::upload(gpu, &self.to_vec()?, self.shape()),
        }
    }

    /// The tensor on its GPU, or `None` if it is on the host.
    pub(crate) fn as_device(&self) -> Option<&DeviceTensor> {
        match &self.0 {
            TensorData::Host(_) => None,
            TensorData::Device(tensor) => Some(tensor),
        }
    }
}
