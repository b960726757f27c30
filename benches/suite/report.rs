//! Prints the result tables. Each row lists Larder first and ends with its ratio to the best peer.

use std::{cell::RefCell, time::Duration};

use crate::load::LoadResult;

thread_local! {
    /// The CPU ratio and name of each row printed so far.
    static CPU_RATIOS: RefCell<Vec<(f64, String)>> = const { RefCell::new(Vec::new()) };
}

pub struct SpeedSummary {
    server_name: &'static str,
    requests_per_second: f64,
    cpu_nanoseconds: f64,
    /// p50, p99 and p99.9.
    latency_microseconds: [f64; 3],
    hit_percent: Option<f64>,
    oom_error_count: u64,
}

impl SpeedSummary {
    /// `cpu_time` is the server's CPU time during the load, or `None` if it was not measured.
    pub fn new(server_name: &'static str, cpu_time: impl Into<Option<Duration>>, result: LoadResult) -> Self {
        let LoadResult { request_count, elapsed, mut latencies, hit_count, miss_count, oom_error_count } =
            result;
        latencies.sort_unstable();
        let get_percentile =
            |per_mille: usize| latencies[latencies.len() * per_mille / 1000].as_secs_f64() * 1e6;
        Self {
            server_name,
            requests_per_second: request_count as f64 / elapsed.as_secs_f64(),
            cpu_nanoseconds: cpu_time
                .into()
                .map_or(f64::NAN, |time| time.as_nanos() as f64 / request_count as f64),
            latency_microseconds: [500, 990, 999].map(get_percentile),
            hit_percent: (miss_count > 0).then(|| 100.0 * hit_count as f64 / (hit_count + miss_count) as f64),
            oom_error_count,
        }
    }

    pub fn get_p99_microseconds(&self) -> f64 {
        self.latency_microseconds[1]
    }

    pub fn get_p999_microseconds(&self) -> f64 {
        self.latency_microseconds[2]
    }
}

pub fn print_speed_heading(group_name: &str, description: &str, memory_limit: &str) {
    println!("\n{group_name}: {description}; limit {memory_limit}");
    println!(
        "{:38} {:9} {:>11} {:>9} {:>8} {:>8} {:>8} {:>6}",
        "", "", "requests/s", "CPU ns", "p50 µs", "p99 µs", "p99.9 µs", "hits"
    );
}

pub fn print_speeds(row_name: &str, speeds: &[SpeedSummary]) {
    let mut label = row_name;
    for speed in speeds {
        let SpeedSummary { server_name, requests_per_second, cpu_nanoseconds, .. } = speed;
        let [p50, p99, p999] = speed.latency_microseconds;
        let hit_rate_text = speed.hit_percent.map_or_default(|percent| format!(" {percent:5.1}%"));
        let cpu_text = replace_nan_with_empty(format!("{cpu_nanoseconds:.0}"));
        println!(
            "{label:38} {server_name:9} {requests_per_second:11.0} {cpu_text:>9} {p50:8.0} {p99:8.0} {p999:8.0}{hit_rate_text}"
        );
        if speed.oom_error_count > 0 {
            println!("{:38} {server_name} rejected {} writes with an OOM error", "", speed.oom_error_count);
        }
        label = "";
    }
    if speeds.len() > 1 {
        let throughput_ratio =
            compute_cost_ratio(speeds.iter().map(|speed| speed.requests_per_second.recip()));
        let cpu_ratio = compute_cost_ratio(speeds.iter().map(|speed| speed.cpu_nanoseconds));
        let [p50, p99, p999] = [0, 1, 2]
            .map(|index| compute_cost_ratio(speeds.iter().map(|speed| speed.latency_microseconds[index])));
        println!(
            "{:38} {:9} {throughput_ratio:10.2}x {:>9} {p50:7.2}x {p99:7.2}x {p999:7.2}x",
            "",
            "ratio",
            replace_nan_with_empty(format!("{cpu_ratio:.2}x"))
        );
        if cpu_ratio.is_finite() {
            CPU_RATIOS.with_borrow_mut(|ratios| ratios.push((cpu_ratio, row_name.into())));
        }
    }
}

/// Returns an empty string if `text` is a formatted NaN, which marks a missing measurement.
fn replace_nan_with_empty(text: String) -> String {
    if text.starts_with("NaN") { String::new() } else { text }
}

/// Prints the CPU ratios of all rows in ascending order.
pub fn print_ranking() {
    let mut ratios = CPU_RATIOS.take();
    ratios.sort_by(|a, b| a.0.total_cmp(&b.0));
    if ratios.len() > 1 {
        println!("\nall rows by their CPU ratio");
        for (ratio, row_name) in ratios {
            println!("{ratio:7.2}x  {row_name}");
        }
    }
}

/// Prints one row of `(server name, cost)` pairs. Larder's must be first.
pub fn print_costs(row_name: &str, costs: &[(&str, f64)]) {
    print!("{row_name:38}");
    for (server_name, cost) in costs {
        print!(" {server_name} {cost:6.1}  ");
    }
    // A cost that is the difference of two measurements can be negative, which makes the ratio meaningless.
    if costs.len() > 1 && costs.iter().all(|&(_, cost)| cost > 0.0) {
        print!(" ratio {:.2}x", compute_cost_ratio(costs.iter().map(|&(_, cost)| cost)));
    }
    println!();
}

/// Returns the lowest peer cost divided by Larder's, which is first in `costs`. Above 1, Larder is better.
pub fn compute_cost_ratio(mut costs: impl Iterator<Item = f64>) -> f64 {
    let larder_cost = costs.next().unwrap_or(f64::NAN);
    costs.fold(f64::INFINITY, f64::min) / larder_cost
}

/// Returns the median of `items`, ordered by `get_sort_key`.
pub fn select_median<T>(mut items: Vec<T>, get_sort_key: impl Fn(&T) -> f64) -> T {
    items.sort_by(|a, b| get_sort_key(a).total_cmp(&get_sort_key(b)));
    items.swap_remove(items.len() / 2)
}
