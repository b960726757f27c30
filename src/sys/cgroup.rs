//! Reads the memory limit of the process's cgroup, in versions 1 and 2.

use std::path::{Path, PathBuf};

#[derive(Clone, Copy, PartialEq)]
enum CgroupVersion {
    V1,
    V2,
}

/// Returns the lowest limit in bytes on the process's cgroup and its ancestors. `root` is `/`, except in tests.
/// An unlimited version 1 cgroup reports a number near `i64::MAX`.
pub fn read_memory_limit(root: &Path) -> Option<usize> {
    let memberships = read_file(&root.join("proc/self/cgroup"));
    let mount_table = read_file(&root.join("proc/self/mountinfo"));
    let mut limits = Vec::new();
    for mount in mount_table.lines().filter_map(CgroupMount::parse) {
        let mount_point = root.join(mount.mount_point.trim_start_matches('/'));
        for directory in mount.find_cgroup(&memberships).iter().flat_map(|cgroup| cgroup.ancestors()) {
            limits.extend(read_directory_limit(&mount_point.join(directory), mount.version));
        }
    }
    limits.into_iter().min()
}

/// Returns `MemTotal` in bytes. In LXC it is the container's limit, whereas sysinfo(2) reports the host's RAM.
pub fn read_total_memory(root: &Path) -> Option<usize> {
    parse_field(&read_file(&root.join("proc/meminfo")), "MemTotal:")?.checked_mul(1024)
}

fn read_directory_limit(directory: &Path, version: CgroupVersion) -> Option<usize> {
    let read_number = |file_name| read_file(&directory.join(file_name)).trim().parse().ok();
    let limits = match version {
        // Only `memory.stat` shows the limit of an ancestor outside the mount.
        CgroupVersion::V1 => [
            read_number("memory.limit_in_bytes"),
            parse_field(&read_file(&directory.join("memory.stat")), "hierarchical_memory_limit"),
        ],
        // Above `memory.high` the kernel throttles the process.
        CgroupVersion::V2 => [read_number("memory.max"), read_number("memory.high")],
    };
    limits.into_iter().flatten().min()
}

/// Reads `path`, or returns an empty string: which files exist depends on the kernel and the enabled controllers.
fn read_file(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

fn parse_field(text: &str, label: &str) -> Option<usize> {
    text.split_whitespace().skip_while(|&token| token != label).nth(1)?.parse().ok()
}

/// A mount of a hierarchy that can have the memory controller.
struct CgroupMount {
    version: CgroupVersion,
    /// The cgroup that is visible at `mount_point`.
    root_cgroup: String,
    mount_point: String,
}

impl CgroupMount {
    /// Parses a line in the format of proc_pid_mountinfo(5).
    fn parse(line: &str) -> Option<Self> {
        let (mount_fields, filesystem_fields) = line.split_once(" - ")?;
        let version = match filesystem_fields.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => CgroupVersion::V2,
            ["cgroup", _, options] if has_memory_controller(options) => CgroupVersion::V1,
            _ => return None,
        };
        let unescape = |path: &str| path.replace(r"\040", " ").replace(r"\134", r"\");
        let mut paths = mount_fields.split(' ').skip(3).map(unescape);
        Some(Self { version, root_cgroup: paths.next()?, mount_point: paths.next()? })
    }

    /// Returns the path of the process's cgroup relative to the mount point, if it is under this mount.
    fn find_cgroup(&self, memberships: &str) -> Option<PathBuf> {
        let cgroup_path = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let is_this_hierarchy = match self.version {
                CgroupVersion::V1 => has_memory_controller(controllers),
                CgroupVersion::V2 => controllers.is_empty(),
            };
            is_this_hierarchy.then_some(path)
        })?;
        // A path that starts with `..` is outside the cgroup namespace.
        let relative_path = Path::new(cgroup_path).strip_prefix(&self.root_cgroup).ok()?;
        (!relative_path.starts_with("..")).then(|| relative_path.into())
    }
}

fn has_memory_controller(controllers: &str) -> bool {
    controllers.split(',').any(|name| name == "memory")
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1_UNLIMITED: &str = "9223372036854771712";

    fn format_v1_mount(root_cgroup: &str) -> String {
        format!(
            "37 36 0:33 / /cg/cpu rw - cgroup cgroup rw,cpu\n\
             40 36 0:36 {root_cgroup} /cg/memory rw shared:9 - cgroup cgroup rw,memory\n\
             46 36 0:42 / /cg/unified rw - cgroup2 cgroup2 rw\n"
        )
    }

    fn read_mock_limit(memberships: &str, mount_table: &str, files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (relative_path, text) in
            [("proc/self/cgroup", memberships), ("proc/self/mountinfo", mount_table)].iter().chain(files)
        {
            let path = root.path().join(relative_path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        }
        read_memory_limit(root.path())
    }

    #[test]
    fn version_2_takes_the_lowest_limit_of_any_ancestor() {
        let mount_table = "30 24 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";
        for (files, expected) in [
            (&[("cg/a/b/memory.max", "512")][..], Some(512)),
            (&[("cg/a/b/memory.max", "max"), ("cg/a/b/memory.high", "512")], Some(512)),
            (&[("cg/a/b/memory.max", "900"), ("cg/a/memory.high", "512")], Some(512)),
            (&[("cg/a/b/cgroup.procs", "1"), ("cg/a/memory.max", "512")], Some(512)),
            (&[("cg/a/b/memory.max", "max"), ("cg/a/sibling/memory.max", "512")], None),
        ] {
            assert_eq!(read_mock_limit("0::/a/b", mount_table, files), expected, "{files:?}");
        }
        assert_eq!(read_mock_limit("0::/", mount_table, &[("cg/memory.max", "512")]), Some(512));
        assert_eq!(read_mock_limit("0::/../other", mount_table, &[("cg/memory.max", "512")]), None);
    }

    #[test]
    fn version_1_reads_a_limit_outside_the_mount() {
        let files = [
            ("cg/memory/memory.limit_in_bytes", V1_UNLIMITED),
            (
                "cg/memory/memory.stat",
                "cache 0\nhierarchical_memory_limit 512\nhierarchical_memsw_limit 1024",
            ),
        ];
        let memberships = "4:memory:/ecs/task/app\n1:cpu:/other\n0::/";
        assert_eq!(read_mock_limit(memberships, &format_v1_mount("/ecs/task/app"), &files), Some(512));
    }

    #[test]
    fn version_1_needs_no_statistics_file() {
        let files = [
            ("cg/memory/a/memory.limit_in_bytes", "512"),
            ("cg/memory/a/b/memory.limit_in_bytes", V1_UNLIMITED),
        ];
        assert_eq!(read_mock_limit("4:memory:/a/b", &format_v1_mount("/"), &files), Some(512));
    }

    #[test]
    fn mount_paths_are_unescaped() {
        let files = [("cg/memory/memory.limit_in_bytes", "512")];
        let mount_table = format_v1_mount(r"/a\134x2db\040c.scope");
        assert_eq!(read_mock_limit(r"4:memory:/a\x2db c.scope", &mount_table, &files), Some(512));
    }

    #[test]
    fn missing_files_mean_no_limit() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!((read_memory_limit(root.path()), read_total_memory(root.path())), (None, None));
        std::fs::create_dir(root.path().join("proc")).unwrap();
        std::fs::write(root.path().join("proc/meminfo"), "MemTotal:     512 kB\nMemFree: 1 kB\n").unwrap();
        assert_eq!(read_total_memory(root.path()), Some(512 << 10));
    }
}
