//! Finds the cards, and asks what each can do.

use candle_core::{Result, bail};
use cudarc::driver::result as cu;
use cudarc::driver::sys::{self, CUdevice_attribute::*};

use super::error::explain;
use crate::gpu::driver::capabilities::{AttentionTiles, Capabilities, TileShape};
use crate::gpu::driver::{DeviceHealth, DeviceInfo, FastPath, Tuning};

/// The number of cards that the driver shows. No context is made.
pub fn count() -> Result<usize> {
    // SAFETY: loading NVIDIA's library runs nothing but its own initialisation.
    if !unsafe { sys::is_culib_present() } {
        bail!("NVIDIA's driver is not installed");
    }
    Ok(cu::init().and_then(|()| cu::device::get_count()).map_err(explain)? as usize)
}

pub fn find(ordinal: usize) -> Result<(sys::CUdevice, DeviceInfo)> {
    let count = count()?;
    if ordinal >= count {
        bail!("the driver shows {count}, numbered from 0");
    }
    let device = cu::device::get(ordinal as i32).map_err(explain)?;
    // SAFETY: `device` came from the driver.
    let attribute = |which| unsafe { cu::device::get_attribute(device, which) }.map_err(explain);
    let name = cu::device::get_name(device).map_err(explain)?;
    if attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < 8 {
        bail!("the {name} is older than Ampere, which the kernels need");
    }
    // The sizes are those of `source/cuda.cu`.
    let capabilities = Capabilities {
        has_dedicated_memory: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 0,
        has_watchdog: false,
        joins_jobs: true,
        fast_paths: &[
            FastPath::Graphs,
            FastPath::FormatKernels,
            FastPath::ColumnSplits,
            FastPath::Expansion,
            FastPath::Integers,
            FastPath::Tiles,
        ],
        multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        page_bytes: 2 << 20,
        max_shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        attention_tiles: AttentionTiles {
            narrow: TileShape { rows: 64, keys: 64, slices: 1 },
            medium: TileShape { rows: 64, keys: 32, slices: 1 },
            wide: TileShape { rows: 32, keys: 32, slices: 4 },
            exact: TileShape { rows: 16, keys: 16, slices: 8 },
        },
        default_tuning: Tuning {
            matvec_blocks: 8,
            attention_blocks: 1,
            tile_tokens: 64,
            expansion_tokens: 1024,
        },
    };
    Ok((
        device,
        DeviceInfo { id: format!("cuda:{ordinal}"), name, capabilities, health: DeviceHealth::default() },
    ))
}
