//! Runs the same workload on every server in interleaved rounds, so that system noise affects all equally.

use std::{io, time::Duration};

use crate::{
    RowFilter,
    load::{self, LoadResult, Workload},
    report::{self, SpeedSummary},
    servers::{Server, ServerLauncher},
};

const ROUND_COUNT: u64 = 3;

/// Benchmark rows that share one set of servers and one data set.
pub struct Comparison<'a> {
    pub group: &'a str,
    pub description: &'a str,
    pub memory_limit: &'a str,
    /// How long each server is under load in one round.
    pub round_duration: Duration,
    pub prepare_server: &'a dyn Fn(&Server) -> io::Result<()>,
    pub rows: Vec<Workload>,
}

impl Comparison<'_> {
    pub fn run_rows(mut self, launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
        self.rows.retain(|workload| filter.matches_row(self.group, &workload.name));
        if self.rows.is_empty() {
            return Ok(());
        }
        report::print_speed_heading(self.group, self.description, self.memory_limit);
        let servers = launcher.start_servers(self.memory_limit)?;
        servers.iter().try_for_each(self.prepare_server)?;
        // Each round has its own seed. A repeated seed would request keys that were just warmed.
        for (row_index, workload) in (0..).zip(&self.rows) {
            filter.report_progress(self.group, &workload.name);
            report::print_speeds(
                &workload.name,
                &self.measure_workload(&servers, workload, row_index * (ROUND_COUNT + 1))?,
            );
        }
        Ok(())
    }

    fn measure_workload(
        &self,
        servers: &[Server],
        workload: &Workload,
        seed: u64,
    ) -> io::Result<Vec<SpeedSummary>> {
        for server in servers {
            load::run_workload(server, workload, self.round_duration / 2, seed, &mut LoadResult::default())?;
        }
        // CPU time is also counted while the other servers are under load, to include deferred work.
        let usage_before = servers.iter().map(Server::read_usage).collect::<io::Result<Vec<_>>>()?;
        let mut results: Vec<_> = servers.iter().map(|_| LoadResult::default()).collect();
        for round_number in 1..=ROUND_COUNT {
            for (server, result) in servers.iter().zip(&mut results) {
                load::run_workload(server, workload, self.round_duration, seed + round_number, result)?;
            }
        }
        let measurements = servers.iter().zip(usage_before).zip(results);
        measurements
            .map(|((server, usage_before), result)| {
                Ok(SpeedSummary::new(
                    server.name,
                    server.read_usage()?.cpu_time - usage_before.cpu_time,
                    result,
                ))
            })
            .collect()
    }
}
