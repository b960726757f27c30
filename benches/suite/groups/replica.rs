//! Replication overhead: the primary's CPU time per write with one replica, minus that without a replica.
//!
//! Fixed-rate loads send the same requests to every server; saturating loads run each at maximum throughput.
//! The replicas and etcd run on the load generator's core. Each round ends with WAIT, to include deferred work.

use std::{
    cell::RefCell,
    io,
    net::{Ipv4Addr, TcpListener},
    process::{Child, Command, Stdio},
    rc::Rc,
    thread,
    time::Duration,
};

use fastrand::Rng;
use tempfile::TempDir;

use crate::{
    RowFilter,
    client::{Client, RequestBatch},
    fixed_rate,
    load::{self, LoadResult, Workload},
    report,
    servers::{Server, ServerLauncher, wait_until},
};

const GROUP_NAME: &str = "replica";
const MEMORY_LIMIT: &str = "2gb";
const KEY_COUNT: usize = 200_000;
const ELEMENT_COUNT: usize = 200_000;
const ROUND_DURATION: Duration = Duration::from_millis(100);
const ROUND_COUNT: u64 = 7;

/// A standalone server and a replicated primary of the same implementation.
struct ServerPair {
    standalone: Server,
    primary: Server,
    _replica: Server,
}

type RequestGenerator = Rc<dyn Fn(&mut RequestBatch, &mut Rng)>;

struct WorkloadRow {
    name: String,
    load: ReplicationLoad,
}

enum ReplicationLoad {
    FixedRate(usize, RequestGenerator),
    Saturating(Workload),
}

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    let mut rows = create_rows();
    rows.retain(|row| filter.matches_row(GROUP_NAME, &row.name));
    if rows.is_empty() {
        return Ok(());
    }
    filter.report_progress(GROUP_NAME, "");
    let Some(etcd) = EtcdProcess::start_process()? else {
        println!("\n{GROUP_NAME}: skipped because etcd is not on PATH");
        return Ok(());
    };
    println!("\n{GROUP_NAME}: primary CPU ns per write, and the overhead of one replica");
    let pairs = start_server_pairs(launcher, &etcd)?;
    pairs.iter().flat_map(|pair| [&pair.standalone, &pair.primary]).try_for_each(populate_server)?;
    for (index, row) in (0..).zip(&rows) {
        filter.report_progress(GROUP_NAME, &row.name);
        let costs = measure_replication_cost(&pairs, &row.load, index * (ROUND_COUNT + 1))?;
        let get_named_costs = |column_index: usize| -> Vec<_> {
            pairs
                .iter()
                .zip(&costs)
                .map(|(pair, pair_costs)| (pair.standalone.name, pair_costs[column_index]))
                .collect()
        };
        report::print_costs(&row.name, &get_named_costs(0));
        report::print_costs("  added by a replica", &get_named_costs(1));
    }
    Ok(())
}

