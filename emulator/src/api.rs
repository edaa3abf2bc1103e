//! The entry points of `libcuda` that ruminate uses.
//!
//! Invariant: no call unwinds, and after the first fault every call fails, as on a GPU.
//!
//! An entry point trusts its caller's pointers as NVIDIA's library does. A result goes through an
//! `Option<&mut _>`, which has a pointer's layout, so only the calls that take a buffer or a string are
//! `unsafe`.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::sync::{Mutex, PoisonError};

use crate::driver::{CuResult, DRIVER_VERSION, EmulatedDriver, Error, Handle, Result, misuse};
use crate::execute::LaunchConfig;
use crate::settings::EmulatorSettings;

/// The first bytes of a fat binary, up to its first zero.
const FATBIN_START: &[u8] = b"\x50\xed\x55\xba\x01";
const DEVICE_NAME: &[u8] = b"Emulated card";
const DEFAULT_STREAM: Handle = 0;

/// Where a call leaves a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

enum Lifecycle {
    New,
    Running(Box<EmulatedDriver>),
    Failed,
}

static STATE: Mutex<Lifecycle> = Mutex::new(Lifecycle::New);

fn with_state(body: impl FnOnce(&mut Lifecycle) -> Result) -> i32 {
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    let outcome = catch_unwind(AssertUnwindSafe(|| body(&mut state)));
    let outcome = outcome.unwrap_or_else(|_| Err(Error::Fault("a bug in the emulator".into())));
    let (code, message) = match outcome {
        Ok(()) => return CuResult::Success as i32,
        Err(Error::Refused(code)) => return code as i32,
        Err(Error::Misuse(code, message)) => (code, message),
        Err(Error::Fault(message)) => {
            // The program may still be using its page-locked memory, so the driver is never dropped.
            std::mem::forget(std::mem::replace(&mut *state, Lifecycle::Failed));
            (CuResult::LaunchFailed, message)
        }
    };
    // `eprintln!` panics if stderr is closed, and may split the line.
    _ = std::io::stderr().write_all(format!("emulator: {message}\n").as_bytes());
    code as i32
}

fn call(body: impl FnOnce(&mut EmulatedDriver) -> Result) -> i32 {
    with_state(|state| match state {
        Lifecycle::New => Err(Error::Refused(CuResult::NotInitialized)),
        Lifecycle::Running(driver) => body(driver),
        Lifecycle::Failed => Err(Error::Refused(CuResult::LaunchFailed)),
    })
}

fn put<T>(out: Out<T>, value: T) -> Result {
    let Some(out) = out else { return misuse(CuResult::InvalidValue, "the pointer for a result is null") };
    out.write(value);
    Ok(())
}

/// Defines entry points that need no `unsafe`, each as its work on the driver.
macro_rules! entry_points {
    ($(fn $name:ident $parameters:tt = $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name $parameters -> i32 {
            call($body)
        }
    )*};
}

