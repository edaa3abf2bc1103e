//! Survives a read of a mapped page that its file no longer has.
//!
//! The system raises SIGBUS for it, after a truncation or when the disk has gone. The handler puts zeros in the
//! mapping's place and notes that, so the reader goes on and its result can be thrown away.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Once, OnceLock};
use std::{iter, mem, ptr};

/// A guarded mapping. Regions are never freed or reused, so that the handler can walk their list without a
/// lock.
struct Region {
    start: usize,
    len: usize,
    is_mapped: AtomicBool,
    has_faulted: AtomicBool,
    older: AtomicPtr<Region>,
}

static NEWEST: AtomicPtr<Region> = AtomicPtr::new(ptr::null_mut());
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

pub struct FaultGuard(&'static Region);

impl FaultGuard {
    /// # Safety
    ///
    /// The bytes must be the whole of a read-only mapping, which outlives the guard.
    pub unsafe fn new(bytes: &[u8]) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(install);
        let region: &Region = Box::leak(Box::new(Region {
            start: bytes.as_ptr() as usize,
            len: bytes.len(),
            is_mapped: AtomicBool::new(true),
            has_faulted: AtomicBool::new(false),
            older: AtomicPtr::default(),
        }));
        _ = NEWEST.fetch_update(SeqCst, SeqCst, |newest| {
            region.older.store(newest, SeqCst);
            Some(ptr::from_ref(region).cast_mut())
        });
        Self(region)
    }

    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for FaultGuard {
    fn drop(&mut self) {
        self.0.is_mapped.store(false, SeqCst);
    }
}

fn install() {
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &raw mut action);
        _ = PREVIOUS_ACTION.set(action);
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &raw const action, ptr::null_mut());
    }
}

fn region_at(address: usize) -> Option<&'static Region> {
    // SAFETY: a link is null or points to a leaked region, which is only ever shared.
    let follow = |link: &AtomicPtr<Region>| unsafe { link.load(SeqCst).as_ref() };
    iter::successors(follow(&NEWEST), |region| follow(&region.older))
        .find(|region| region.is_mapped.load(SeqCst) && address.wrapping_sub(region.start) < region.len)
}

/// The SIGBUS handler, which must neither lock nor allocate.
extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: with `SA_SIGINFO` the system passes a valid record.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr() as usize) };
    // A signal that another process sent has no address.
    let is_fault = matches!(code, libc::BUS_ADRALN | libc::BUS_ADRERR | libc::BUS_OBJERR);
    if is_fault && let Some(region) = region_at(address) {
        region.has_faulted.store(true, SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: the faulting thread borrows this mapping, so it is still there, and nothing else is replaced.
        // Its owner unmaps the same range later.
        let zeros = unsafe { libc::mmap(region.start as *mut _, region.len, libc::PROT_READ, flags, -1, 0) };
        if zeros != libc::MAP_FAILED {
            return;
        }
    }
    pass_on(signal, info, context);
}

/// Does what would have happened without our handler.
fn pass_on(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Detailed = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    type Plain = extern "C" fn(c_int);
    let Some(previous) = PREVIOUS_ACTION.get() else { return };
    // SAFETY: the system gave this action, whose flags say what signature its handler has.
    unsafe {
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, previous, ptr::null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, Detailed>(handler)(signal, info, context);
            }
            handler => mem::transmute::<usize, Plain>(handler)(signal),
        }
    }
}
