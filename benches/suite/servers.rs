//! Starts the servers under test and reads their CPU and memory usage.

use std::{
    fs, io,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;

use crate::{load, transport::Transport};

const LARDER_NAME: &str = "larder";
const MEMCACHED_NAME: &str = "extstore";
const POGOCACHE_NAME: &str = "pogocache";
pub const VALKEY_NAME: &str = "valkey";
const PEERS: [(&str, &str); 3] =
    [("redis", "redis-server"), (VALKEY_NAME, "valkey-server"), (POGOCACHE_NAME, "pogocache")];
const REDIS_FLAGS: [&str; 6] = ["--bind", "127.0.0.1", "--save", "", "--maxmemory-policy", "allkeys-lru"];
const POGOCACHE_FLAGS: [&str; 4] = ["-h", "127.0.0.1", "--maxconns", "10000"];

/// Starts Larder and the installed peers. Servers and the load generator are pinned to separate cores, so
/// that they do not compete for CPU time.
#[derive(Clone)]
pub struct ServerLauncher {
    peers: Vec<(&'static str, &'static str)>,
    server_cores: Vec<usize>,
    load_core: usize,
    transport: Transport,
    includes_pogocache: bool,
}

impl ServerLauncher {
    pub fn detect_environment() -> io::Result<Self> {
        let allowed_cores = sched_getaffinity(None)?;
        let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed_cores.is_set(core)).collect();
        let server_core = cores[0];
        let load_core = cores[1 % cores.len()];
        println!("servers on core {server_core}, load on core {load_core}");
        let mut peers = Vec::from(PEERS);
        peers.retain(|(name, program)| {
            let version_output = Command::new(program).arg("--version").output();
            match &version_output {
                Ok(output) => println!("{name}: {}", String::from_utf8_lossy(&output.stdout).trim()),
                Err(_) => println!("{name}: skipped because {program} is not on PATH"),
            }
            version_output.is_ok()
        });
        Ok(Self {
            peers,
            server_cores: vec![server_core],
            load_core,
            transport: Transport::Tcp,
            includes_pogocache: false,
        })
    }

    pub fn with_transport(&self, transport: Transport) -> Self {
        Self { transport, ..self.clone() }
    }

    /// Returns a launcher for rows that Pogocache can run too: basic string commands over plain TCP.
    pub fn with_pogocache(&self) -> Self {
        Self { includes_pogocache: self.transport.to_peer_transport() == Transport::Tcp, ..self.clone() }
    }

    /// Returns a launcher for servers with two threads. The second shares the load generator's core.
    pub fn with_two_threads(&self) -> Self {
        Self { server_cores: vec![self.server_cores[0], self.load_core], ..self.clone() }
    }

    /// Returns a launcher for auxiliary servers, which must not take CPU time from the measured ones.
    pub fn with_servers_on_load_core(&self) -> Self {
        Self { server_cores: vec![self.load_core], ..self.clone() }
    }

    /// Starts Larder and then each peer, all with the same memory limit.
    pub fn start_servers(&self, memory_limit: &str) -> io::Result<Vec<Server>> {
        self.start_larder_and_peers(memory_limit, &[])
    }

    /// Like [`start_servers`](Self::start_servers), but Larder has the peers' policy, which evicts collections without
    /// a TTL.
    pub fn start_evicting_servers(&self, memory_limit: &str) -> io::Result<Vec<Server>> {
        self.start_larder_and_peers(memory_limit, &["--maxmemory-policy", "allkeys-lru"])
    }

    fn start_larder_and_peers(&self, memory_limit: &str, larder_flags: &[&str]) -> io::Result<Vec<Server>> {
        Ok([self.start_larder(memory_limit, larder_flags)?]
            .into_iter()
            .chain(self.start_peers(memory_limit)?)
            .collect())
    }

    pub fn start_larder(&self, memory_limit: &str, flags: &[&str]) -> io::Result<Server> {
        self.launch_server(
            LARDER_NAME,
            env!("CARGO_BIN_EXE_larder"),
            &[&["--bind", "127.0.0.1", "--maxmemory", memory_limit], flags].concat(),
        )
    }

    pub fn start_peers(&self, memory_limit: &str) -> io::Result<Vec<Server>> {
        let peers = self.peers.iter().filter(|&&(name, _)| name != POGOCACHE_NAME || self.includes_pogocache);
        peers
            .map(|&(name, program)| {
                let flags: &[&str] = if name == POGOCACHE_NAME { &POGOCACHE_FLAGS } else { &REDIS_FLAGS };
                self.launch_server(name, program, &[flags, &["--maxmemory", memory_limit]].concat())
            })
            .collect()
    }

    /// Returns `None` if memcached is not installed.
    pub fn start_memcached(
        &self,
        memory_limit_mb: &str,
        extended_options: &str,
    ) -> io::Result<Option<Server>> {
        // memcached requires `-u` when it runs as root and ignores it otherwise.
        let flags =
            ["-l", "127.0.0.1", "-u", "root", "-t", "1", "-m", memory_limit_mb, "-o", extended_options];
        match self.launch_server(MEMCACHED_NAME, "memcached", &flags) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                println!("{MEMCACHED_NAME}: skipped because memcached is not on PATH");
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    /// Waits for `server` to exit, restarts it in the same directory, and returns the time of the restart.
    pub fn restart_server(&self, server: &mut Server) -> io::Result<Instant> {
        server.process.wait()?;
        let restarted_at = Instant::now();
        server.process = self.spawn_on_server_cores(&mut server.command)?;
        Ok(restarted_at)
    }

    fn launch_server(&self, name: &'static str, program: &str, flags: &[&str]) -> io::Result<Server> {
        let find_free_address = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr();
        let address = find_free_address()?;
        let secondary_port = find_free_address()?.port();
        let transport = if name == LARDER_NAME { self.transport } else { self.transport.to_peer_transport() };
        // The system's temporary directory may be a tmpfs, which would distort disk measurements.
        let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
        let mut command = Command::new(program);
        let port_flag = if name == POGOCACHE_NAME { "-p" } else { "--port" };
        command.args([port_flag, &address.port().to_string()]).args(flags);
        command.args(
            transport
                .prepare_server_flags(directory.path(), secondary_port, name != LARDER_NAME)?
                .split_whitespace(),
        );
        let thread_count = self.server_cores.len();
        if name == POGOCACHE_NAME {
            command.args(["--threads", &thread_count.to_string()]);
        } else if thread_count > 1 {
            command.args(["--io-threads", &thread_count.to_string()]);
        }
        let process = self.spawn_on_server_cores(
            command.current_dir(&directory).stdout(Stdio::null()).stderr(Stdio::null()),
        )?;
        let is_memcached = name == MEMCACHED_NAME;
        let server =
            Server { name, address, secondary_port, transport, is_memcached, process, command, directory };
        wait_until(|| TcpStream::connect(address).map(drop))?;
        if transport == Transport::Cluster && server.is_peer() {
            load::send_command(&server, &["CLUSTER", "ADDSLOTSRANGE", "0", "16383"])?;
            wait_until(|| load::send_command(&server, &["EXISTS", "any"]).map(drop))?;
        }
        Ok(server)
    }

    fn spawn_on_server_cores(&self, command: &mut Command) -> io::Result<Child> {
        // A child process inherits the CPU affinity of the thread that spawns it.
        set_cpu_affinity(&self.server_cores)?;
        let process = command.spawn();
        set_cpu_affinity(&[self.load_core]).and(process)
    }
}

fn set_cpu_affinity(cores: &[usize]) -> io::Result<()> {
    let mut cpu_set = CpuSet::new();
    for &core in cores {
        cpu_set.set(core);
    }
    Ok(sched_setaffinity(None, &cpu_set)?)
}

/// Retries `check_condition` until it succeeds. Returns its last error after a timeout of 10 s.
pub fn wait_until(mut check_condition: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        match check_condition() {
            Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(10)),
            result => return result,
        }
    }
}

