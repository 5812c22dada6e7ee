//! Keeps glibc's `malloc` from holding on to what the monitor's many threads have freed.

pub fn confine() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls take no pointers.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

pub fn give_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::malloc_trim(0);
    }
}
