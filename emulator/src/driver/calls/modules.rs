//! Loads modules, and launches their functions.

use std::collections::HashMap;
use std::sync::Arc;

use crate::decode::decode_kernel;
use crate::driver::error::{CuResult, Error, Result, misuse};
use crate::driver::function::{Function, LoadedModule};
use crate::driver::graph::StreamOp;
use crate::driver::handle::{Handle, invalid_handle};
use crate::driver::limits::{MAX_SHARED, MAX_SHARED_OPT_IN, NEWEST_PTX};
use crate::driver::state::EmulatedDriver;
use crate::execute::{GridLaunch, LaunchConfig};
use crate::ptx::PtxModule;

// The values of `CUfunction_attribute` that can be set.
const MAX_DYNAMIC_SHARED: i32 = 8;
const PREFERRED_SHARED_CARVEOUT: i32 = 9;

impl EmulatedDriver {
    pub fn load_module(&mut self, ptx: &str) -> Result<Handle> {
        let device = self.current_device()?;
        if ptx_version(ptx).is_some_and(|version| version > NEWEST_PTX) {
            return Err(Error::Refused(CuResult::UnsupportedPtxVersion));
        }
        let module = PtxModule::load(ptx, &mut self.executor.memory, device).map_err(invalid_ptx)?;
        let handle = self.new_handle();
        self.modules.insert(handle, LoadedModule { module, device, functions: HashMap::new() });
        Ok(handle)
    }

    pub fn unload_module(&mut self, module: Handle) -> Result {
        let Some(loaded) = self.modules.remove(&module) else { return invalid_handle("module", module) };
        for function in loaded.functions.values() {
            self.functions.remove(function);
        }
        for address in loaded.module.allocations() {
            self.executor.memory.free(address)?;
        }
        Ok(())
    }

    pub fn function(&mut self, module: Handle, name: &str) -> Result<Handle> {
        let handle = self.new_handle();
        let Some(loaded) = self.modules.get_mut(&module) else { return invalid_handle("module", module) };
        if let Some(known) = loaded.functions.get(name) {
            return Ok(*known);
        }
        let kernel = decode_kernel(&loaded.module, name, self.settings.skip_barrier.as_deref());
        let kernel = kernel.ok_or(Error::Refused(CuResult::NotFound))?.map_err(invalid_ptx)?;
        let static_shared = kernel.static_shared();
        let Some(max_dynamic_shared) = MAX_SHARED.checked_sub(static_shared) else {
            let limit = format!("the limit is {MAX_SHARED}");
            return Err(invalid_ptx(format!(
                "{name} has {static_shared} bytes of static shared memory; {limit}"
            )));
        };
        loaded.functions.insert(name.to_owned(), handle);
        self.functions
            .insert(handle, Function { kernel: Arc::new(kernel), device: loaded.device, max_dynamic_shared });
        Ok(handle)
    }

    /// `which` is a `CUfunction_attribute`.
    pub fn set_attribute(&mut self, function: Handle, which: i32, value: i32) -> Result {
        let Some(function) = self.functions.get_mut(&function) else {
            return invalid_handle("function", function);
        };
        let limit = MAX_SHARED_OPT_IN - function.kernel.static_shared();
        match (which, usize::try_from(value)) {
            (PREFERRED_SHARED_CARVEOUT, _) => {}
            (MAX_DYNAMIC_SHARED, Ok(bytes)) if bytes <= limit => function.max_dynamic_shared = bytes,
            (MAX_DYNAMIC_SHARED, _) => {
                let name = &function.kernel.name;
                let message =
                    format!("{name} asks for {value} bytes of dynamic shared memory; the limit is {limit}");
                return misuse(CuResult::InvalidValue, message);
            }
            _ => {
                return misuse(
                    CuResult::InvalidValue,
                    format!("the emulator cannot set function attribute {which}"),
                );
            }
        }
        Ok(())
    }

    /// `argument` fills in the bytes of the parameter with the given index.
    pub fn launch(
        &mut self,
        function: Handle,
        config: LaunchConfig,
        stream: Handle,
        mut argument: impl FnMut(usize, &mut [u8]) -> Result,
    ) -> Result {
        let device = self.stream_device(stream)?;
        let Some(function) = self.functions.get(&function) else {
            return invalid_handle("function", function);
        };
        let kernel = function.kernel.clone();
        if function.device != device {
            let message = format!(
                "{} was loaded on card {} but is launched on card {device}",
                kernel.name, function.device
            );
            return misuse(CuResult::InvalidHandle, message);
        }
        if let Some(problem) = function.config_problem(&config) {
            return misuse(CuResult::InvalidValue, format!("cannot launch {}: {problem}", kernel.name));
        }
        let mut parameters = vec![0; kernel.parameters.last().map_or(0, |range| range.end)];
        for (index, range) in kernel.parameters.iter().enumerate() {
            argument(index, &mut parameters[range.clone()])?;
        }
        self.submit(StreamOp::Launch(kernel, GridLaunch { device, config, parameters }), stream)
    }
}

fn ptx_version(ptx: &str) -> Option<(u32, u32)> {
    let (major, minor) =
        ptx.lines().find_map(|line| line.strip_prefix(".version"))?.trim().split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

fn invalid_ptx(message: String) -> Error {
    Error::Misuse(CuResult::InvalidPtx, message)
}
