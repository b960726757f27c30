//! Runs the binary in a temporary directory, and connects clients to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub const BINARY_PATH: &str = env!("CARGO_BIN_EXE_larder");
pub const UNIX_SOCKET_FLAGS: &str = "--port 0 --unixsocket socket --threads 2";
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Builds a command that runs the binary in `directory`. `arguments` are split at whitespace.
pub fn build_command(directory: &Path, arguments: &str) -> Command {
    let mut command = Command::new(BINARY_PATH);
    command.current_dir(directory).env_clear().args(arguments.split_whitespace());
    command
}

/// Returns an unused TCP port. The binary cannot pick one itself, because port 0 disables the listener.
pub fn find_free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let started_at = Instant::now();
    while !condition() {
        assert!(started_at.elapsed() < WAIT_TIMEOUT, "condition not met within {WAIT_TIMEOUT:?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub struct ServerProcess {
    pub directory: TempDir,
    child: Child,
    stderr: BufReader<ChildStderr>,
    log: String,
}

impl ServerProcess {
    pub fn start_with_arguments(arguments: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self::start_command(&mut build_command(directory.path(), arguments), directory)
    }

    /// Starts `command`, and waits until the server logs that it is ready.
    pub fn start_command(command: &mut Command, directory: TempDir) -> Self {
        let mut server = Self::spawn_process(command, directory);
        server.wait_for_log("is ready on");
        server
    }

    /// Starts the process without waiting for its log.
    pub fn spawn_process(command: &mut Command, directory: TempDir) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        Self { directory, child, stderr, log: String::new() }
    }

    /// Waits until the Unix socket accepts connections, and fails if the process exits first.
    pub fn wait_for_socket(&mut self) {
        wait_until(|| {
            if let Some(status) = self.child.try_wait().unwrap() {
                self.stderr.read_to_string(&mut self.log).unwrap();
                panic!("the server exited with {status}: {}", self.log);
            }
            UnixStream::connect(self.directory.path().join("socket")).is_ok()
        });
    }

    pub fn wait_for_log(&mut self, expected_text: &str) {
        while !self.log.contains(expected_text) {
            assert!(
                self.stderr.read_line(&mut self.log).unwrap() > 0,
                "the log ended without {expected_text:?}: {}",
                self.log
            );
        }
    }

    pub fn connect(&self) -> RespClient<UnixStream> {
        RespClient::new(UnixStream::connect(self.directory.path().join("socket")).unwrap())
    }

    /// Returns true if `larder ping` succeeds with `arguments`.
    pub fn run_ping(&self, arguments: &str) -> bool {
        build_command(self.directory.path(), &format!("ping {arguments}")).output().unwrap().status.success()
    }

    /// Returns the number of threads whose name starts with `prefix` and that have used `min_cpu_time`.
    pub fn count_threads(&self, prefix: &str, min_cpu_time: Duration) -> usize {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
        let read_cpu_time = |task: std::fs::DirEntry| {
            let read_file = |name| std::fs::read_to_string(task.path().join(name)).ok();
            read_file("comm").filter(|name| name.starts_with(prefix))?;
            Some(Duration::from_nanos(read_file("schedstat")?.split(' ').next()?.parse().ok()?))
        };
        tasks.filter_map(read_cpu_time).filter(|&cpu_time| cpu_time >= min_cpu_time).count()
    }

    pub fn read_rss_kib(&self) -> usize {
        self.read_status_field("VmRSS:")
    }

    pub fn read_peak_rss_kib(&self) -> usize {
        self.read_status_field("VmHWM:")
    }

    fn read_status_field(&self, field_label: &str) -> usize {
        let status_text = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status_text.split_once(field_label).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends `signal`, asserts that the process exits successfully, and returns its complete log.
    pub fn stop_with_signal(&mut self, signal: Signal) -> String {
        self.send_signal(signal);
        self.stderr.read_to_string(&mut self.log).unwrap();
        assert!(self.child.wait().unwrap().success(), "{}", self.log);
        self.log.clone()
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

pub struct RespClient<S>(BufReader<S>);

impl<S: Read + Write> RespClient<S> {
    pub fn new(stream: S) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.0.get_mut().write_all(bytes).unwrap();
    }

    /// Sends an inline command. Returns the result of [`Self::read_reply`], or the text of the I/O error.
    pub fn run_command(&mut self, request: &str) -> String {
        let write_result = self.0.get_mut().write_all(format!("{request}\r\n").as_bytes());
        write_result.and_then(|()| self.read_reply()).unwrap_or_else(|error| error.to_string())
    }

    /// Returns the text of a single-line bulk string, or the first line of any other reply.
    pub fn read_reply(&mut self) -> std::io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        if line.starts_with('$') && line != "$-1\r\n" {
            line.clear();
            self.0.read_line(&mut line)?;
        }
        Ok(line.trim_end().into())
    }
}
