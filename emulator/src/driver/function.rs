//! A loaded module and its functions, with the launch configurations that each function accepts.

use std::collections::HashMap;
use std::sync::Arc;

use super::handle::Handle;
use super::limits::{MAX_BLOCK, MAX_GRID, MAX_THREADS};
use crate::execute::{DecodedKernel, LaunchConfig};
use crate::ptx::PtxModule;

pub struct LoadedModule {
    pub module: PtxModule,
    pub device: usize,
    pub functions: HashMap<String, Handle>,
}

pub struct Function {
    pub kernel: Arc<DecodedKernel>,
    pub device: usize,
    pub max_dynamic_shared: usize,
}

impl Function {
    /// Why the function cannot be launched with `config`, if it cannot.
    pub fn config_problem(&self, config: &LaunchConfig) -> Option<String> {
        let LaunchConfig { grid, block, dynamic_shared } = *config;
        let within =
            |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]));
        let max_threads = self.kernel.max_threads.min(MAX_THREADS);
        if !within(grid, MAX_GRID) {
            Some(format!("the grid is {grid:?}, and must be from 1 to {MAX_GRID:?}"))
        } else if !within(block, MAX_BLOCK) {
            Some(format!("the block is {block:?}, and must be from 1 to {MAX_BLOCK:?}"))
        } else if block.iter().product::<u32>() > max_threads {
            Some(format!("the block is {block:?}, and may have {max_threads} threads"))
        } else if let Some(required) = self.kernel.required_block.filter(|required| *required != block) {
            Some(format!("the block is {block:?}, and must be {required:?}"))
        } else if dynamic_shared > self.max_dynamic_shared {
            let limit =
                format!("{} are allowed; raise that with cuFuncSetAttribute", self.max_dynamic_shared);
            Some(format!("it asks for {dynamic_shared} bytes of dynamic shared memory, and {limit}"))
        } else {
            None
        }
    }
}
