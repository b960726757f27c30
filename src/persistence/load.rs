//! Loads a snapshot into an empty store.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use tracing::{error, info, warn};

use super::directory::{CONSUMED_FILE_NAME, SAVE_FILE_NAME, SHUTDOWN_FILE_NAME, SnapshotDirectory};
use super::file::{SnapshotError, SnapshotReader};
use super::progress::ProgressLogger;
use crate::codec::CodecContext;
use crate::replication::{EffectHeader, EffectType, RecordAssembler, decode_library_change};
use crate::store::serialization::{CorruptDataError, ImportStats, KeyImporter};
use crate::store::{LibraryChange, MemoryPurpose, Store, StoreGuard};
use crate::sys::files;

/// Loads the snapshot at `restore_path` if it is given, and otherwise the shutdown snapshot in `directory`. A valid
/// snapshot is only read.
pub fn load_startup_snapshot(
    store: &Store,
    directory: Option<&SnapshotDirectory>,
    restore_path: Option<&Path>,
) -> io::Result<()> {
    // Quarantine an unreadable SAVE snapshot, so that the next SAVE cannot overwrite a newer version's file.
    if let Some(directory) = directory
        && let Ok(file) = File::open(directory.get_file_path(SAVE_FILE_NAME))
        && let Err(snapshot_error) = SnapshotReader::from_source(file)
    {
        let message = quarantine_snapshot(directory, SAVE_FILE_NAME, &snapshot_error)?;
        if restore_path.is_some_and(|path| !path.exists()) {
            return Err(io::Error::other(message));
        }
        error!("{message}");
    }
    if let Some(path) = restore_path {
        let file = File::open(path).map_err(|error| create_io_error("restore", path, error))?;
        if let Err(snapshot_error) = load_file(store, file, path) {
            let is_save_file = |directory: &&SnapshotDirectory| {
                directory.get_file_path(SAVE_FILE_NAME).canonicalize().ok() == path.canonicalize().ok()
            };
            return Err(match directory.filter(is_save_file) {
                Some(directory) => {
                    io::Error::other(quarantine_snapshot(directory, SAVE_FILE_NAME, &snapshot_error)?)
                }
                None => create_io_error("restore", path, snapshot_error),
            });
        }
    }
    let Some(directory) = directory.filter(|directory| directory.get_file_path(SHUTDOWN_FILE_NAME).exists())
    else {
        return Ok(());
    };
    let path = directory.get_file_path(SHUTDOWN_FILE_NAME);
    let file = File::open(&path).map_err(|error| create_io_error("load", &path, error))?;
    let result = if restore_path.is_none() {
        load_file(store, file, &path)
    } else {
        SnapshotReader::from_source(file).map(drop)
    };
    result.or_else(|snapshot_error| {
        quarantine_snapshot(directory, SHUTDOWN_FILE_NAME, &snapshot_error).map(|message| error!("{message}"))
    })
}

/// Renames the shutdown snapshot, if there is one. It is stale once a client writes, and must not load after a crash.
pub fn consume_shutdown_snapshot(directory: &SnapshotDirectory) -> io::Result<()> {
    match directory.rename_file(SHUTDOWN_FILE_NAME, CONSUMED_FILE_NAME) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(create_io_error("mark as used", &directory.get_file_path(SHUTDOWN_FILE_NAME), error))
        }
        _ => Ok(()),
    }
}

