//! The entry points of libcuda that cudarc reaches.
//!
//! Each trusts its pointers as NVIDIA's does. Trailing arguments that do not matter here are left undeclared.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::Result;
use crate::driver::{SHARED_ON_REQUEST, call};
use crate::memory::POISON;

macro_rules! entry_points {
    ($d:ident; $($($name:ident)|+: $arguments:tt => $body:expr;)*) => {$($(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unused_variables)]
        unsafe extern "C" fn $name $arguments -> i32 {
            call(stringify!($name), |$d| unsafe { $body })
        }
    )+)*};
}

thread_local!(static CONTEXT: Cell<usize> = Cell::default());

unsafe fn text(pointer: *const c_char) -> String {
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

fn attribute(which: i32) -> Result<i32> {
    match which {
        5 => Ok(i32::MAX),                  // blocks in a row
        10 => Ok(32),                       // warp size
        16 => Ok(4),                        // multiprocessors
        75 => Ok(8),                        // compute capability, major
        76 => Ok(0),                        // and minor
        97 => Ok(SHARED_ON_REQUEST as i32), // shared memory on request
        115 => Ok(0),                       // memory pools
        _ => Err(format!("the emulator lacks device attribute {which}")),
    }
}

entry_points! { d;
    cuInit | cuDevicePrimaryCtxRelease_v2 | cuModuleUnload | cuStreamDestroy_v2 | cuMemFreeHost
        | cuGraphDestroy | cuGraphExecDestroy: () => Ok(());
    cuDevicePrimaryCtxRetain | cuStreamCreate: (handle: *mut usize) => Ok(*handle = 16);
    cuCtxSetCurrent: (context: usize) => Ok(CONTEXT.set(context));
    cuCtxGetCurrent: (context: *mut usize) => Ok(*context = CONTEXT.get());
    cuDriverGetVersion: (version: *mut i32) => Ok(*version = 13000);
    cuDeviceGet: (ordinal: *mut i32) => Ok(*ordinal = 0);
    cuDeviceGetCount: (count: *mut i32) => Ok(*count = 1);
    cuDeviceGetName: (name: *mut u8) => Ok(name.copy_from(c"Emulated card".as_ptr().cast(), 14));
    cuDeviceGetAttribute: (value: *mut i32, which: i32) => Ok(*value = attribute(which)?);
    cuDeviceTotalMem_v2: (total: *mut usize) => Ok(*total = 17 << 27);
    cuMemGetInfo_v2: (free: *mut usize, total: *mut usize) => Ok((*free, *total) = (17 << 27, 17 << 27));
    cuStreamSynchronize | cuCtxSynchronize: () => d.outside_capture().map(drop);
    cuMemAlloc_v2: (address: *mut u64, len: usize) =>
        Ok(*address = d.outside_capture()?.device.memory.allocate(vec![POISON; len]));
    cuMemFree_v2: (address: u64) => d.outside_capture()?.device.memory.free(address);
    cuMemAllocHost_v2 | cuMemHostAlloc: (host: *mut *mut u128, len: usize) =>
        Ok(*host = vec![0; len.div_ceil(16)].leak().as_mut_ptr());
    cuMemsetD8Async | cuMemsetD8_v2: (to: u64, value: u8, len: usize) =>
        d.submit(move |d| Ok(d.device.memory.bytes(to, len)?.fill(value)));
    cuMemcpyHtoDAsync_v2 | cuMemcpyHtoD_v2: (to: u64, from: *const u8, len: usize) =>
        Ok(d.outside_capture()?.device.memory.bytes(to, len)?.copy_from_slice(from_raw_parts(from, len)));
    cuMemcpyDtoHAsync_v2 | cuMemcpyDtoH_v2: (to: *mut u8, from: u64, len: usize) =>
        Ok(from_raw_parts_mut(to, len).copy_from_slice(d.outside_capture()?.device.memory.bytes(from, len)?));
    cuMemcpyDtoDAsync_v2 | cuMemcpyDtoD_v2: (to: u64, from: u64, len: usize) => d.submit(move |d| {
        let bytes = d.device.memory.bytes(from, len)?.to_vec();
        Ok(d.device.memory.bytes(to, len)?.copy_from_slice(&bytes))
    });

    cuModuleLoadData: (module: *mut usize, ptx: *const c_char) => Ok(*module = d.load(&text(ptx)));
    cuModuleGetFunction: (function: *mut usize, module: usize, name: *const c_char) =>
        Ok(*function = d.function(module, text(name))?);
    cuFuncSetAttribute: (function: usize, which: i32, value: i32) => d.allow_shared(function, which, value);
    cuLaunchKernel: (f: usize, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: usize,
        args: *const *const u8) => d.launch(f, [gx, gy, gz], [bx, by, bz], shared as usize, args);

    cuStreamBeginCapture_v2: () => Ok(d.outside_capture()?.capture = Some(Vec::new()));
    cuStreamIsCapturing: (stream: usize, status: *mut i32) => Ok(*status = d.capture.is_some().into());
    cuStreamEndCapture: (stream: usize, graph: *mut usize) => {
        d.graphs.push(d.capture.take().ok_or("no capture was begun")?);
        Ok(*graph = d.graphs.len())
    };
    cuGraphInstantiateWithFlags: (executable: *mut usize, graph: usize) => Ok(*executable = graph);
    cuGraphLaunch: (graph: usize) => d.graphs[graph - 1].clone().iter().try_for_each(|work| work(d));

}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(_: i32, message: *mut *const c_char) -> i32 {
    unsafe { *message = c"the emulator found a fault".as_ptr() };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorName(code: i32, message: *mut *const c_char) -> i32 {
    unsafe { cuGetErrorString(code, message) }
}
