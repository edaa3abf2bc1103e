//! Compiles each kernel when it is first needed.
//!
//! Invariant: nothing is compiled twice, whether it succeeded or failed.

use std::collections::HashMap;

use candle_core::bail;

use super::api::{MetalApi, Result};
use super::library::Library;
use crate::gpu::driver::Kernel;

pub struct Pipelines<A: MetalApi> {
    libraries: HashMap<Library, Result<A::Library, String>>,
    pipelines: HashMap<Kernel, Result<A::Pipeline, String>>,
}

impl<A: MetalApi> Pipelines<A> {
    pub fn new() -> Self {
        Self { libraries: HashMap::new(), pipelines: HashMap::new() }
    }

    /// Compiles the kernel, unless that has been tried. A product that fails gives way to the one for every format,
    /// which takes the same launches.
    pub fn prepare(&mut self, api: &A, kernel: Kernel) {
        if self.pipelines.contains_key(&kernel) {
            return;
        }
        let mut pipeline = self.compile(api, kernel);
        if let (Err(cause), Kernel::Product(product, Some([_, format]))) = (&pipeline, kernel) {
            tracing::warn!(
                "Metal cannot compile {} for {format} ({cause}), so that format takes a slower kernel; please report \
                 this line",
                kernel.name()
            );
            pipeline = self.compile(api, Kernel::Product(product, None));
        }
        self.pipelines.insert(kernel, pipeline);
    }

    /// The kernel must have been prepared.
    pub fn get(&self, kernel: Kernel) -> Result<&A::Pipeline> {
        match &self.pipelines[&kernel] {
            Ok(pipeline) => Ok(pipeline),
            Err(cause) => bail!("Metal cannot compile {}: {cause}", kernel.name()),
        }
    }

    fn compile(&mut self, api: &A, kernel: Kernel) -> Result<A::Pipeline, String> {
        let library = Library::of(kernel).ok_or("it is CUDA's")?;
        let compiled = self.libraries.entry(library).or_insert_with(|| {
            tracing::debug!("compiling Metal's library {library:?}");
            api.new_library(&library.source())
        });
        let pipeline = compiled
            .as_ref()
            .map_err(String::clone)
            .and_then(|compiled| api.new_pipeline(compiled, kernel.name()));
        pipeline.map_err(|cause| cause.trim().replace('\n', " "))
    }
}
