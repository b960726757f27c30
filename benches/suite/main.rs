//! `cargo bench [FILTER]...` benchmarks the server binary over TCP, and also Redis, Valkey and Pogocache (the peers)
//! if they are on PATH. A row runs if its `group/name` contains one of the filters. Without any, the headline rows
//! run, and `--all` runs every row.

mod client;
mod comparison;
mod data;
mod filter;
mod fixed_rate;
mod groups;
mod load;
mod report;
mod servers;
mod transport;

use std::{env, io, process::ExitCode};

use filter::RowFilter;
use larder::Allocator;

/// The in-process benchmark groups use the same allocator as the server.
#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn run_benchmarks(filter: &RowFilter) -> io::Result<()> {
    let launcher = servers::ServerLauncher::detect_environment()?;
    groups::strings::run_group(&launcher, filter)?;
    groups::sweep::run_group(&launcher, filter)?;
    groups::commands::run_group(&launcher, filter)?;
    groups::latency::run_group(&launcher, filter)?;
    groups::full_cache::run_group(&launcher, filter)?;
    groups::families::run_group(&launcher, filter)?;
    groups::atomic::run_group(&launcher, filter)?;
    groups::publish::run_group(&launcher, filter)?;
    groups::replica::run_group(&launcher, filter)?;
    groups::memory::run_group(&launcher, filter)?;
    groups::collections::run_group(&launcher, filter)?;
    groups::snapshot::run_group(&launcher, filter)?;
    groups::disk::run_group(&launcher, filter)?;
    groups::store::run_group(filter)?;
    groups::codecs::run_group(filter)?;
    report::print_ranking();
    filter.check_row_count()
}

fn main() -> ExitCode {
    match run_benchmarks(&RowFilter::from_arguments(env::args().skip(1))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("benchmark failed: {error}");
            ExitCode::FAILURE
        }
    }
}
