//! Checks that only `src/sys` calls the operating system, the C library and the allocator directly.

use std::fs;
use std::path::Path;

const SYS_ONLY_PATTERNS: [&str; 7] =
    ["libc::", "rustix::", "tikv_jemalloc", "\"/proc", "\"proc/", "\"/sys/", "\"sys/"];

#[test]
fn only_sys_uses_operating_system_interfaces() {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut paths = vec![source_directory.clone()];
    let mut file_count = 0;
    while let Some(path) = paths.pop() {
        if path.is_dir() && path != source_directory.join("sys") {
            paths.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension() == Some("rs".as_ref()) {
            let source = fs::read_to_string(&path).unwrap();
            for pattern in SYS_ONLY_PATTERNS {
                assert!(
                    !source.contains(pattern),
                    "{} contains {pattern}; add a wrapper to src/sys",
                    path.display()
                );
            }
            file_count += 1;
        }
    }
    assert!(file_count > 100, "only {file_count} source files found");
}
