//! An in-process server and a RESP client for the tests.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use larder::internal::HttpState;
use larder::{Config, MemoryBudget, MonotonicClock, ServerState, SocketListener, run_server};
use redis_protocol::resp2::decode::decode;
use redis_protocol::resp2::types::OwnedFrame;

/// The socket timeout, which only turns a hang into a test failure.
pub const IO_TIMEOUT: Duration = Duration::from_secs(120);

pub struct TestServer {
    pub state: Arc<ServerState>,
    address: SocketAddr,
    pub http_address: SocketAddr,
    thread: Option<JoinHandle<()>>,
}

impl TestServer {
    /// Starts a server with the limit `maxmemory`. Its clock changes only when the test advances it.
    pub fn start_with_maxmemory(maxmemory: &str) -> Self {
        Self::start_with_settings(&[("maxmemory", maxmemory)])
    }

    pub fn start_with_settings(settings: &[(&str, &str)]) -> Self {
        let config =
            Config::with_settings(&[&[("maxmemory", "64mb"), ("threads", "2")], settings].concat()).unwrap();
        let http_state = HttpState::new(&config).unwrap();
        let budget = MemoryBudget::new(config.maxmemory);
        let state =
            ServerState::new(config, budget, MonotonicClock::with_manual_time(1_800_000_000_000)).unwrap();
        state.snapshots.load_snapshot(None).unwrap();
        let [listener, http_listener] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let (address, http_address) = (listener.local_addr().unwrap(), http_listener.local_addr().unwrap());
        let server_future = run_server(
            Arc::clone(&state),
            vec![SocketListener::Tcp(listener), SocketListener::Http(http_listener, http_state)],
        );
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self {
            state,
            address,
            http_address,
            thread: Some(thread::spawn(move || runtime.block_on(server_future).unwrap())),
        }
    }

    pub fn connect(&self) -> RespClient {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(IO_TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(IO_TIMEOUT)).unwrap();
        RespClient { stream, input: Vec::new(), input_offset: 0 }
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.state.request_shutdown();
        let join_result = self.thread.take().unwrap().join();
        assert!(join_result.is_ok() || thread::panicking());
    }
}

pub struct RespClient {
    pub stream: TcpStream,
    input: Vec<u8>,
    input_offset: usize,
}

impl RespClient {
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
    }

    /// Returns the next reply, or `None` once the server has closed the connection.
    pub fn read_reply(&mut self) -> Option<OwnedFrame> {
        loop {
            if let Some((frame, byte_count)) = decode(&self.input[self.input_offset..]).unwrap() {
                self.input_offset += byte_count;
                return Some(frame);
            }
            self.input.drain(..std::mem::take(&mut self.input_offset));
            let mut buffer = [0; 1 << 16];
            let byte_count = self.stream.read(&mut buffer).ok().filter(|&byte_count| byte_count > 0)?;
            self.input.extend_from_slice(&buffer[..byte_count]);
        }
    }

    pub fn run_command(&mut self, arguments: &[&[u8]]) -> OwnedFrame {
        self.send_bytes(&encode_request(arguments));
        self.read_reply().expect("the connection stays open")
    }
}

pub fn encode_request(arguments: &[&[u8]]) -> Vec<u8> {
    let bulk_strings = arguments
        .iter()
        .map(|argument| [format!("${}\r\n", argument.len()).as_bytes(), argument, b"\r\n"].concat());
    std::iter::once(format!("*{}\r\n", arguments.len()).into_bytes())
        .chain(bulk_strings)
        .collect::<Vec<_>>()
        .concat()
}

pub fn create_ok_reply() -> OwnedFrame {
    OwnedFrame::SimpleString(b"OK".to_vec())
}

pub fn create_bulk_reply(bytes: &[u8]) -> OwnedFrame {
    OwnedFrame::BulkString(bytes.to_vec())
}

pub fn create_error_reply(text: &str) -> OwnedFrame {
    OwnedFrame::Error(text.into())
}

/// Returns `byte_count` incompressible bytes, determined by `seed`.
pub fn generate_random_bytes(seed: u64, byte_count: usize) -> Vec<u8> {
    let mut bytes = vec![0; byte_count];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
