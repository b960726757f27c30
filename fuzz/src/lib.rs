//! An in-process server and client for the fuzz targets that run commands.

use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};

use larder::internal::{ClientSession, PeerAddress, RequestParser, RequestPipeline};
use larder::{Config, MemoryBudget, MonotonicClock, ServerState};
use tokio::runtime::{Builder, Runtime};

/// Blocking commands need a runtime to register their timers. It is never driven, so they never fire.
static TIMER_RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());

static SERVER: LazyLock<Arc<ServerState>> = LazyLock::new(|| {
    // Admin commands are denied, because they can access files and other servers.
    let user = ("user", "default on nopass ~* &* +@all -@admin");
    let config = Config::with_settings(&[("maxmemory", "16mb"), ("threads", "1"), user]).unwrap();
    let budget = MemoryBudget::new(config.maxmemory);
    ServerState::new(config, budget, MonotonicClock::with_manual_time(1_800_000_000_000)).unwrap()
});

pub struct FuzzClient {
    pub server: &'static ServerState,
    session: ClientSession,
    pipeline: RequestPipeline,
}

impl FuzzClient {
    /// Flushes all databases, and returns a new client.
    pub fn connect() -> Self {
        SERVER.store.lock_worker_context(0).flush_all_databases();
        SERVER.store.run_maintenance(false);
        let peer_address = PeerAddress::Tcp(([127, 0, 0, 1], 6379).into());
        Self {
            server: &SERVER,
            session: ClientSession::new(&SERVER, peer_address.clone(), peer_address),
            pipeline: RequestPipeline::new(&SERVER, 0),
        }
    }

    /// Runs the command in `arguments` until it completes or blocks, and discards the reply.
    pub fn run_command(&mut self, arguments: &[&[u8]]) {
        let mut request = format!("*{}\r\n", arguments.len()).into_bytes();
        for argument in arguments {
            request.extend([format!("${}\r\n", argument.len()).as_bytes(), argument, b"\r\n"].concat());
        }
        let Self { server, session, pipeline } = self;
        let _runtime_guard = TIMER_RUNTIME.enter();
        pipeline.run_requests(server, session, &mut RequestParser::default(), &request, usize::MAX);
        while let Some(suspended_command) = &mut session.suspended_command {
            // A command that only yields is ready at its second poll.
            let mut polls = (0..2)
                .map(|_| suspended_command.future.as_mut().poll(&mut Context::from_waker(Waker::noop())));
            match polls.find(Poll::is_ready) {
                Some(Poll::Ready(continuation)) => pipeline.resume_command(server, session, continuation),
                _ => session.suspended_command = None,
            }
        }
        session.client.drain_push_queue(&mut pipeline.reply);
        pipeline.reply.drain_into_vec(&mut Vec::new()).unwrap();
    }
}
