//! File locks, direct I/O and page cache control.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Advice, AtFlags, OFlags, StatxFlags, access, fadvise, fcntl_setfl, fstatfs, statx};

/// Takes an exclusive advisory lock on a file or directory, which lasts until `file` is closed.
pub fn try_lock_file(file: &File) -> io::Result<()> {
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::other("another server is using it"),
        TryLockError::Error(error) => error,
    })
}

/// Renames `path` to an unused name that the server never overwrites, and returns the new path.
pub fn quarantine_file(path: &Path) -> io::Result<PathBuf> {
    let mut candidate_paths = (1u64..).map(|number| path.with_added_extension(format!("set-aside-{number}")));
    let new_path = candidate_paths
        .find(|candidate_path| candidate_path.symlink_metadata().is_err())
        .expect("the sequence is unbounded");
    fs::rename(path, &new_path).map(|()| new_path)
}

/// Opens `path` for reading and writing, and creates it with `mode` if necessary. Fails on a symbolic link.
pub fn open_without_symlink(path: &Path, mode: u32) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .mode(mode)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path)
}

/// Returns an error unless the process may write to `path`.
pub fn check_write_access(path: &Path) -> io::Result<()> {
    Ok(access(path, Access::WRITE_OK)?)
}

/// Makes I/O on `file` bypass the page cache. Fails if its file system does not support that.
pub fn enable_direct_io(file: &File) -> io::Result<()> {
    Ok(fcntl_setfl(file, OFlags::DIRECT)?)
}

/// Returns the alignment in bytes that direct I/O on `file` requires, which Linux reports since 6.1.
pub fn query_direct_io_alignment(file: &File) -> Option<usize> {
    let status = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
    Some(status.stx_dio_offset_align.max(status.stx_dio_mem_align) as usize)
        .filter(|&alignment_bytes| alignment_bytes > 0)
}

pub fn is_on_tmpfs(file: &File) -> io::Result<bool> {
    Ok(i128::from(fstatfs(file)?.f_type) == i128::from(libc::TMPFS_MAGIC))
}

/// Starts writeback of the dirty pages of `file` from `offset` on. Those pages stay in the page cache.
pub fn start_writeback(file: &File, offset: u64) -> io::Result<()> {
    Ok(fadvise(file, offset, None, Advice::DontNeed)?)
}
