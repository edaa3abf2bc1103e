//! The flags that choose the processors.

use ruminate_kernels::Isa;

use crate::cli::shared::progress;
use crate::{DeviceChoice, Options};

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cpu, cuda[:N], metal, or several cards as in cuda:0,cuda:1; auto takes as many as it needs
    #[arg(long, default_value = "auto", value_delimiter = ',', action = clap::ArgAction::Set)]
    device: Vec<DeviceChoice>,
    /// CPU threads [default: the physical performance cores, within the cgroup's quota]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Force the CPU kernels: scalar, avx2, avx-vnni, avx512bw, avx512 (with VNNI), neon or neon-i8mm [default: the
    /// best that this CPU runs]
    #[arg(long, value_name = "NAME")]
    isa: Option<Isa>,
}

impl DeviceArgs {
    pub fn options(&self) -> Options {
        Options {
            devices: self.device.clone(),
            threads: self.threads.map(usize::from),
            isa: self.isa,
            load_observer: progress::observer(),
            ..Options::default()
        }
    }
}
