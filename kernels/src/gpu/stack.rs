//! Stacked experts on a device. Expert ids never leave it.

use candle_core::quantized::QTensor;
use candle_core::{DType, Result, Tensor, bail};

use super::weights::{device_bytes, expert_format, upload};
use crate::backend::Backend;
use crate::matrix::Matrix;

/// The most (token, expert) pairs in a launch. CUDA sorts them, and Metal lists them, in shared memory.
const MAX_PAIRS: usize = 2048;
/// From this many tokens on, it pays to group them by expert.
#[cfg(any(feature = "cuda", feature = "metal"))]
const GROUPED_FROM: usize = 32;

enum Storage {
    Candle(QTensor),
    #[cfg(feature = "metal")]
    Metal(super::metal::Stack),
}

/// `[experts, rows, cols]`, quantised.
pub struct DeviceStack {
    storage: Storage,
    cols: usize,
}

impl DeviceStack {
    /// The kernels read whole blocks, and Metal's write rows in eights, unchecked.
    pub fn accepts(expert: &Matrix) -> bool {
        expert.cols().is_multiple_of(32) && expert.rows().is_multiple_of(8)
    }

    pub fn new(backend: &Backend, stack: &[Matrix]) -> Result<Self> {
        let first = &stack[0];
        if !Self::accepts(first) || !stack.iter().all(|expert| expert.is_like(first)) {
            bail!("the expert kernels cannot take these {} x {} weights", first.rows(), first.cols());
        }
        let format = expert_format(&backend.device, first.format());
        let bytes = device_bytes(backend, stack, format)?;
        let dims = [stack.len(), first.rows(), first.cols()];
        let storage = match &backend.device {
            #[cfg(feature = "metal")]
            candle_core::Device::Metal(device) => {
                Storage::Metal(super::metal::Stack::new(device, format, &bytes, dims)?)
            }
            device => Storage::Candle(upload(device, format, &bytes, &dims)?),
        };
        Ok(Self { storage, cols: first.cols() })
    }

    /// `x` is `[tokens, 1 or top_k, cols]` and `experts` is `[tokens, top_k]`. Gives `[tokens, top_k, rows]`.
    pub fn forward(&self, x: &Tensor, experts: &Tensor) -> Result<Tensor> {
        let (tokens, top_k) = experts.dims2()?;
        let per_launch = (MAX_PAIRS / top_k).max(1);
        let launches = (0..tokens).step_by(per_launch).map(|first| {
            // The kernels ignore strides and offsets.
            let part = |tensor: &Tensor| {
                let part = tensor.narrow(0, first, per_launch.min(tokens - first))?;
                if is_plain(&part) { Ok(part) } else { part.force_contiguous() }
            };
            self.launch(&part(x)?, &part(experts)?)
        });
        Tensor::cat(&launches.collect::<Result<Vec<_>>>()?, 0)
    }

    fn launch(&self, x: &Tensor, experts: &Tensor) -> Result<Tensor> {
        let (tokens, top_k) = experts.dims2()?;
        let (x_tokens, slots, cols) = x.dims3()?;
        // The kernels take every size from the weights and the ids, and would read past a smaller input.
        let shapes_agree = x_tokens == tokens && (slots == 1 || slots == top_k) && cols == self.cols;
        let types_agree = x.dtype() == DType::F32 && experts.dtype() == DType::U32;
        if !(shapes_agree && types_agree && is_plain(x) && is_plain(experts) && tokens * top_k <= MAX_PAIRS) {
            bail!("expert kernels of width {} cannot take {x:?} with {experts:?}", self.cols);
        }
        match &self.storage {
            #[cfg(feature = "metal")]
            Storage::Metal(stack) => {
                x.apply_op2_no_bwd(experts, &super::metal::Product { stack, grouped: tokens >= GROUPED_FROM })
            }
            #[cfg(feature = "cuda")]
            Storage::Candle(stack) if x.device().is_cuda() => {
                super::cuda::indexed_product(stack, x, experts, tokens >= GROUPED_FROM)
            }
            // What the kernels compute, for running this wrapper on the CPU.
            Storage::Candle(stack) => {
                let weights = stack.dequantize(x.device())?.index_select(&experts.flatten_all()?, 0)?;
                let x = x.broadcast_as((tokens, top_k, cols))?.reshape((tokens * top_k, (), 1))?;
                weights.matmul(&x)?.reshape((tokens, top_k, ()))
            }
        }
    }
}

fn is_plain(tensor: &Tensor) -> bool {
    tensor.is_contiguous() && tensor.layout().start_offset() == 0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::BackendOptions;
    use crate::format::Format;

    #[test]
    fn an_input_of_another_width_never_reaches_a_kernel() {
        let backend = Backend::new(&BackendOptions::default()).unwrap().with_gpu_ops();
        let expert = Matrix::from_values(Format::Q8_0, 64, &[0.5; 8 * 64]).unwrap();
        let stack = DeviceStack::new(&backend, &[expert]).unwrap();
        let experts = Tensor::zeros((1, 1), DType::U32, backend.device()).unwrap();
        let product = |width: usize| {
            stack.forward(&Tensor::ones((1, 1, width), DType::F32, backend.device()).unwrap(), &experts)
        };
        assert!(product(64).is_ok());
        for width in [32, 96] {
            assert!(product(width).unwrap_err().to_string().contains("expert kernels of width 64"));
        }
    }
}
