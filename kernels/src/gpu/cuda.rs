//! Launches candle's CUDA expert kernels. Compiled and linked in CI, but never yet run on a GPU.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Result, Tensor};
use candle_nn::moe::moe_gemm_gguf;

/// The arguments are as `DeviceStack::launch` has checked them. `grouped` sorts the tokens by expert.
pub fn indexed_product(stack: &QTensor, x: &Tensor, experts: &Tensor, grouped: bool) -> Result<Tensor> {
    let (tokens, top_k) = experts.dims2()?;
    let slots = x.dim(1)?;
    // The indexed kernel finds an expert by assuming blocks of 256 values, which Q8_0's are not.
    if !grouped && stack.dtype() != GgmlDType::Q8_0 {
        return stack.indexed_moe_forward(x, experts);
    }
    let (sorted_experts, pairs) = experts.flatten_all()?.sort_last_dim(true)?;
    // Pair `p` reads input row `p / pairs_per_row` and writes output row `p`.
    let pairs_per_row = top_k / slots;
    moe_gemm_gguf(
        &x.flatten_to(1)?,
        stack,
        &None,
        &pairs,
        &sorted_experts,
        pairs_per_row,
        grouped,
        DType::F16,
    )?
    .reshape((tokens, top_k, ()))
}
