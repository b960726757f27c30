//! Keeps only the code that runs resident.
//!
//! On a page fault in a file mapping, Linux also maps the cached pages around it, 64 KiB or more. That makes about
//! 10 MiB of the executable and its libraries resident, of which a server runs a third, and adds up to 1 MiB at once
//! when a feature is first used. This *fault-around* stops at the bounds of a mapping, so the mappings are split.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::without_provenance_mut;

use rustix::mm::{Advice, madvise};

/// Far below the default `vm.max_map_count` of 65,530. Up to 64 MiB of code, a part is one page.
const MAX_PART_COUNT: usize = 16384;

/// Unmaps the pages of the executable and its libraries, and makes later faults map one page each. The pages stay
/// in the page cache. Without `/proc` it does nothing.
pub fn minimize_resident_code() {
    let ranges =
        find_unmodified_file_ranges(&std::fs::read_to_string("/proc/self/smaps").unwrap_or_default());
    let total_bytes: usize = ranges.iter().map(Range::len).sum();
    let part_bytes = total_bytes.div_ceil(MAX_PART_COUNT).next_multiple_of(rustix::param::page_size());
    for range in &ranges {
        // Adjacent parts with different flags are separate mappings. Core dumps omit unmodified file pages anyway.
        for start in range.clone().step_by(part_bytes).skip(1).step_by(2) {
            let len = part_bytes.min(range.end - start);
            // SAFETY: the advice changes no contents. If it fails, the part is merely not split off.
            let _ = unsafe { madvise(without_provenance_mut(start), len, Advice::LinuxDontDump) };
        }
    }
    for range in ranges {
        // SAFETY: the range is read-only and equals its file, from which the next access maps the same bytes.
        let _ = unsafe { madvise(without_provenance_mut(range.start), range.len(), Advice::LinuxDontNeed) };
    }
}

/// Returns the read-only file mappings in `smaps` that have no private copy of a page, as relocations and a debugger's
/// breakpoints create.
fn find_unmodified_file_ranges(smaps: &str) -> Vec<Range<usize>> {
    let parse_address = |text| usize::from_str_radix(text, 16).ok();
    let mut ranges = Vec::new();
    let mut candidate_range = None;
    for line in smaps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Anonymous:", size_kib, _] => ranges.extend(candidate_range.take().filter(|_| size_kib == "0")),
            [addresses, "r--p" | "r-xp", _offset, _device, inode, ..] if inode != "0" => {
                candidate_range = addresses
                    .split_once('-')
                    .and_then(|(start, end)| Some(parse_address(start)?..parse_address(end)?));
            }
            _ => {}
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unmodified_read_only_file_mappings_are_selected() {
        let smaps = "1000-3000 r-xp 00000000 fe:00 17 /bin/a program\nRss: 8 kB\nAnonymous: 0 kB\n\
                     3000-4000 r--p 00002000 fe:00 17 /bin/a program\nAnonymous: 4 kB\n\
                     4000-5000 rw-p 00003000 fe:00 17 /bin/a program\nAnonymous: 0 kB\n\
                     5000-6000 r-xp 00000000 00:00 0 [vdso]\nAnonymous: 0 kB\n\
                     a000-c000 r--p 00000000 fe:00 18 /lib/libc.so\nAnonymous: 0 kB\n";
        assert_eq!(find_unmodified_file_ranges(smaps), [0x1000..0x3000, 0xa000..0xc000]);
    }
}
