//! How much memory the host has left, and how to give some back.

/// Host memory that can be had without swapping, within the cgroup's limit.
pub fn available_host_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // The cgroup's own "free" counts the page cache as taken, so go by what is really resident.
    let allowed = |limits: sysinfo::CGroupLimits| limits.total_memory.saturating_sub(limits.rss);
    // A container's limit is at the root that it sees. A service's is on the process's own group.
    let own = sysinfo::get_current_pid().ok().and_then(|pid| {
        let this = sysinfo::ProcessesToUpdate::Some(&[pid]);
        system.refresh_processes_specifics(this, false, sysinfo::ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    let limits = [system.cgroup_limits(), own].into_iter().flatten().map(allowed);
    // macOS calls memory available that other programs are using, as it could compress or swap that.
    let available = match cfg!(target_os = "macos") {
        true => system.total_memory().saturating_sub(system.used_memory()),
        false => system.available_memory(),
    };
    limits.fold(available, u64::min) as usize
}

/// What a Mac's GPU may wire, of the `working_set` that Metal recommends and the memory that the `host` has available.
/// Wired memory cannot give way, so a tenth is left for other programs to grow.
pub fn wirable_memory(working_set: usize, host: usize) -> usize {
    working_set.min(host - host / 10)
}

/// Runs `work`, and hands all that it frees back to the system. glibc keeps much of that otherwise.
///
/// `malloc_trim` leaves the end of every thread's heap, which only a `free` can shorten. That would be slow if it
/// went on during steps, so its threshold is low only meanwhile.
pub fn with_memory_returned<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call only changes a threshold.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 0)
    };
    let result = work();
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the calls take no pointer, and touch no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
        // glibc no longer raises these by itself once one has been set, so they get the most that it would give them.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
    result
}
