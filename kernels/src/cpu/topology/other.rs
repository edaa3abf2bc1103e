//! Systems other than Linux, where nothing is pinned.

use super::processor::Processor;

pub fn processors() -> Option<Vec<Processor>> {
    None
}

#[cfg(target_os = "macos")]
pub fn performance_cores() -> Option<usize> {
    let mut cores: libc::c_int = 0;
    let mut len = size_of_val(&cores);
    let name = c"hw.perflevel0.physicalcpu";
    // SAFETY: the name ends in a zero, at most `len` bytes are written to `cores`, and no new value is given.
    let status = unsafe {
        libc::sysctlbyname(name.as_ptr(), (&raw mut cores).cast(), &mut len, std::ptr::null_mut(), 0)
    };
    (status == 0 && cores > 0).then_some(cores as usize)
}

#[cfg(not(target_os = "macos"))]
pub fn performance_cores() -> Option<usize> {
    None
}

pub fn pin_this_thread(_processors: &[usize]) {}

pub fn prefer_node(_mapping: &[u8], _node: usize) {}
