//! Logs the progress of a long save or load.

use std::time::{Duration, Instant};

const LOG_INTERVAL: Duration = Duration::from_secs(2);

pub struct ProgressLogger {
    operation: &'static str,
    started_at: Instant,
    next_log_after: Duration,
}

impl ProgressLogger {
    pub fn new(operation: &'static str) -> Self {
        Self { operation, started_at: Instant::now(), next_log_after: LOG_INTERVAL }
    }

    pub fn report_progress(&mut self, completed_fraction: f64) {
        if self.get_elapsed_time() >= self.next_log_after {
            self.next_log_after = self.get_elapsed_time() + LOG_INTERVAL;
            tracing::info!("{} the snapshot: {:.0}%", self.operation, 100.0 * completed_fraction);
        }
    }

    pub fn get_elapsed_time(&self) -> Duration {
        self.started_at.elapsed()
    }
}
