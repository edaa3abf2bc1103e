//! Puts the driver's errors into words.

use candle_core::Error;
use cudarc::driver::result::DriverError;
use cudarc::driver::sys::CUresult;

pub type DriverResult<T> = std::result::Result<T, DriverError>;

pub fn is_out_of_memory(error: &DriverError) -> bool {
    error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY
}

pub fn explain(error: DriverError) -> Error {
    Error::Msg(match error.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            "the card is out of memory; lower `--cache-tokens` or `--prefill-chunk`, or raise `--cpu-moe`"
                .into()
        }
        CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
            "the driver is older than this build's CUDA toolkit; update it, or build with an older one".into()
        }
        code => format!("{code:?}"),
    })
}