entry_points! {
    fn cuDeviceGetCount(count: Out<i32>) = |driver| put(count, driver.device_count() as i32);
    fn cuDeviceGet(device: Out<i32>, ordinal: i32) = |driver| put(device, driver.device(ordinal)? as i32);
    fn cuDeviceGetAttribute(value: Out<i32>, which: i32, device: i32) =
        |driver| put(value, driver.attribute(device, which)?);
    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) =
        |driver| driver.device(device).and_then(|_| put(bytes, driver.total_memory()));

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) =
        |driver| put(context, driver.retain_context(device)?);
    fn cuDevicePrimaryCtxRelease_v2(device: i32) = |driver| driver.release_context(device);
    fn cuCtxSetCurrent(context: Handle) = |driver| driver.set_current_context(context);
    fn cuCtxGetCurrent(context: Out<Handle>) = |driver| put(context, driver.current_context());
    fn cuCtxSynchronize() = EmulatedDriver::synchronize;

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) =
        |driver| put(free, driver.free_memory()?).and(put(total, driver.total_memory()));
    fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) = |driver| put(address, driver.allocate(bytes)?);
    fn cuMemFree_v2(address: u64) = |driver| driver.free(address);
    fn cuMemAllocHost_v2(host: Out<*mut u8>, bytes: usize) = |driver| put(host, driver.allocate_pinned(bytes)?);
    fn cuMemHostAlloc(host: Out<*mut u8>, bytes: usize, _flags: u32) =
        |driver| put(host, driver.allocate_pinned(bytes)?);
    fn cuMemFreeHost(host: *mut u8) = |driver| driver.free_pinned(host.addr());
    fn cuMemsetD8_v2(to: u64, value: u8, len: usize) =
        |driver| blocking(driver)?.fill(to, value, len, DEFAULT_STREAM);
    fn cuMemsetD8Async(to: u64, value: u8, len: usize, stream: Handle) =
        |driver| driver.fill(to, value, len, stream);
    fn cuMemcpyDtoD_v2(to: u64, from: u64, len: usize) =
        |driver| blocking(driver)?.copy(to, from, len, DEFAULT_STREAM);
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) =
        |driver| driver.copy(to, from, len, stream);
    fn cuMemcpyPeerAsync(to: u64, _to_context: Handle, from: u64, _from_context: Handle, len: usize, stream: Handle) =
        |driver| driver.copy(to, from, len, stream);

    fn cuModuleUnload(module: Handle) = |driver| driver.unload_module(module);
    fn cuFuncSetAttribute(function: Handle, which: i32, value: i32) =
        |driver| driver.set_attribute(function, which, value);

    fn cuStreamCreate(stream: Out<Handle>, _flags: u32) = |driver| put(stream, driver.create_stream()?);
    fn cuStreamDestroy_v2(stream: Handle) = |driver| driver.destroy_stream(stream);
    fn cuStreamSynchronize(stream: Handle) = |driver| driver.synchronize_stream(stream);

    // Work finishes at once, so an event has nothing to wait for.
    fn cuEventCreate(event: Out<Handle>, _flags: u32) = |driver| put(event, driver.new_handle());
    fn cuEventRecord(_event: Handle, _stream: Handle) = |_| Ok(());
    fn cuStreamWaitEvent(_stream: Handle, _event: Handle, _flags: u32) = |_| Ok(());
    fn cuEventSynchronize(_event: Handle) = EmulatedDriver::synchronize;
    fn cuEventDestroy_v2(_event: Handle) = |_| Ok(());

    fn cuStreamBeginCapture_v2(stream: Handle, mode: i32) = |driver| driver.begin_capture(stream, mode);
    fn cuStreamIsCapturing(stream: Handle, status: Out<i32>) =
        |driver| put(status, driver.is_capturing(stream)?.into());
    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) = |driver| put(graph, driver.end_capture(stream)?);
    fn cuGraphInstantiateWithFlags(instance: Out<Handle>, graph: Handle, _flags: u64) =
        |driver| put(instance, driver.instantiate_graph(graph)?);
    fn cuGraphUpload(_instance: Handle, _stream: Handle) = |_| Ok(());
    fn cuGraphLaunch(instance: Handle, stream: Handle) = |driver| driver.launch_graph(instance, stream);
    fn cuGraphDestroy(graph: Handle) = |driver| driver.destroy_graph(graph);
    fn cuGraphExecDestroy(instance: Handle) = |driver| driver.destroy_graph(instance);
}

