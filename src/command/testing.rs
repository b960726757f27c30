//! Test support: runs commands in process, with a manual clock.
//!
//! Replies are formatted as `OK`, `ERR text`, `5`, `"text"`, `nil`, `[a, b]`, `{a: b}`, `set[a]` and `push[a]`.

use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};

use tokio::runtime::{Builder, Runtime};

use super::{ClientSession, RequestPipeline, ServerState};
use crate::clients::PeerAddress;
use crate::config::Config;
use crate::memory::MemoryBudget;
use crate::resp::{RequestParser, split_arguments};
use crate::store::MonotonicClock;

/// The Unix time at which every test starts.
pub const START_TIME_MS: u64 = 1_800_000_000_000;

/// Lets commands create timers. It is never driven: the test client polls futures, which read the manual clock.
static TIMER_RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());

/// Runs `transcript` on a new server; see [`TestClient::assert_transcript`].
#[track_caller]
pub fn assert_transcript(transcript: &str) {
    TestClient::new().assert_transcript(transcript);
}

/// One client of an in-process server.
pub struct TestClient {
    pub server: Arc<ServerState>,
    pub session: ClientSession,
    pipeline: RequestPipeline,
    parser: RequestParser,
    input: Vec<u8>,
}

impl TestClient {
    pub fn new() -> Self {
        Self::with_settings(&[])
    }

    /// Connects to a new server whose `settings` override the test defaults.
    pub fn with_settings(settings: &[(&str, &str)]) -> Self {
        let config =
            Config::with_settings(&[&[("maxmemory", "64mb"), ("threads", "4")], settings].concat()).unwrap();
        let budget = MemoryBudget::new(config.maxmemory);
        Self::connect_to(
            &ServerState::new(config, budget, MonotonicClock::with_manual_time(START_TIME_MS)).unwrap(),
        )
    }

    /// Connects another client to `server`, on the next worker context.
    pub fn connect_to(server: &Arc<ServerState>) -> Self {
        let peer_address = PeerAddress::Tcp(([127, 0, 0, 1], 6379).into());
        let session = ClientSession::new(server, peer_address.clone(), peer_address);
        let pipeline = RequestPipeline::new(server, session.client.id as usize % server.get_config().threads);
        Self {
            server: Arc::clone(server),
            session,
            pipeline,
            parser: RequestParser::default(),
            input: Vec::new(),
        }
    }

    /// Runs `transcript`, in which each line is `COMMAND args -> reply` or `wait MILLISECONDS`. An expected reply that
    /// ends in `...` is a prefix. A blocked command has an empty reply; a later `-> reply` line reads pending output.
    #[track_caller]
    pub fn assert_transcript(&mut self, transcript: &str) {
        for line in transcript.lines().map(str::trim).filter(|line| !line.is_empty()) {
            if let Some(duration_ms) = line.strip_prefix("wait ") {
                self.server.store.clock.advance_time(duration_ms.parse().unwrap());
                continue;
            }
            let (request, expected) = line.rsplit_once("->").expect("transcript line has no `->`");
            let arguments =
                split_arguments(request.as_bytes()).expect("transcript line has unbalanced quotes");
            let actual = self.run_command(&arguments.as_args().iter().collect::<Vec<_>>());
            match expected.trim().strip_suffix("...") {
                Some(prefix) => assert!(actual.starts_with(prefix), "{line}\n actual: {actual}"),
                None => assert_eq!(actual.trim_end(), expected.trim(), "{line}"),
            }
        }
    }

    /// Runs one command, and returns all available replies, formatted and separated by spaces.
    pub fn run_command(&mut self, arguments: &[impl AsRef<[u8]>]) -> String {
        let mut request = format!("*{}\r\n", arguments.len()).into_bytes();
        for argument in arguments.iter().map(AsRef::as_ref) {
            request.extend([format!("${}\r\n", argument.len()).as_bytes(), argument, b"\r\n"].concat());
        }
        let reply_bytes = self.send_bytes(&request);
        let mut remaining_replies = &reply_bytes[..];
        std::iter::from_fn(|| (!remaining_replies.is_empty()).then(|| format_reply(&mut remaining_replies)))
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Runs the requests in `bytes` until one blocks, and returns the replies and push messages.
    pub fn send_bytes(&mut self, bytes: &[u8]) -> Vec<u8> {
        let Self { server, session, pipeline, parser, input } = self;
        let _runtime_guard = TIMER_RUNTIME.enter();
        let mut output = Vec::new();
        input.extend_from_slice(bytes);
        loop {
            session.client.drain_push_queue(&mut pipeline.reply);
            let progress = pipeline.run_requests(
                server,
                session,
                parser,
                input,
                server.store.budget.get_client_buffer_hard_limit(),
            );
            input.drain(..progress.consumed_bytes);
            session.client.drain_push_queue(&mut pipeline.reply);
            pipeline.reply.drain_into_vec(&mut output).unwrap();
            // Like a connection, release the quota of the replies that have been sent.
            server.events.clients.update_buffer_usage(&session.client, |_| {});
            // A command that only yields is ready at its second poll.
            let future = session.suspended_command.as_mut().map(|suspended| &mut suspended.future);
            let ready_resumption = future.and_then(|future| {
                (0..2).find_map(|_| match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                    Poll::Ready(resumption) => Some(resumption),
                    Poll::Pending => None,
                })
            });
            match ready_resumption {
                Some(resumption) => pipeline.resume_command(server, session, resumption),
                None if progress.is_interrupted => {}
                None if session
                    .suspended_command
                    .as_ref()
                    .is_some_and(|suspended| suspended.is_waiting_for_disk()) =>
                {
                    std::thread::yield_now()
                }
                None => return output,
            }
        }
    }
}

fn format_reply(bytes: &mut &[u8]) -> String {
    let crlf_index = bytes.windows(2).position(|pair| pair == b"\r\n").expect("reply has no CRLF");
    let (type_byte, line) = (bytes[0], String::from_utf8_lossy(&bytes[1..crlf_index]).into_owned());
    *bytes = &bytes[crlf_index + 2..];
    let mut format_items = |format_item: fn(&mut &[u8]) -> String| {
        (0..line.parse().unwrap()).map(|_: usize| format_item(bytes)).collect::<Vec<_>>().join(", ")
    };
    match type_byte {
        b'_' => "nil".into(),
        b'$' | b'*' if line == "-1" => "nil".into(),
        b'*' => format!("[{}]", format_items(format_reply)),
        b'~' => format!("set[{}]", format_items(format_reply)),
        b'>' => format!("push[{}]", format_items(format_reply)),
        b'%' => format!(
            "{{{}}}",
            format_items(|bytes| format!("{}: {}", format_reply(bytes), format_reply(bytes)))
        ),
        b'#' => (line == "t").to_string(),
        b'$' | b'=' => {
            let bulk_with_crlf =
                bytes.split_off(..line.parse::<usize>().unwrap() + 2).expect("bulk string is truncated");
            format!("\"{}\"", bulk_with_crlf[..bulk_with_crlf.len() - 2].escape_ascii())
        }
        _ => line,
    }
}
