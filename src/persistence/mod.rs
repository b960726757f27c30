//! Snapshots: saves the store to a file, and loads it at startup.
//!
//! `store::serialization` encodes the keys at one point in time. This module has the `file` format, the snapshot
//! `directory`, and the rules for when to `save` and `load`. See `docs/persistence.md`.

mod directory;
mod file;
mod load;
mod progress;
pub mod rdb;
mod save;
#[cfg(test)]
mod tests;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub use load::read_snapshot;
pub use save::write_snapshot;

use crate::store::Store;
use crate::store::disk::DiskTier;
use crate::sys::process::lower_thread_priority;
use directory::{CONSUMED_FILE_NAME, SAVE_FILE_NAME, SHUTDOWN_FILE_NAME, SnapshotDirectory};

pub struct SnapshotManager {
    store: Arc<Store>,
    directory: Option<Arc<SnapshotDirectory>>,
    status: Arc<Mutex<SaveStatus>>,
    /// The thread of the latest SAVE or BGSAVE. It aborts when the server is stopping.
    save_thread: Mutex<Option<JoinHandle<()>>>,
    is_stopping: Arc<AtomicBool>,
    should_save_on_shutdown: AtomicBool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SaveStatus {
    pub is_saving: bool,
    pub save_count: u64,
    pub has_last_save_failed: bool,
    /// The time of the last successful save, or of startup if there was none.
    pub last_saved_at_unix_secs: u64,
    /// The store's change count when that save started.
    pub saved_change_count: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum StartSaveError {
    #[error("no snapshot directory is configured; start the server with --dir")]
    NoDirectory,
    #[error("Background save already in progress")]
    AlreadyInProgress,
    #[error("cannot start a save: {0}")]
    ThreadSpawn(#[from] io::Error),
}

/// Notifications from a running save.
pub struct SaveHandle {
    /// Completes when the snapshot's point in time is fixed. Fails if the save ended before that.
    pub started_receiver: oneshot::Receiver<()>,
    pub finished_receiver: oneshot::Receiver<io::Result<()>>,
}

impl SnapshotManager {
    /// Creates the directory at `directory_path` if it does not exist, and locks it.
    pub fn new(store: &Arc<Store>, directory_path: Option<&Path>) -> io::Result<Self> {
        let open_directory = |directory_path: &Path| {
            SnapshotDirectory::open_directory(directory_path).map(Arc::new).map_err(|error| {
                io::Error::new(
                    error.kind(),
                    format!("cannot use {} for snapshots: {error}", directory_path.display()),
                )
            })
        };
        Ok(Self {
            store: Arc::clone(store),
            directory: directory_path.map(open_directory).transpose()?,
            status: Arc::new(Mutex::new(SaveStatus {
                last_saved_at_unix_secs: get_unix_seconds(store),
                ..SaveStatus::default()
            })),
            save_thread: Mutex::default(),
            is_stopping: Arc::default(),
            should_save_on_shutdown: true.into(),
        })
    }

    /// Loads `restore_path`, or else the shutdown snapshot. Must be called once, before any client is served.
    pub fn load_snapshot(&self, restore_path: Option<&Path>) -> io::Result<()> {
        self.read_startup_snapshot(restore_path)?;
        self.commit_load()
    }

    /// The first step of [`load_snapshot`](Self::load_snapshot). If the process exits before
    /// [`commit_load`](Self::commit_load), the next startup loads the same keys.
    pub fn read_startup_snapshot(&self, restore_path: Option<&Path>) -> io::Result<()> {
        load::load_startup_snapshot(&self.store, self.directory.as_deref(), restore_path)
    }

    /// Invalidates the shutdown snapshot and its references into the disk tier.
    pub fn commit_load(&self) -> io::Result<()> {
        self.directory.as_deref().map_or(Ok(()), load::consume_shutdown_snapshot)?;
        self.store.disk_tier().map_or(Ok(()), DiskTier::invalidate_generation)
    }

    pub fn get_status(&self) -> SaveStatus {
        *self.status.lock()
    }

    /// Starts a save on a new thread.
    pub fn start_save(&self) -> Result<SaveHandle, StartSaveError> {
        let directory = Arc::clone(self.directory.as_ref().ok_or(StartSaveError::NoDirectory)?);
        let mut current_status = self.status.lock();
        if current_status.is_saving {
            return Err(StartSaveError::AlreadyInProgress);
        }
        let store = Arc::clone(&self.store);
        let status = Arc::clone(&self.status);
        let is_stopping = Arc::clone(&self.is_stopping);
        // Send errors are ignored, because the caller may drop either receiver.
        let (started_sender, started_receiver) = oneshot::channel();
        let (finished_sender, finished_receiver) = oneshot::channel();
        let run_save = move || {
            let change_count = store.get_operation_stats().change_count;
            let result = save::save_snapshot(&store, &directory, SAVE_FILE_NAME, 0, &is_stopping, || {
                _ = started_sender.send(())
            });
            let mut status = status.lock();
            status.is_saving = false;
            status.has_last_save_failed = result.is_err();
            match &result {
                Ok(()) => {
                    status.save_count += 1;
                    status.last_saved_at_unix_secs = get_unix_seconds(&store);
                    status.saved_change_count = change_count;
                }
                Err(error) => tracing::error!("{error}"),
            }
            _ = finished_sender.send(result);
        };
        *self.save_thread.lock() = Some(thread::Builder::new().name("saver".into()).spawn(|| {
            lower_thread_priority(0);
            run_save()
        })?);
        current_status.is_saving = true;
        Ok(SaveHandle { started_receiver, finished_receiver })
    }

    /// Enables or disables [`save_on_shutdown`](Self::save_on_shutdown). It is enabled by default, given a directory.
    pub fn set_save_on_shutdown(&self, should_save: bool) -> Result<(), StartSaveError> {
        if should_save && self.directory.is_none() {
            return Err(StartSaveError::NoDirectory);
        }
        self.should_save_on_shutdown.store(should_save, Relaxed);
        Ok(())
    }

    /// Writes the snapshot that the next startup loads. No command may run during or after this call.
    pub fn save_on_shutdown(&self) -> io::Result<()> {
        self.is_stopping.store(true, Relaxed);
        // A panic in the thread has already been logged.
        let _ = self.save_thread.lock().take().map(JoinHandle::join);
        let Some(directory) = self.directory.as_ref().filter(|_| self.should_save_on_shutdown.load(Relaxed))
        else {
            return self.store.disk_tier().map_or(Ok(()), DiskTier::remove_file);
        };
        // Without a generation id, the snapshot copies the values that the disk tier can still read.
        let commit_result = self.store.disk_tier().map_or(Ok(0), DiskTier::commit_generation);
        let generation_result =
            commit_result.inspect_err(|error| tracing::error!("cannot persist the disk tier: {error}"));
        save::save_snapshot(
            &self.store,
            directory,
            SHUTDOWN_FILE_NAME,
            generation_result.unwrap_or(0),
            &AtomicBool::new(false),
            || (),
        )?;
        directory.remove_file(CONSUMED_FILE_NAME)
    }
}

fn get_unix_seconds(store: &Store) -> u64 {
    store.clock.to_unix_ms(store.clock.get_time_ms()) as u64 / 1000
}