fn create_rows() -> Vec<WorkloadRow> {
    let create_set_generator = |value_bytes: usize, key_count: usize| -> (String, RequestGenerator) {
        let prefix = format!("{value_bytes}:");
        let value = vec![b'x'; value_bytes];
        let generate_request = move |batch: &mut RequestBatch, rng: &mut Rng| {
            batch
                .begin_command(3)
                .push_argument("SET")
                .push_numbered_name(&prefix, rng.usize(..key_count))
                .push_argument(&value);
        };
        (format!("SET {value_bytes} B"), Rc::new(generate_request))
    };
    let create_named_generator =
        |name: &str, generate_request: fn(&mut RequestBatch, &mut Rng)| -> (String, RequestGenerator) {
            (name.into(), Rc::new(generate_request))
        };
    let create_fixed_rate_row = |(name, generate_request), requests_per_second: usize| WorkloadRow {
        name: format!("{name}, {}k per second", requests_per_second / 1000),
        load: ReplicationLoad::FixedRate(requests_per_second, generate_request),
    };
    let create_saturating_row = |(name, generate_request): (String, RequestGenerator), pipeline_depth| {
        let workload = Workload::new(&name, pipeline_depth, move |batch, rng| generate_request(batch, rng));
        WorkloadRow { name: workload.name.clone(), load: ReplicationLoad::Saturating(workload) }
    };
    let create_hset_generator = || {
        create_named_generator("HSET, large hash", |batch, rng| {
            push_hset(batch, rng.usize(..ELEMENT_COUNT), rng)
        })
    };
    let blmove_generator = create_named_generator("BLMOVE, large lists", |batch, rng| {
        let [source, destination] = if rng.bool() { ["{q}a", "{q}b"] } else { ["{q}b", "{q}a"] };
        batch.push_command(&["BLMOVE", source, destination, "RIGHT", "LEFT", "1"]);
    });
    let setbit_generator = create_named_generator("SETBIT in 1 MB", |batch, rng| {
        batch
            .begin_command(4)
            .push_argument("SETBIT")
            .push_argument("bits")
            .push_integer(rng.usize(..8 << 20))
            .push_integer(rng.usize(..2));
    });
    vec![
        create_fixed_rate_row(create_set_generator(64, KEY_COUNT), 10_000),
        create_fixed_rate_row(create_set_generator(64, KEY_COUNT), 100_000),
        create_fixed_rate_row(create_set_generator(1024, KEY_COUNT / 4), 50_000),
        create_fixed_rate_row(create_set_generator(16_000, KEY_COUNT / 50), 10_000),
        create_fixed_rate_row(create_hset_generator(), 50_000),
        create_fixed_rate_row(
            create_named_generator("ZADD, large set", |batch, rng| {
                push_zadd(batch, rng.usize(..ELEMENT_COUNT), rng)
            }),
            50_000,
        ),
        create_fixed_rate_row(blmove_generator, 50_000),
        create_fixed_rate_row(setbit_generator, 50_000),
        create_saturating_row(create_set_generator(64, KEY_COUNT), 1),
        create_saturating_row(create_set_generator(64, KEY_COUNT), 16),
        create_saturating_row(create_set_generator(1024, KEY_COUNT / 4), 16),
        create_saturating_row(create_hset_generator(), 16),
    ]
}

impl ReplicationLoad {
    /// Runs the load for one round and returns the number of requests sent.
    fn run_round(&self, server: &Server, seed: u64) -> io::Result<u64> {
        match self {
            Self::FixedRate(requests_per_second, generate_request) => {
                // Use `seed` instead of the load generator's fixed seed, so that each round writes different keys.
                let rng = RefCell::new(Rng::with_seed(seed));
                Ok(fixed_rate::run_load(server, *requests_per_second, ROUND_DURATION, |batch, _, _| {
                    generate_request(batch, &mut rng.borrow_mut())
                })?
                .request_count)
            }
            Self::Saturating(workload) => {
                let mut result = LoadResult::default();
                load::run_workload(server, workload, ROUND_DURATION, seed, &mut result)
                    .map(|()| result.request_count)
            }
        }
    }
}

fn push_hset(batch: &mut RequestBatch, field_index: usize, rng: &mut Rng) {
    batch
        .begin_command(4)
        .push_argument("HSET")
        .push_argument("hash")
        .push_numbered_name("field:", field_index)
        .push_numbered_name("value:", rng.usize(..KEY_COUNT));
}

fn push_zadd(batch: &mut RequestBatch, member_index: usize, rng: &mut Rng) {
    batch
        .begin_command(4)
        .push_argument("ZADD")
        .push_argument("zset")
        .push_integer(rng.usize(..KEY_COUNT))
        .push_numbered_name("member:", member_index);
}

fn populate_server(server: &Server) -> io::Result<()> {
    load::fill_server(server, ELEMENT_COUNT, |batch, rng, index| {
        batch
            .begin_command(3)
            .push_argument("SET")
            .push_numbered_name("64:", index)
            .push_argument([b'x'; 64]);
        push_hset(batch, index, rng);
        push_zadd(batch, index, rng);
        batch
            .begin_command(3)
            .push_argument("RPUSH")
            .push_argument(["{q}a", "{q}b"][index % 2])
            .push_numbered_name("job:", index);
    })
}

