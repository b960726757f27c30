//! Closed-loop load generator: each connection sends its next batch when it has all replies to the last.

use std::{
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use tokio::{
    runtime,
    task::{JoinSet, LocalSet},
};

use crate::{
    client::{Client, RequestBatch},
    servers::Server,
};

pub const DEFAULT_CONNECTION_COUNT: usize = 50;
pub const CHANNEL: &str = "news";

type RequestGenerator = dyn Fn(&mut RequestBatch, &mut Rng);

/// A request generator, with the pipeline depth and connection counts to run it with.
#[derive(Clone)]
pub struct Workload {
    pub name: String,
    pipeline_depth: usize,
    connection_count: usize,
    subscriber_count: usize,
    generate_request: Rc<RequestGenerator>,
}

impl Workload {
    pub fn new(
        name: &str,
        pipeline_depth: usize,
        generate_request: impl Fn(&mut RequestBatch, &mut Rng) + 'static,
    ) -> Self {
        Self {
            name: format!("{name}, pipeline {pipeline_depth}"),
            pipeline_depth,
            connection_count: DEFAULT_CONNECTION_COUNT,
            subscriber_count: 0,
            generate_request: Rc::new(generate_request),
        }
    }

    pub fn with_connection_count(self, connection_count: usize) -> Self {
        Self { connection_count, ..self }
    }

    /// Keeps `subscriber_count` additional connections subscribed to [`CHANNEL`] during the load.
    pub fn with_subscriber_count(self, subscriber_count: usize) -> Self {
        Self { subscriber_count, ..self }
    }
}

#[derive(Default)]
pub struct LoadResult {
    pub request_count: u64,
    pub elapsed: Duration,
    /// The round-trip time of each batch, which is also the latency of every request in it.
    pub latencies: Vec<Duration>,
    pub hit_count: u64,
    pub miss_count: u64,
    pub oom_error_count: u64,
}

/// Runs `workload` against `server` for about `duration` and adds the measurements to `result`.
pub fn run_workload(
    server: &Server,
    workload: &Workload,
    duration: Duration,
    seed: u64,
    result: &mut LoadResult,
) -> io::Result<()> {
    block_on(server, async {
        let mut subscribers = JoinSet::new();
        for _ in 0..workload.subscriber_count {
            let mut client = Client::connect(server).await?;
            client.batch.push_command(&["SUBSCRIBE", CHANNEL]);
            client.execute_batch().await?;
            subscribers.spawn_local(async move { client.discard_messages().await });
        }
        let mut clients = Vec::new();
        for _ in 0..workload.connection_count {
            clients.push(Client::connect(server).await?);
        }

        let mut seed_rng = Rng::with_seed(seed);
        let start_time = Instant::now();
        let mut senders = JoinSet::new();
        for client in clients {
            senders.spawn_local(send_batches_until(
                start_time + duration,
                client,
                workload.clone(),
                seed_rng.fork(),
            ));
        }
        let senders = senders.join_all().await;
        result.elapsed += start_time.elapsed();
        for sender_result in senders {
            let (client, latencies) = sender_result?;
            result.request_count += (latencies.len() * workload.pipeline_depth) as u64;
            result.hit_count += client.reply_stats.string_count;
            result.miss_count += client.reply_stats.null_count;
            result.oom_error_count += client.reply_stats.oom_error_count;
            result.latencies.extend(latencies);
        }
        // A subscriber task ends only if the server disconnects it, which would understate the cost of PUBLISH.
        subscribers.try_join_next().map_or(Ok(()), |join_result| join_result?)
    })
}

async fn send_batches_until(
    deadline: Instant,
    mut client: Client,
    workload: Workload,
    mut rng: Rng,
) -> io::Result<(Client, Vec<Duration>)> {
    let mut latencies = Vec::new();
    loop {
        for _ in 0..workload.pipeline_depth {
            (workload.generate_request)(&mut client.batch, &mut rng);
        }
        let sent_at = Instant::now();
        client.execute_batch().await?;
        let received_at = Instant::now();
        latencies.push(received_at - sent_at);
        if received_at >= deadline {
            return Ok((client, latencies));
        }
    }
}

/// Sends the requests that `generate_request` adds for each index in `0..request_count`, in order. The seed
/// is fixed, so every server receives the same data.
pub fn fill_server(
    server: &Server,
    request_count: usize,
    generate_request: impl Fn(&mut RequestBatch, &mut Rng, usize),
) -> io::Result<()> {
    const PIPELINE_DEPTH: usize = 200;
    block_on(server, async {
        let mut client = Client::connect(server).await?;
        let mut rng = Rng::with_seed(1);
        for index in 0..request_count {
            generate_request(&mut client.batch, &mut rng, index);
            if index % PIPELINE_DEPTH == 0 || client.batch.is_full() {
                client.execute_batch().await?;
            }
        }
        client.execute_batch().await
    })
}

pub fn get_key_count(server: &Server) -> io::Result<i64> {
    send_command(server, &["DBSIZE"])
}

/// Runs one command and returns its integer reply, or 0 for another reply type.
pub fn send_command(server: &Server, arguments: &[&str]) -> io::Result<i64> {
    block_on(server, async {
        let mut client = Client::connect(server).await?;
        client.batch.push_command(arguments);
        client.execute_batch().await?;
        Ok(client.reply_stats.last_integer)
    })
}

pub fn block_on<T>(server: &Server, task: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
    LocalSet::new()
        .block_on(&runtime, task)
        .map_err(|error| io::Error::other(format!("{}: {error}", server.name)))
}
