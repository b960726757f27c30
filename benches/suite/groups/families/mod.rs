//! Collection, geo, HyperLogLog, string and script commands at every collection size, reported in ascending order of CPU ratio.
//!
//! All servers receive the same requests, pipelined on one connection to minimize kernel time.

mod cases;
mod requests;

use std::{io, mem, thread, time::Duration};

use fastrand::Rng;
use tokio::runtime::{self, Runtime};

use crate::{
    RowFilter,
    client::{Client, RequestBatch},
    report,
    servers::{Server, ServerLauncher, VALKEY_NAME},
};
use cases::{COMMAND_GROUPS, CommandGroup, ElementSelection, REDIS_ONLY_GROUPS, SCRIPTS};
use requests::{DataSet, ElementFormat, RequestTarget};

const GROUP_NAME: &str = "families";
/// The total CPU time of all servers for one row. At least one pipeline runs, even if it takes longer.
const ROW_CPU_BUDGET_NS: f64 = 12e6;
const FILL_ROW_NAMES: [&str; 3] =
    ["fill, per element", "fill, slowest pipeline", "resident bytes per element"];

/// Key count, elements per key and element format.
const DATA_SETS: [(usize, usize, ElementFormat); 11] = [
    (135_000, 3, ElementFormat::Short),
    (40_000, 3, ElementFormat::Integer),
    (4000, 3, ElementFormat::KiB),
    (4000, 100, ElementFormat::Short),
    (1500, 100, ElementFormat::Integer),
    (500, 100, ElementFormat::Long),
    (16, 10_000, ElementFormat::Short),
    (16, 10_000, ElementFormat::Integer),
    (2, 10_000, ElementFormat::KiB),
    (2, 100_000, ElementFormat::Short),
    (1, 1_000_000, ElementFormat::Short),
];

