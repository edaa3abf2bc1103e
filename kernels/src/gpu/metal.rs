//! Launches the indexed-expert shaders that candle ships without a wrapper. Type-checked in CI, but
//! never yet run on a Mac.

use std::sync::Arc;

use candle_core::{
    CpuStorage, CustomOp2, DType, Error, Layout, MetalDevice, MetalStorage, Result, Shape, bail,
};
use candle_metal_kernels::metal::{Buffer, ComputeCommandEncoder};
use candle_metal_kernels::source::Source;
use objc2_metal::MTLSize;

use crate::format::Format;

pub struct Stack {
    device: MetalDevice,
    weights: Arc<Buffer>,
    format: Format,
    dims: [usize; 3],
}

impl Stack {
    pub fn new(device: &MetalDevice, format: Format, bytes: &[u8], dims: [usize; 3]) -> Result<Self> {
        Ok(Self { device: device.clone(), weights: device.new_buffer_with_data(bytes)?, format, dims })
    }

    /// The mat-vec shader's threads per group, and the rows that a group writes.
    fn mat_vec_shape(&self) -> (MTLSize, usize) {
        let (width, height, rows) = match self.format {
            Format::Q2_K => (2, 32, 8),
            Format::Q3_K | Format::Q5_K => (2, 32, 4),
            Format::Q4_K => (4, 8, 4),
            Format::Q6_K => (2, 32, 2),
            Format::IQ4_NL | Format::IQ4_XS => (4, 16, 4),
            _ => (8, 8, 8),
        };
        (MTLSize { width, height, depth: 1 }, rows)
    }
}

/// The stack's product with some tokens.
pub struct Product<'a> {
    pub stack: &'a Stack,
    /// Whether to sort the tokens by expert.
    pub grouped: bool,
}

/// What differs between the matrix shader and the mat-vec one.
struct Dispatch {
    of_weights: Vec<usize>,
    x_sizes: Vec<usize>,
    shared_bytes: usize,
    groups: MTLSize,
    threads: MTLSize,
}

impl CustomOp2 for Product<'_> {
    fn name(&self) -> &'static str {
        "indexed-experts"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        bail!("these experts are on the Metal device")
    }

    /// The arguments are as `DeviceStack::launch` has checked them.
    fn metal_fwd(
        &self,
        x: &MetalStorage,
        x_layout: &Layout,
        ids: &MetalStorage,
        ids_layout: &Layout,
    ) -> Result<(MetalStorage, Shape)> {
        let Stack { device, weights, format, dims } = self.stack;
        let [experts, rows, cols] = *dims;
        let (tokens, top_k) = ids_layout.shape().dims2()?;
        let slots = x_layout.dims()[1];
        let row_bytes = format.row_bytes(cols);
        let grouped = self.grouped && cols >= 64;
        let kind = format.to_string().to_lowercase().replace("_k", "_K");
        let name = format!("kernel_mul_{}_id_{kind}_f32", if grouped { "mm" } else { "mv" });
        let pipeline =
            device.kernels().load_pipeline(device.device(), Source::Quantized, name).map_err(Error::wrap)?;

        let shape = if grouped {
            Dispatch {
                of_weights: vec![cols, experts, row_bytes, rows * row_bytes],
                x_sizes: vec![slots, tokens, 1],
                // The tiles, and the list of pairs.
                shared_bytes: (8192 + 4 * tokens * top_k).next_multiple_of(16),
                groups: MTLSize { width: tokens.div_ceil(32), height: rows.div_ceil(64), depth: experts },
                threads: MTLSize { width: 128, height: 1, depth: 1 },
            }
        } else {
            let (threads, rows_per_group) = self.stack.mat_vec_shape();
            Dispatch {
                of_weights: vec![cols, rows, experts, format.block_bytes(), row_bytes, rows * row_bytes],
                x_sizes: vec![cols, slots, tokens, 1],
                // The IQ4 shaders keep their table of 32 floats in shared memory.
                shared_bytes: 128,
                groups: MTLSize { width: rows.div_ceil(rows_per_group), height: 1, depth: tokens * top_k },
                threads,
            }
        };
        // The shaders' scalar arguments, all 64 bits wide: sizes and byte strides of each buffer.
        let of_ids = [top_k, tokens, 4 * top_k];
        let x_strides = [4, 4 * cols, 4 * cols * slots];
        let of_out = [rows, top_k, 4 * rows];
        let scalars = [&of_ids[..], &shape.of_weights, &shape.x_sizes, &x_strides, &of_out].concat();

        let count = tokens * top_k * rows;
        let out = device.new_buffer(count, DType::F32, "indexed-experts")?;
        let guard = device.command_encoder()?;
        let encoder: &ComputeCommandEncoder = guard.as_ref();
        encoder.set_compute_pipeline_state(&pipeline);
        encoder.set_input_buffer(0, Some(weights), 0);
        encoder.set_input_buffer(1, Some(x.buffer()), 0);
        encoder.set_output_buffer(2, Some(&out), 0);
        encoder.set_input_buffer(3, Some(ids.buffer()), 0);
        for (index, value) in (4..).zip(scalars) {
            encoder.set_bytes(index, &(value as u64));
        }
        encoder.set_threadgroup_memory_length(0, shape.shared_bytes);
        encoder.dispatch_thread_groups(shape.groups, shape.threads);
        Ok((MetalStorage::new(out, device.clone(), count, DType::F32), (tokens, top_k, rows).into()))
    }
}
