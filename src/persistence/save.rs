//! Writes a snapshot to a temporary file, and renames the file after it is synced.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::directory::SnapshotDirectory;
use super::file::{SnapshotHeader, SnapshotWriter};
use super::progress::ProgressLogger;
use crate::memory::{KIB, MIB};
use crate::replication::export_libraries;
use crate::store::Store;
use crate::store::serialization::SnapshotExport;
use crate::sys::files::start_writeback;

const WRITEBACK_INTERVAL_BYTES: u64 = 8 * MIB as u64;

/// Saves a snapshot as `file_name`, and calls `on_started` when its point in time is fixed. After an error or a
/// cancellation, an existing file of that name is unchanged.
pub fn save_snapshot(
    store: &Store,
    directory: &SnapshotDirectory,
    file_name: &str,
    tier_generation_id: u64,
    is_cancelled: &AtomicBool,
    on_started: impl FnOnce(),
) -> io::Result<()> {
    let path = directory.get_file_path(file_name);
    let mut progress = ProgressLogger::new("saving");
    let write_and_commit = || {
        let output = BufWriter::with_capacity(
            64 * KIB,
            WritebackFile { file: directory.create_temporary_file()?, written_bytes: 0 },
        );
        let report_progress = |completed_fraction| {
            progress.report_progress(completed_fraction);
            !is_cancelled.load(Relaxed)
        };
        let WritebackFile { file, written_bytes } =
            write_snapshot(store, output, tier_generation_id, on_started, report_progress)?.into_inner()?;
        directory.commit_temporary_file(&file, file_name).map(|()| written_bytes)
    };
    let size_bytes = write_and_commit().map_err(|error| {
        // If the removal fails, the next save fails and reports the cause.
        let _ = directory.remove_temporary_file();
        io::Error::new(error.kind(), format!("cannot save {}: {error}", path.display()))
    })?;
    tracing::info!(bytes = size_bytes, "saved {} in {:.2?}", path.display(), progress.get_elapsed_time());
    Ok(())
}

/// Writes a snapshot to `output`, unless `report_progress` returns false. With a nonzero `tier_generation_id`,
/// values in the disk tier are written as stubs; with 0, they are copied.
pub fn write_snapshot<W: Write + Send + 'static>(
    store: &Store,
    output: W,
    tier_generation_id: u64,
    on_started: impl FnOnce(),
    mut report_progress: impl FnMut(f64) -> bool,
) -> io::Result<W> {
    let header = SnapshotHeader {
        created_at_unix_ms: store.clock.to_unix_ms(store.clock.get_time_ms()) as u64,
        tier_generation_id,
    };
    // The first write error replaces the writer.
    let writer = Arc::new(Mutex::new(Ok(SnapshotWriter::new(output, header)?)));
    let sink_writer = Arc::clone(&writer);
    let write_chunk = move |chunk: &[u8]| {
        let writer = &mut *sink_writer.lock();
        if let Ok(Err(error)) = writer.as_mut().map(|writer| writer.write_chunk(chunk)) {
            *writer = Err(error);
        }
    };
    let mut guard = store.lock_background_context();
    let export =
        SnapshotExport::begin_export(&mut guard, tier_generation_id != 0, Box::new(write_chunk.clone()));
    // The guard still locks all workers, so the libraries are from the same point in time as the keys.
    let mut libraries = export_libraries(store);
    drop(guard);
    on_started();
    while let Some(chunk) = libraries.take_next_chunk() {
        write_chunk(&chunk);
    }
    let is_complete = export.export_all_shards(store, |completed_fraction| {
        export.check_reads().is_ok() && writer.lock().is_ok() && report_progress(completed_fraction)
    });
    export.check_reads()?;
    let create_cancellation_error = || io::Error::other("the server is stopping");
    let writer = std::mem::replace(&mut *writer.lock(), Err(create_cancellation_error()))?;
    if is_complete { writer.write_trailer() } else { Err(create_cancellation_error()) }
}

/// Starts writeback while the file grows, so that the final sync is short and dirty pages do not accumulate against
/// a container's memory limit.
struct WritebackFile {
    file: File,
    written_bytes: u64,
}

impl Write for WritebackFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let previous_bytes = self.written_bytes;
        let written_len = self.file.write(bytes)?;
        self.written_bytes += written_len as u64;
        if previous_bytes / WRITEBACK_INTERVAL_BYTES != self.written_bytes / WRITEBACK_INTERVAL_BYTES {
            // The pages stay cached for the next startup.
            let start_offset = previous_bytes - previous_bytes % WRITEBACK_INTERVAL_BYTES;
            start_writeback(&self.file, start_offset)?;
        }
        Ok(written_len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
