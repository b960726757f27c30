//! The state of the running script that other threads read and change: for SCRIPT KILL and for shutdown.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::resp::OwnedArgs;

const POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct ScriptControl {
    admission: Mutex<ScriptAdmission>,
    busy_state: Mutex<Option<BusyState>>,
    busy_function: Mutex<Option<BusyFunction>>,
    is_aborted: AtomicBool,
}

/// One lock covers both fields, so that a script is either rejected or waited for.
#[derive(Default)]
struct ScriptAdmission {
    is_closed: bool,
    permit_count: usize,
}

/// Delays the shutdown until it is dropped.
pub struct ScriptPermit<'c>(&'c ScriptControl);

impl Drop for ScriptPermit<'_> {
    fn drop(&mut self) {
        self.0.admission.lock().permit_count -= 1;
    }
}

/// The state of a script that has run for longer than `busy-reply-threshold`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BusyState {
    Killable,
    Killed,
    HasWritten,
}

/// The FCALL request of a busy function.
pub struct BusyFunction {
    pub request: OwnedArgs,
    pub started_at: Instant,
}

impl ScriptControl {
    /// Admits a script, or a transaction with all of its scripts. Returns `None` once admission is closed.
    pub fn acquire_permit(&self) -> Option<ScriptPermit<'_>> {
        let mut admission = self.admission.lock();
        if admission.is_closed {
            return None;
        }
        admission.permit_count += 1;
        Some(ScriptPermit(self))
    }

    /// Rejects new scripts. One that started after the listeners had closed could not be stopped by SHUTDOWN NOSAVE.
    pub fn close_admission(&self) {
        self.admission.lock().is_closed = true;
    }

    /// Locks the busy state, which is `None` unless a script is busy.
    pub fn lock_busy_state(&self) -> MutexGuard<'_, Option<BusyState>> {
        self.busy_state.lock()
    }

    /// Locks the busy function, which is `None` unless the busy script is a function. Precedes the busy state's lock.
    pub fn lock_busy_function(&self) -> MutexGuard<'_, Option<BusyFunction>> {
        self.busy_function.lock()
    }

    #[cold]
    pub fn is_function_busy(&self) -> bool {
        self.lock_busy_function().is_some()
    }

    /// Stops the busy script permanently. It keeps the store locked, so that its partial writes are never read,
    /// replicated or saved. The process must exit without joining the threads that use the store.
    pub fn abort_script(&self) {
        self.is_aborted.store(true, Relaxed);
    }

    pub fn is_aborted(&self) -> bool {
        self.is_aborted.load(Relaxed)
    }

    /// Waits until every [`ScriptPermit`] is dropped or the script is aborted. Admission must be closed.
    pub async fn wait_for_running_script(&self) {
        while self.admission.lock().permit_count > 0 && !self.is_aborted() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
