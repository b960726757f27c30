//! The memory allocator. An AddressSanitizer build does not link jemalloc, which would replace the sanitizer's `malloc`.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;

/// The allocator that the binary installs. Unlike the system allocator, it can purge free pages on request.
#[cfg(not(address_sanitizer))]
pub use tikv_jemallocator::Jemalloc as Allocator;

/// Huge pages, slow decay and large thread caches would each keep free memory resident. With an
/// oversize threshold, each large buffer would be purged when freed, and faulted in again for the next request. Each
/// arena in use costs about 250 KiB, and the default is four for each core.
// SAFETY: jemalloc reads this symbol as a pointer to a C string, which it is.
#[unsafe(export_name = "malloc_conf")]
static ALLOCATOR_OPTIONS: &u8 =
    &b"thp:never,cache_oblivious:false,dirty_decay_ms:1000,tcache_max:8192,oversize_threshold:0,narenas:8\0"
        [0];

/// Disables the calling thread's cache of free blocks, which keeps about 64 KiB resident.
pub fn disable_thread_cache() {
    #[cfg(not(address_sanitizer))]
    {
        let (name, mut is_enabled) = (c"thread.tcache.enabled", false);
        let input = (&raw mut is_enabled).cast();
        // SAFETY: this control reads one `bool`, and returns no output through null pointers.
        unsafe {
            tikv_jemalloc_sys::mallctl(name.as_ptr(), null_mut(), null_mut(), input, size_of::<bool>())
        };
    }
}

/// Returns the allocator's dirty pages to the OS.
pub fn purge_allocator() {
    #[cfg(not(address_sanitizer))]
    {
        let purge_all_arenas = c"arena.4096.purge";
        // SAFETY: this control takes no input and returns no output, so it expects null pointers.
        unsafe {
            tikv_jemalloc_sys::mallctl(purge_all_arenas.as_ptr(), null_mut(), null_mut(), null_mut(), 0)
        };
    }
}

/// Rounds `size_bytes` up to its jemalloc size class. There are four classes per power of two.
#[inline]
pub fn round_to_size_class(size_bytes: usize) -> usize {
    match size_bytes {
        0 => 0,
        1..=8 => 8,
        _ => size_bytes.next_multiple_of((size_bytes.next_power_of_two() / 8).max(16)),
    }
}

/// Allocates, resizes or (if `new_bytes` is 0) frees a block for a C library, and makes the added pages resident.
/// Returns null after a free or a failure.
///
/// # Safety
/// `block` is null, or a live block of `old_bytes` that this function returned.
#[inline]
pub unsafe fn reallocate_c_block(block: *mut c_void, old_bytes: usize, new_bytes: usize) -> *mut c_void {
    const MIN_PAGE_BYTES: usize = 4096;
    // SAFETY: the caller guarantees that `block` is null or came from `realloc`. Only added bytes are written.
    unsafe {
        if new_bytes == 0 {
            libc::free(block);
            return null_mut();
        }
        let block = if block.is_null() { libc::malloc(new_bytes) } else { libc::realloc(block, new_bytes) };
        if new_bytes > MIN_PAGE_BYTES && !block.is_null() {
            for offset in (old_bytes..new_bytes).step_by(MIN_PAGE_BYTES) {
                block.cast::<u8>().add(offset).write_volatile(0);
            }
        }
        block
    }
}

/// Returns jemalloc's description of its build and options.
pub fn format_allocator_report() -> Vec<u8> {
    cfg_select! {
        address_sanitizer => Vec::new(),
        _ => {
            unsafe extern "C" fn append_text(report: *mut c_void, text: *const std::ffi::c_char) {
                // SAFETY: `report` is the vector below, and jemalloc passes a C string.
                unsafe { (*report.cast::<Vec<u8>>()).extend_from_slice(std::ffi::CStr::from_ptr(text).to_bytes()) }
            }
            let mut report = Vec::<u8>::new();
            // SAFETY: jemalloc calls `append_text` only during this call, and accepts null options.
            unsafe { tikv_jemalloc_sys::malloc_stats_print(Some(append_text), (&raw mut report).cast(), null_mut()) };
            report
        }
    }
}