/// A row name, with the name and cost of each server.
type CostRow = (String, Vec<(&'static str, f64)>);

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    let mut rows = Vec::new();
    for group in &COMMAND_GROUPS {
        for (key_count, element_count, format) in DATA_SETS {
            if group.depends_on_format || format == ElementFormat::Short {
                rows.extend(measure_data_set(
                    launcher,
                    filter,
                    group,
                    DataSet { key_count, element_count, format },
                )?);
            }
        }
    }
    if !rows.is_empty() {
        println!(
            "\n{GROUP_NAME}: server CPU ns per request, by command group, elements per key and element format"
        );
    }
    let get_cost_ratio =
        |(_, costs): &CostRow| report::compute_cost_ratio(costs.iter().map(|&(_, cost)| cost));
    rows.sort_by(|first, second| get_cost_ratio(first).total_cmp(&get_cost_ratio(second)));
    for (name, costs) in &rows {
        report::print_costs(&format!("{name:76}"), costs);
    }
    Ok(())
}

fn measure_data_set(
    launcher: &ServerLauncher,
    filter: &RowFilter,
    group: &CommandGroup,
    data_set: DataSet,
) -> io::Result<Vec<CostRow>> {
    let format_row_name = |row_name: &str| {
        format!("{} {} {:?}/{row_name}", group.name, data_set.element_count, data_set.format).to_lowercase()
    };
    let is_selected = |row_name: &str| filter.matches_row(GROUP_NAME, &format_row_name(row_name));
    let cases = group.cases.iter().filter(|(selection, _)| data_set.supports_selection(*selection));
    let cases: Vec<_> = cases.filter(|(_, steps)| steps.split("; ").any(is_selected)).collect();
    if cases.is_empty() && !FILL_ROW_NAMES.into_iter().any(is_selected) {
        return Ok(Vec::new());
    }
    filter.report_progress(GROUP_NAME, &format_row_name(""));
    let mut servers = launcher.start_servers("8gb")?;
    servers.retain(|server| server.name != VALKEY_NAME || !REDIS_ONLY_GROUPS.contains(&group.name));
    let mut fixture = BenchmarkFixture::new(servers, data_set)?;
    let mut rows = fixture.measure_fill(group)?;
    // With less data, the latency and memory rows would only show the allocation of one huge page.
    if data_set.key_count * data_set.element_count < 400_000 {
        rows.truncate(1);
    }
    for (selection, steps) in cases {
        rows.extend(fixture.measure_case(*selection, steps)?);
    }
    let get_server_names = || fixture.servers.iter().map(|server| server.name);
    rows.retain(|(row_name, _)| is_selected(row_name));
    Ok(rows
        .into_iter()
        .map(|(row_name, costs)| (format_row_name(row_name), get_server_names().zip(costs).collect()))
        .collect())
}

/// The servers under test, with a connection to each.
struct BenchmarkFixture {
    servers: Vec<Server>,
    clients: Vec<Client>,
    runtime: Runtime,
    data_set: DataSet,
    rng: Rng,
}

/// One measurement per server, in the order of `BenchmarkFixture::servers`.
type ServerCosts = Vec<f64>;

impl BenchmarkFixture {
    fn new(servers: Vec<Server>, data_set: DataSet) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
        let clients = servers.iter().map(|server| runtime.block_on(Client::connect(server)));
        let clients = clients.collect::<io::Result<_>>()?;
        let mut fixture = Self { servers, clients, runtime, data_set, rng: Rng::with_seed(1) };
        let mut batch = RequestBatch::default();
        for (variable, source) in SCRIPTS {
            batch.push_command(&["SCRIPT", "LOAD", source]);
            let name = &variable[1..];
            let library = format!(
                "#!lua name={name}\nredis.register_function('{name}', function(KEYS, ARGV) {source} end)"
            );
            batch.push_command(&["FUNCTION", "LOAD", "REPLACE", &library]);
        }
        fixture.send_to_all_servers(&batch)?;
        Ok(fixture)
    }

    /// Populates every key and returns the rows named in [`FILL_ROW_NAMES`].
    fn measure_fill(&mut self, group: &CommandGroup) -> io::Result<Vec<(&'static str, ServerCosts)>> {
        let start_cpu_ns = self.read_cpu_nanoseconds()?;
        let start_resident_bytes = self.read_resident_bytes()?;
        let mut last_cpu_ns = start_cpu_ns.clone();
        let mut max_costs = vec![0.0; start_cpu_ns.len()];
        let mut targets = self.data_set.generate_fill_targets(group.requires_ordered_fill).peekable();
        while targets.peek().is_some() {
            let pipeline_targets: Vec<_> =
                targets.by_ref().take(1000 / self.data_set.element_count.min(100)).collect();
            let costs = self.measure_pipeline(group.fill_step, &pipeline_targets, &mut last_cpu_ns)?;
            for (max_cost, cost) in max_costs.iter_mut().zip(costs) {
                *max_cost = cost.max(*max_cost);
            }
        }
        let element_count = self.data_set.key_count * self.data_set.element_count;
        let costs = [
            compute_mean_deltas(&start_cpu_ns, &last_cpu_ns, element_count),
            max_costs,
            compute_mean_deltas(&start_resident_bytes, &self.read_resident_bytes()?, element_count),
        ];
        Ok(FILL_ROW_NAMES.into_iter().zip(costs).collect())
    }

    /// Returns the mean CPU nanoseconds per request for each of `steps`. The first round is a warm-up and is
    /// discarded, unless it uses the whole CPU budget.
    fn measure_case(
        &mut self,
        selection: ElementSelection,
        steps: &'static str,
    ) -> io::Result<Vec<(&'static str, ServerCosts)>> {
        let mut rows: Vec<_> = steps.split("; ").map(|step| (step, vec![0.0; self.servers.len()])).collect();
        let mut remaining_cpu_ns = ROW_CPU_BUDGET_NS * rows.len() as f64;
        let mut round_count = 0;
        let mut last_cpu_ns = self.read_cpu_nanoseconds()?;
        while remaining_cpu_ns > 0.0 {
            let targets = self.data_set.generate_random_targets(selection, &mut self.rng);
            for (step, mean_costs) in &mut rows {
                for (mean_cost, cost) in
                    mean_costs.iter_mut().zip(self.measure_pipeline(step, &targets, &mut last_cpu_ns)?)
                {
                    *mean_cost += (cost / targets.len() as f64 - *mean_cost) / f64::from(round_count.max(1));
                    remaining_cpu_ns -= cost;
                }
            }
            round_count += 1;
        }
        Ok(rows)
    }

    /// Sends `step` for each of `targets` in one pipeline. Returns the CPU nanoseconds used since the reading in
    /// `last_cpu_ns`, and updates that reading.
    fn measure_pipeline(
        &mut self,
        step: &str,
        targets: &[RequestTarget],
        last_cpu_ns: &mut ServerCosts,
    ) -> io::Result<ServerCosts> {
        let mut batch = RequestBatch::default();
        for target in targets {
            self.data_set.encode_request(step, target, &mut batch);
        }
        self.send_to_all_servers(&batch)?;
        let previous_cpu_ns = mem::replace(last_cpu_ns, self.read_cpu_nanoseconds()?);
        Ok(compute_mean_deltas(&previous_cpu_ns, last_cpu_ns, 1))
    }

    fn send_to_all_servers(&mut self, batch: &RequestBatch) -> io::Result<()> {
        // Start at a random server, because the first one is slowed by an idle core and cold CPU caches.
        let first_index = self.rng.usize(..self.clients.len());
        let (head, tail) = self.clients.split_at_mut(first_index);
        tail.iter_mut().chain(head).try_for_each(|client| {
            client.batch = batch.clone();
            self.runtime.block_on(client.execute_batch())
        })
    }

    fn read_cpu_nanoseconds(&self) -> io::Result<ServerCosts> {
        // The kernel updates a thread's CPU time when it is descheduled, so let the servers become idle.
        thread::sleep(Duration::from_micros(100));
        self.servers.iter().map(|server| Ok(server.read_usage()?.cpu_time.as_nanos() as f64)).collect()
    }

    fn read_resident_bytes(&self) -> io::Result<ServerCosts> {
        self.servers.iter().map(|server| Ok(server.read_usage()?.resident_bytes as f64)).collect()
    }
}

/// Returns the increase from `start_values` to `end_values`, divided by `item_count`, for each server.
fn compute_mean_deltas(start_values: &[f64], end_values: &[f64], item_count: usize) -> ServerCosts {
    start_values.iter().zip(end_values).map(|(start, end)| (end - start) / item_count as f64).collect()
}
