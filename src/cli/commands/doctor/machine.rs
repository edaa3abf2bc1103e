//! The table of this machine's devices.

use ruminate_kernels::{Backend, Isa, available_host_memory, cuda_device_count};
use ruminate_models::placement::gigabytes;

use crate::cli::shared::terminal::table;
use crate::{DeviceChoice, Options};

pub fn describe(chosen: &Backend) -> comfy_table::Table {
    let mut machine = table(["ruminate", env!("CARGO_PKG_VERSION")]);
    machine.add_row(["system", &format!("{} {}", std::env::consts::OS, std::env::consts::ARCH)]);
    let kernels: Vec<String> = Isa::available().iter().map(Isa::to_string).collect();
    machine.add_row(["cpu", &format!("{}; kernels: {}", free(available_host_memory()), kernels.join(", "))]);
    // Without a device, the row says why there is none.
    for ordinal in 0..cuda_device_count().max(1) {
        machine.add_row(["cuda", &probe(DeviceChoice::Cuda(ordinal)).unwrap_or_else(|cause| cause)]);
    }
    machine.add_row(["metal", &probe(DeviceChoice::Metal).unwrap_or_else(|cause| cause)]);
    machine.add_row(["in use", &chosen.to_string()]);
    machine
}

/// The device's name and memory, or why it cannot be opened.
fn probe(device: DeviceChoice) -> Result<String, String> {
    let options = Options { devices: vec![device], threads: Some(1), ..Options::default() };
    let backend = options.backend().map_err(|error| error.to_string())?;
    let memory = backend.available_memory().map_or_else(|error| error.to_string(), free);
    Ok(format!("{backend}, {}, {memory}", backend.gpu_name().unwrap_or_default()))
}

fn free(bytes: usize) -> String {
    format!("{} free", gigabytes(bytes as u64))
}
