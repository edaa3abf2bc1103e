//! The ways in which a call fails.

use std::ffi::CStr;

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    /// A refusal that a correct program may meet and handle. It is not printed.
    Refused(CuResult),
    /// A call that breaks the API's rules. It is printed, and changes nothing.
    Misuse(CuResult, String),
    /// A bad access or a hang. It is printed, and every later call fails.
    Fault(String),
}

impl From<String> for Error {
    fn from(message: String) -> Self {
        Self::Fault(message)
    }
}

pub fn misuse<T>(code: CuResult, message: impl Into<String>) -> Result<T> {
    Err(Error::Misuse(code, message.into()))
}

macro_rules! codes {
    ($($variant:ident = $number:literal, $name:literal, $description:literal;)*) => {
        /// The values of `CUresult` that the emulator returns.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum CuResult {
            $($variant = $number,)*
        }

        impl CuResult {
            /// The name and the description of a result.
            pub fn explain(number: i32) -> Option<(&'static CStr, &'static CStr)> {
                match number {
                    $($number => Some(($name, $description)),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    Success = 0, c"CUDA_SUCCESS", c"no error";
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"initialization error";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"no kernel image is available for execution on the device";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"a PTX JIT compilation failed";
    UnsupportedPtxVersion = 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", c"the provided PTX was compiled with an unsupported toolchain";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE", c"the operation cannot be performed in the present state";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"named symbol not found";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"the emulator found a fault, and printed it on stderr";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"operation not permitted when stream is capturing";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"operation failed due to a previous error during capture";
}