/// The driver, for a copy or fill that makes the host wait.
fn blocking(driver: &mut EmulatedDriver) -> Result<&mut EmulatedDriver> {
    driver.forbid_in_capture("a copy or fill without a stream")?;
    Ok(driver)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: u32) -> i32 {
    with_state(|state| match state {
        Lifecycle::New => {
            *state =
                Lifecycle::Running(Box::new(EmulatedDriver::new(EmulatorSettings::from_environment()?)?));
            Ok(())
        }
        Lifecycle::Running(_) => Ok(()),
        Lifecycle::Failed => Err(Error::Refused(CuResult::LaunchFailed)),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<i32>) -> i32 {
    with_state(|_| put(version, DRIVER_VERSION))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(code: i32, name: Out<*const c_char>) -> i32 {
    with_state(|_| {
        put(name, CuResult::explain(code).ok_or(Error::Refused(CuResult::InvalidValue))?.0.as_ptr())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(code: i32, description: Out<*const c_char>) -> i32 {
    with_state(|_| {
        put(description, CuResult::explain(code).ok_or(Error::Refused(CuResult::InvalidValue))?.1.as_ptr())
    })
}

/// # Safety
/// `name` has room for `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetName(name: *mut u8, len: i32, device: i32) -> i32 {
    call(|driver| {
        driver.device(device)?;
        // SAFETY: the caller gives `len` bytes.
        let name = unsafe { host_bytes_mut(name, len.max(0) as usize) }?;
        let kept = DEVICE_NAME.len().min(name.len().saturating_sub(1));
        name.fill(0);
        name[..kept].copy_from_slice(&DEVICE_NAME[..kept]);
        Ok(())
    })
}

/// # Safety
/// `from` holds `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, len: usize) -> i32 {
    // SAFETY: the caller gives `len` bytes.
    call(|driver| blocking(driver)?.upload(to, unsafe { host_bytes(from, len) }?, DEFAULT_STREAM))
}

/// # Safety
/// `from` holds `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: Handle) -> i32 {
    // SAFETY: the caller gives `len` bytes.
    call(|driver| driver.upload(to, unsafe { host_bytes(from, len) }?, stream))
}

/// # Safety
/// `to` has room for `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, len: usize) -> i32 {
    // SAFETY: the caller gives `len` bytes.
    call(|driver| blocking(driver)?.read_back(unsafe { host_bytes_mut(to, len) }?, from, DEFAULT_STREAM))
}

/// # Safety
/// `to` has room for `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: Handle) -> i32 {
    // SAFETY: the caller gives `len` bytes.
    call(|driver| driver.read_back(unsafe { host_bytes_mut(to, len) }?, from, stream))
}

/// # Safety
/// `ptx` ends with a zero byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, ptx: *const c_char) -> i32 {
    // SAFETY: the caller gives a C string.
    call(|driver| put(module, driver.load_module(unsafe { host_text(ptx) }?)?))
}

/// # Safety
/// `name` ends with a zero byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> i32 {
    // SAFETY: the caller gives a C string.
    call(|driver| put(function, driver.function(module, unsafe { host_text(name) }?)?))
}

/// # Safety
/// `arguments` holds a pointer to a value for each of the kernel's parameters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared: u32,
    stream: Handle,
    arguments: *const *const u8,
    _extra: *const c_void,
) -> i32 {
    let config = LaunchConfig {
        grid: [grid_x, grid_y, grid_z],
        block: [block_x, block_y, block_z],
        dynamic_shared: dynamic_shared as usize,
    };
    let argument = |index: usize, parameter: &mut [u8]| {
        if arguments.is_null() {
            return misuse(
                CuResult::InvalidValue,
                "a kernel's arguments must be in `kernelParams`, not `extra`",
            );
        }
        // SAFETY: `index` is that of a parameter, so the caller gives a pointer there to a value of its size.
        parameter.copy_from_slice(unsafe { host_bytes(arguments.add(index).read(), parameter.len()) }?);
        Ok(())
    };
    call(|driver| driver.launch(function, config, stream, argument))
}

/// # Safety
/// Unless it is null, `start` holds `len` bytes that do not change during the call.
unsafe fn host_bytes<'a>(start: *const u8, len: usize) -> Result<&'a [u8]> {
    match len {
        0 => Ok(&[]),
        _ if start.is_null() => null_pointer(),
        // SAFETY: `start` is not null, so it holds `len` bytes.
        _ => Ok(unsafe { slice::from_raw_parts(start, len) }),
    }
}

/// # Safety
/// Unless it is null, `start` has room for `len` bytes that nothing else uses during the call.
unsafe fn host_bytes_mut<'a>(start: *mut u8, len: usize) -> Result<&'a mut [u8]> {
    match len {
        0 => Ok(&mut []),
        _ if start.is_null() => null_pointer(),
        // SAFETY: `start` is not null, so it has room for `len` bytes. They are only written.
        _ => Ok(unsafe { slice::from_raw_parts_mut(start, len) }),
    }
}

/// # Safety
/// Unless it is null, `start` is a C string.
unsafe fn host_text<'a>(start: *const c_char) -> Result<&'a str> {
    if start.is_null() {
        return null_pointer();
    }
    // SAFETY: `start` is not null, so it is a C string.
    let text = unsafe { CStr::from_ptr(start) };
    // As a card that no cubin was built for, the emulator needs the PTX.
    if text.to_bytes() == FATBIN_START && start.addr().is_multiple_of(8) {
        return Err(Error::Refused(CuResult::NoBinaryForGpu));
    }
    text.to_str()
        .or_else(|_| misuse(CuResult::InvalidValue, "a name or a module is neither text nor a fat binary"))
}

fn null_pointer<T>() -> Result<T> {
    misuse(CuResult::InvalidValue, "a pointer to host memory is null")
}