fn start_server_pairs(launcher: &ServerLauncher, etcd: &EtcdProcess) -> io::Result<Vec<ServerPair>> {
    let start_node = |launcher: &ServerLauncher, name| {
        let flags = ["--cluster-etcd", &etcd.url, "--cluster-replicas", "1", "--cluster-name", name];
        launcher.start_larder(MEMORY_LIMIT, &flags)
    };
    let standalone = start_node(launcher, "standalone")?;
    let primary = start_node(launcher, "replicated")?;
    for server in [&standalone, &primary] {
        wait_until(|| load::get_key_count(server).map(drop))?;
    }
    let mut pairs = vec![ServerPair {
        standalone,
        primary,
        _replica: start_node(&launcher.with_servers_on_load_core(), "replicated")?,
    }];
    let standalone = launcher.start_peers(MEMORY_LIMIT)?;
    let primaries = launcher.start_peers(MEMORY_LIMIT)?;
    let replicas = launcher.with_servers_on_load_core().start_peers(MEMORY_LIMIT)?;
    for ((standalone, primary), replica) in standalone.into_iter().zip(primaries).zip(replicas) {
        load::send_command(&primary, &["CONFIG", "SET", "repl-diskless-sync-delay", "0"])?;
        load::send_command(&replica, &["REPLICAOF", "127.0.0.1", &primary.address.port().to_string()])?;
        pairs.push(ServerPair { standalone, primary, _replica: replica });
    }
    pairs.iter().try_for_each(|pair| wait_for_replica(&pair.primary))?;
    Ok(pairs)
}

/// Blocks until the replica has applied all writes. It sends a SET first, because WAIT in Redis covers only
/// the writes of the calling connection.
fn wait_for_replica(primary: &Server) -> io::Result<()> {
    let replica_count = load::block_on(primary, async {
        let mut client = Client::connect(primary).await?;
        client.batch.push_command(&["SET", "mark", "1"]);
        client.batch.push_command(&["WAIT", "1", "30000"]);
        client.execute_batch().await.map(|()| client.reply_stats.last_integer)
    })?;
    (replica_count == 1).ok_or_else(|| {
        io::Error::other(format!("{}: WAIT returned {replica_count} replicas, expected 1", primary.name))
    })
}

/// Returns two medians for each of `pairs`, in CPU nanoseconds per write: the standalone cost, and the cost
/// that a replica adds.
fn measure_replication_cost(
    pairs: &[ServerPair],
    load: &ReplicationLoad,
    seed: u64,
) -> io::Result<Vec<[f64; 2]>> {
    let measure_write_cost = |server: &Server, has_replica, round_index| -> io::Result<f64> {
        let cpu_time_before = server.read_usage()?.cpu_time;
        let request_count = load.run_round(server, seed + round_index)?;
        if has_replica {
            wait_for_replica(server)?;
        }
        // The kernel updates a thread's CPU time when it is descheduled.
        thread::sleep(Duration::from_millis(2));
        Ok((server.read_usage()?.cpu_time - cpu_time_before).as_nanos() as f64 / request_count as f64)
    };
    let mut costs = vec![[Vec::new(), Vec::new()]; pairs.len()];
    for round_index in 0..=ROUND_COUNT {
        for (pair, [standalone_costs, added_costs]) in pairs.iter().zip(&mut costs) {
            let standalone_cost = measure_write_cost(&pair.standalone, false, round_index)?;
            let replicated_cost = measure_write_cost(&pair.primary, true, round_index)?;
            // Round 0 is a warm-up.
            if round_index > 0 {
                standalone_costs.push(standalone_cost);
                added_costs.push(replicated_cost - standalone_cost);
            }
        }
    }
    Ok(costs
        .into_iter()
        .map(|pair_costs| pair_costs.map(|samples| report::select_median(samples, |&cost| cost)))
        .collect())
}

struct EtcdProcess {
    url: String,
    process: Child,
    _directory: TempDir,
}

impl EtcdProcess {
    /// Returns `None` if etcd is not installed.
    fn start_process() -> io::Result<Option<Self>> {
        let find_free_url = || {
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
                .local_addr()
                .map(|address| format!("http://{address}"))
        };
        let url = find_free_url()?;
        let peer_url = find_free_url()?;
        let directory = TempDir::new()?;
        let flags = format!(
            "--listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peer_url} \
             --initial-advertise-peer-urls {peer_url} --initial-cluster default={peer_url}"
        );
        match Command::new("etcd")
            .args(flags.split(' '))
            .current_dir(&directory)
            .stderr(Stdio::null())
            .spawn()
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            process => Ok(Some(Self { url, process: process?, _directory: directory })),
        }
    }
}

impl Drop for EtcdProcess {
    fn drop(&mut self) {
        // Either call fails only if the process has already exited.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
