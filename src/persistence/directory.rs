//! The snapshot directory: its lock, its file names, and crash-safe renames.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};

use crate::sys::files;

/// Written by a clean shutdown. It is the only snapshot that loads automatically.
pub const SHUTDOWN_FILE_NAME: &str = "larder-stop.snapshot";
/// The shutdown snapshot, after a server has loaded it.
pub const CONSUMED_FILE_NAME: &str = "larder-used.snapshot";
/// Written by SAVE and BGSAVE.
pub const SAVE_FILE_NAME: &str = "larder-save.snapshot";
const TEMPORARY_FILE_NAME: &str = "larder-unfinished.tmp";

pub struct SnapshotDirectory {
    path: PathBuf,
    /// The directory itself, locked for the lifetime of the process.
    handle: File,
}

impl SnapshotDirectory {
    pub fn open_directory(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let directory = Self { handle: File::open(path)?, path: path::absolute(path)? };
        files::try_lock_file(&directory.handle)?;
        // Fail at startup, not at shutdown, if the directory is not writable.
        files::check_write_access(path)?;
        directory.remove_temporary_file()?;
        Ok(directory)
    }

    pub fn get_file_path(&self, file_name: &str) -> PathBuf {
        self.path.join(file_name)
    }

    /// Creates the temporary file. The caller must [commit](Self::commit_temporary_file) or
    /// [remove](Self::remove_temporary_file) it.
    pub fn create_temporary_file(&self) -> io::Result<File> {
        OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.get_file_path(TEMPORARY_FILE_NAME))
    }

    pub fn commit_temporary_file(&self, file: &File, file_name: &str) -> io::Result<()> {
        file.sync_all()?;
        self.rename_file(TEMPORARY_FILE_NAME, file_name)
    }

    pub fn remove_temporary_file(&self) -> io::Result<()> {
        self.remove_file(TEMPORARY_FILE_NAME)
    }

    pub fn remove_file(&self, file_name: &str) -> io::Result<()> {
        match fs::remove_file(self.get_file_path(file_name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    pub fn rename_file(&self, old_name: &str, new_name: &str) -> io::Result<()> {
        fs::rename(self.get_file_path(old_name), self.get_file_path(new_name))?;
        self.handle.sync_all()
    }
}
