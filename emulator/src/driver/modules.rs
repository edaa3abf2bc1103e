//! Modules, their functions, and the limits on a launch.

use std::collections::HashMap;
use std::sync::Arc;

use super::cards::{MAX_BLOCK, MAX_GRID, MAX_THREADS, SHARED_BY_DEFAULT, SHARED_ON_REQUEST};
use super::streams::Work;
use super::{Code, Driver, Error, Handle, Result, misuse, unknown};
use crate::machine::{Kernel, Launch, Shape};
use crate::ptx::Module;

// The values of `CUfunction_attribute` that can be set.
const MAX_DYNAMIC_SHARED: i32 = 8;
const PREFERRED_SHARED_CARVEOUT: i32 = 9;

pub struct LoadedModule {
    module: Module,
    card: usize,
    functions: HashMap<String, Handle>,
}

pub struct Function {
    kernel: Arc<Kernel>,
    card: usize,
    max_dynamic_shared: usize,
}

impl Driver {
    pub fn load_module(&mut self, ptx: &str) -> Result<Handle> {
        let card = self.current_card()?;
        let module = Module::load(ptx, &mut self.machine.memory, card).map_err(invalid_ptx)?;
        let handle = self.new_handle();
        self.modules.insert(handle, LoadedModule { module, card, functions: HashMap::new() });
        Ok(handle)
    }

    pub fn unload_module(&mut self, module: Handle) -> Result {
        let Some(loaded) = self.modules.remove(&module) else { return unknown("module", module) };
        for function in loaded.functions.values() {
            self.functions.remove(function);
        }
        for address in loaded.module.allocations() {
            self.machine.memory.free(address)?;
        }
        Ok(())
    }

    pub fn function(&mut self, module: Handle, name: &str) -> Result<Handle> {
        let handle = self.new_handle();
        let Some(loaded) = self.modules.get_mut(&module) else { return unknown("module", module) };
        if let Some(known) = loaded.functions.get(name) {
            return Ok(*known);
        }
        let kernel = loaded.module.kernel(name, self.settings.skip_barrier.as_deref());
        let kernel = kernel.ok_or(Error::Refused(Code::NotFound))?.map_err(invalid_ptx)?;
        let static_shared = kernel.static_shared();
        let Some(max_dynamic_shared) = SHARED_BY_DEFAULT.checked_sub(static_shared) else {
            let limit = format!("the limit is {SHARED_BY_DEFAULT}");
            return Err(invalid_ptx(format!(
                "{name} has {static_shared} bytes of static shared memory; {limit}"
            )));
        };
        loaded.functions.insert(name.to_owned(), handle);
        self.functions
            .insert(handle, Function { kernel: Arc::new(kernel), card: loaded.card, max_dynamic_shared });
        Ok(handle)
    }

    /// `which` is a `CUfunction_attribute`.
    pub fn set_attribute(&mut self, function: Handle, which: i32, value: i32) -> Result {
        let Some(function) = self.functions.get_mut(&function) else { return unknown("function", function) };
        let limit = SHARED_ON_REQUEST - function.kernel.static_shared();
        match (which, usize::try_from(value)) {
            (PREFERRED_SHARED_CARVEOUT, _) => {}
            (MAX_DYNAMIC_SHARED, Ok(bytes)) if bytes <= limit => function.max_dynamic_shared = bytes,
            (MAX_DYNAMIC_SHARED, _) => {
                let name = &function.kernel.name;
                let message =
                    format!("{name} asks for {value} bytes of dynamic shared memory; the limit is {limit}");
                return misuse(Code::InvalidValue, message);
            }
            _ => {
                return misuse(
                    Code::InvalidValue,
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
        shape: Shape,
        stream: Handle,
        mut argument: impl FnMut(usize, &mut [u8]) -> Result,
    ) -> Result {
        let card = self.stream_card(stream)?;
        let Some(function) = self.functions.get(&function) else { return unknown("function", function) };
        let kernel = function.kernel.clone();
        if function.card != card {
            let message = format!(
                "{} was loaded on card {} but is launched on card {card}",
                kernel.name, function.card
            );
            return misuse(Code::InvalidHandle, message);
        }
        if let Some(problem) = function.shape_problem(&shape) {
            return misuse(Code::InvalidValue, format!("cannot launch {}: {problem}", kernel.name));
        }
        let mut parameters = vec![0; kernel.parameters.last().map_or(0, |range| range.end)];
        for (index, range) in kernel.parameters.iter().enumerate() {
            argument(index, &mut parameters[range.clone()])?;
        }
        self.submit(Work::Launch(kernel, Launch { card, shape, parameters }), stream)
    }
}

impl Function {
    fn shape_problem(&self, shape: &Shape) -> Option<String> {
        let Shape { grid, block, dynamic_shared } = *shape;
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

fn invalid_ptx(message: String) -> Error {
    Error::Misuse(Code::InvalidPtx, message)
}