pub struct Server {
    pub name: &'static str,
    pub address: SocketAddr,
    /// The TLS, HTTP or cluster bus port, depending on `transport`.
    pub secondary_port: u16,
    pub transport: Transport,
    pub is_memcached: bool,
    process: Child,
    command: Command,
    directory: TempDir,
}

pub struct ResourceUsage {
    pub cpu_time: Duration,
    pub resident_bytes: u64,
}

impl Server {
    pub fn directory_path(&self) -> &Path {
        self.directory.path()
    }

    /// Returns the numeric field `field_name` of `/proc/<pid>/<file_name>`.
    pub fn read_proc_field(&self, file_name: &str, field_name: &str) -> io::Result<u64> {
        let path = format!("/proc/{}/{file_name}", self.process.id());
        let text = fs::read_to_string(&path)?;
        let field_text = text.lines().find_map(|line| line.strip_prefix(field_name)?.strip_prefix(':'));
        let value = field_text.and_then(|field_text| field_text.split_whitespace().next()?.parse().ok());
        value.ok_or_else(|| io::Error::other(format!("{path} has no numeric field {field_name}")))
    }

    pub fn is_peer(&self) -> bool {
        self.name != LARDER_NAME
    }

    /// Returns the resident size and cumulative CPU time of the process, including all threads and kernel time.
    pub fn read_usage(&self) -> io::Result<ResourceUsage> {
        let read_column = |path: &Path, column_index| {
            let text = fs::read_to_string(path)?;
            text.split(' ').nth(column_index).unwrap_or_default().parse::<u64>().map_err(io::Error::other)
        };
        let process_path = Path::new("/proc").join(self.process.id().to_string());
        // `schedstat` has nanosecond resolution, `stat` only 10 ms. Threads that exit meanwhile are skipped.
        let thread_entries = fs::read_dir(process_path.join("task"))?.flatten();
        let cpu_time_ns =
            thread_entries.filter_map(|thread| read_column(&thread.path().join("schedstat"), 0).ok()).sum();
        let resident_bytes = read_column(&process_path.join("statm"), 1)? * rustix::param::page_size() as u64;
        Ok(ResourceUsage { cpu_time: Duration::from_nanos(cpu_time_ns), resident_bytes })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Either call fails only if the process has already exited.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
