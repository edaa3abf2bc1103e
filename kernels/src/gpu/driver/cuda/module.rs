//! Loads the kernels: machine code where the build has it for the card, and otherwise PTX, which the driver compiles.

use std::collections::HashMap;
use std::ffi::CString;
use std::path::Path;

use candle_core::{Error, Result};
use cudarc::driver::result as cu;
use cudarc::driver::sys;

use super::error::{DriverResult, explain};
use crate::gpu::driver::Kernel;

/// Names a PTX file that replaces the built-in kernels, to try a change without building the program.
const VARIABLE: &str = "RUMINATE_CUDA_PTX";
const PTX: &str = concat!(include_str!(concat!(env!("OUT_DIR"), "/cuda.ptx")), "\0");
const FATBIN_BYTES: usize = include_bytes!(concat!(env!("OUT_DIR"), "/cuda.fatbin")).len();

#[repr(C, align(8))]
struct Aligned([u8; FATBIN_BYTES]);

// SAFETY: the section holds only these bytes. It is where NVIDIA's tools look for a program's machine code.
#[cfg_attr(target_os = "linux", unsafe(link_section = ".nv_fatbin"))]
static FATBIN: Aligned = Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/cuda.fatbin")));

/// A context's kernels. It must be the current one in every call.
pub struct KernelModule {
    module: sys::CUmodule,
    max_shared_bytes: usize,
    functions: HashMap<Kernel, sys::CUfunction>,
}

impl KernelModule {
    pub fn load(max_shared_bytes: usize) -> Result<Self> {
        let named = std::env::var_os(VARIABLE).filter(|path| !path.is_empty());
        if let Some(path) = named.as_deref().map(Path::new) {
            let loaded =
                read_ptx(path).and_then(|ptx| Self::from_image(ptx.as_bytes_with_nul(), max_shared_bytes));
            return loaded.map_err(|error| {
                Error::Msg(format!("the kernels in {} cannot be loaded: {error}", path.display()))
            });
        }
        // A driver that loads lazily may refuse machine code only when a kernel is first asked for.
        let with_first_kernel =
            |mut module: Self| module.function(Kernel::JobsOfOneToken).map(|_| module).map_err(explain);
        Self::from_image(&FATBIN.0, max_shared_bytes).and_then(with_first_kernel).or_else(|error| {
            tracing::debug!("the driver compiles the kernels, as it refused their machine code: {error}");
            Self::from_image(PTX.as_bytes(), max_shared_bytes)
        })
    }

    fn from_image(image: &[u8], max_shared_bytes: usize) -> Result<Self> {
        // SAFETY: each image here is a whole fat binary, or text that ends in a zero.
        let module = unsafe { cu::module::load_data(image.as_ptr().cast()) }.map_err(explain)?;
        Ok(Self { module, max_shared_bytes, functions: HashMap::new() })
    }

    /// A kernel is looked up at its first launch, so one that the driver refuses costs only its own op.
    pub fn function(&mut self, kernel: Kernel) -> DriverResult<sys::CUfunction> {
        if let Some(&function) = self.functions.get(&kernel) {
            return Ok(function);
        }
        let name = CString::new(kernel.name()).expect("a kernel's name is an identifier");
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded, and the function is one of its own.
        unsafe {
            let function = cu::module::get_function(self.module, name)?;
            cu::function::set_function_attribute(function, limit, self.max_shared_bytes as i32)?;
            Ok(*self.functions.entry(kernel).or_insert(function))
        }
    }

    /// # Safety
    ///
    /// No kernel may be running, or be launched afterwards.
    pub unsafe fn unload(&mut self) -> DriverResult<()> {
        // SAFETY: the caller vouches that the module is no longer used.
        unsafe { cu::module::unload(self.module) }
    }
}

fn read_ptx(path: &Path) -> Result<CString> {
    let text = std::fs::read_to_string(path)?;
    CString::new(text.trim_start_matches('\u{feff}')).map_err(Error::wrap)
}