/// Imports every key of the snapshot in `source`, or none on error. `report_progress` receives the bytes read so far.
pub fn read_snapshot(
    store: &Store,
    source: impl Read,
    mut report_progress: impl FnMut(usize),
) -> Result<ImportStats, SnapshotError> {
    let mut reader = SnapshotReader::from_source(source)?;
    let mut importer = KeyImporter::new(store);
    // No client needs the read reserve yet, and keys that fitted beside it may take a little more memory this time.
    importer.memory_purpose = MemoryPurpose::Temporary;
    let mut assembler = RecordAssembler::new(store);
    let mut read_bytes = 0;
    importer.accepts_stubs =
        store.disk_tier().is_some_and(|tier| tier.has_generation_id(reader.header.tier_generation_id));
    let mut import_all = || {
        while let Some(chunk) = reader.read_next_chunk()? {
            importer.import_chunk_with_effects(
                &mut store.lock_background_context(),
                chunk,
                |store, header, payload| assembler.add_record(store, header, payload, import_library_record),
            )?;
            read_bytes += chunk.len();
            report_progress(read_bytes);
        }
        if importer.is_between_keys() { Ok(importer.stats) } else { Err(CorruptDataError::Malformed.into()) }
    };
    // Valid keys are dropped too, because they may be part of an incomplete transaction.
    import_all().inspect_err(|_| {
        let mut store = store.lock_background_context();
        store.flush_all_databases();
        store.change_libraries(&LibraryChange::Flush);
    })
}

fn import_library_record(
    store: &mut StoreGuard,
    header: EffectHeader,
    payload: &[u8],
) -> Result<(), CorruptDataError> {
    if header.effect_type != EffectType::Library {
        return Err(CorruptDataError::Malformed);
    }
    let change = decode_library_change(store, payload)?;
    store.change_libraries(&change);
    Ok(())
}

fn load_file(store: &Store, file: File, path: &Path) -> Result<(), SnapshotError> {
    let file_bytes = file.metadata()?.len();
    let mut progress = ProgressLogger::new("loading");
    let mut codec = CodecContext::new(Arc::clone(&store.codecs));
    let stats = read_snapshot(store, BufReader::new(file), |read_bytes| {
        // The maintenance threads, which normally measure, compress and train, have not started yet.
        store.budget.measure_rss();
        while store.compress_next_large_string(&mut codec) {}
        store.train_dictionaries();
        progress.report_progress(read_bytes as f64 / file_bytes as f64);
    })?;
    if stats.rejected_protected_key_count > 0 {
        return Err(SnapshotError::MemoryLimitExceeded(stats.rejected_protected_key_count));
    }
    let evicted_count = store.get_operation_stats().evicted_key_count;
    info!(
        expired = stats.expired_key_count,
        "loaded {} keys from {} in {:.2?}",
        stats.stored_key_count.saturating_sub(evicted_count),
        path.display(),
        progress.get_elapsed_time()
    );
    if let skipped_count @ 1.. = stats.rejected_key_count + evicted_count {
        warn!("{skipped_count} keys of the snapshot did not fit under the memory limit");
    }
    if stats.lost_key_count > 0 {
        warn!(
            "skipped {} keys of the snapshot, because their values are no longer in the disk tier",
            stats.lost_key_count
        );
    }
    store.lock_background_context().reset_operation_stats();
    Ok(())
}

/// Renames the unusable snapshot `file_name`, and returns a message for the log. An I/O error does not imply invalid
/// content, so it fails the startup instead, which preserves the file and the disk tier for the next attempt.
fn quarantine_snapshot(
    directory: &SnapshotDirectory,
    file_name: &str,
    snapshot_error: &SnapshotError,
) -> io::Result<String> {
    let path = directory.get_file_path(file_name);
    if let SnapshotError::Io(error) = snapshot_error {
        return Err(create_io_error("read", &path, error));
    }
    // The file is valid, and loads under a higher memory limit.
    if let SnapshotError::MemoryLimitExceeded(_) = snapshot_error {
        return Err(create_io_error("load", &path, snapshot_error));
    }
    let quarantine_path =
        files::quarantine_file(&path).map_err(|error| create_io_error("quarantine", &path, error))?;
    Ok(format!(
        "cannot load {}: {snapshot_error}; renamed it to {}",
        path.display(),
        quarantine_path.display()
    ))
}

fn create_io_error(operation: &str, path: &Path, cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("cannot {operation} {}: {cause}", path.display()))
}
