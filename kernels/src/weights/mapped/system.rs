//! Requests to the operating system for the file watcher. If one is refused, nothing breaks.

#[cfg(any(target_os = "linux", target_os = "macos"))]
pub use unix::{lower_thread_priority, raise_descriptor_limit};

#[cfg(any(target_os = "linux", target_os = "macos"))]
mod unix {
    use std::fs::File;
    use std::os::fd::AsRawFd;

    /// Doubles the limit on open files once half is used. Each shard of a model stays open, and there can be
    /// more of them than the default limit allows.
    pub fn raise_descriptor_limit(newest: &File) {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: both calls get a pointer to a live record.
        unsafe {
            let is_known = libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) == 0;
            if is_known && libc::rlim_t::from(newest.as_raw_fd().unsigned_abs()) > limit.rlim_cur / 2 {
                limit.rlim_cur = limit.rlim_cur.saturating_mul(2).min(limit.rlim_max);
                libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
            }
        }
    }

    /// Gives this thread the lowest priority, for the processor and for the disk.
    pub fn lower_thread_priority() {
        #[cfg(target_os = "linux")]
        let (which, priority) = (libc::PRIO_PROCESS, 19);
        #[cfg(target_os = "macos")]
        let (which, priority) = (libc::PRIO_DARWIN_THREAD, libc::PRIO_DARWIN_BG);
        // SAFETY: the call takes no pointer. On both systems it applies to the calling thread alone.
        unsafe { libc::setpriority(which, 0, priority) };
    }
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub fn raise_descriptor_limit(_newest: &std::fs::File) {}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub fn lower_thread_priority() {}
