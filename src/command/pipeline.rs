//! Runs the RESP requests in a client's input, one batch at a time.
//!
//! Cache misses dominate the cost of a pipelined request. A batch is therefore parsed first, and the index entries
//! and records of each group of requests are prefetched together before the group runs.

use std::time::Instant;

use super::dispatch::{Dispatcher, RequestOrigin, prefetch, with_client_dispatcher};
use super::error::{CommandError, CommandResult};
use super::instrumentation::set_checkpoint;
use super::server_state::ServerState;
use super::session::{ClientSession, ReplyMode};
use super::spec::{CommandFlags, CommandSpec};
use super::suspension::Resumption;
use super::table;
use crate::memory::KIB;
use crate::resp::{Args, ParseOutcome, ReplyWriter, RequestBatch, RequestLimits, RequestParser, RespVersion};
use crate::store::HashedKey;

const MAX_BATCH_REQUESTS: usize = 64;
/// The number of requests whose prefetches are issued together, so that their page walks overlap too.
const PREFETCH_GROUP_REQUESTS: usize = 16;
/// From this batch size on, locking the whole index once is cheaper than locking a shard for each request.
const MIN_REQUESTS_FOR_INDEX_LOCK: usize = 8;
const MAX_BATCH_ARGUMENTS: usize = 1024;
/// A run ends after this much input or output, so that replies are sent and other connections are served.
const MAX_INPUT_BYTES_PER_RUN: usize = 64 * KIB;
const MAX_OUTPUT_BYTES_PER_RUN: usize = 256 * KIB;
const MAX_CONGESTED_OUTPUT_BYTES: usize = 8 * KIB;

/// The buffers for running requests, shared by all connections of one worker thread.
pub struct RequestPipeline {
    worker_index: usize,
    batch: RequestBatch,
    max_output_bytes: usize,
    /// The output of a run. The caller must drain it before it serves another client.
    pub reply: ReplyWriter,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PipelineProgress {
    /// The number of input bytes that were processed.
    pub consumed_bytes: usize,
    /// True if the run reached its input or output limit with input remaining.
    pub is_interrupted: bool,
    /// True if the run stopped for any reason other than incomplete input.
    pub has_pending_requests: bool,
}

/// Why the parsing of a batch stopped.
enum BatchEnd {
    BatchFull,
    Incomplete,
    Rejected(CommandError),
    ProtocolError(CommandError),
}

impl RequestPipeline {
    pub fn new(server: &ServerState, worker_index: usize) -> Self {
        Self {
            worker_index,
            batch: RequestBatch::default(),
            max_output_bytes: MAX_OUTPUT_BYTES_PER_RUN,
            reply: ReplyWriter::new(&server.store.budget, RespVersion::Resp2),
        }
    }

    /// While `is_congested`, runs produce less output, because a client that does not read would retain it.
    pub fn set_congested(&mut self, is_congested: bool) {
        self.max_output_bytes =
            if is_congested { MAX_CONGESTED_OUTPUT_BYTES } else { MAX_OUTPUT_BYTES_PER_RUN };
    }

    /// Runs the complete requests at the start of `input`. A request larger than `max_request_bytes` is rejected.
    pub fn run_requests(
        &mut self,
        server: &ServerState,
        session: &mut ClientSession,
        parser: &mut RequestParser,
        input: &[u8],
        max_request_bytes: usize,
    ) -> PipelineProgress {
        let mut progress = PipelineProgress::default();
        let result =
            with_client_dispatcher(server, self.worker_index, session, &mut self.reply, |dispatcher| {
                progress = run_batches(
                    dispatcher,
                    &mut self.batch,
                    parser,
                    input,
                    max_request_bytes,
                    self.max_output_bytes,
                );
            });
        self.discard_replies_on_error(result);
        progress
    }

    /// Resumes the session's suspended command, whose future has returned `resumption`.
    pub fn resume_command(
        &mut self,
        server: &ServerState,
        session: &mut ClientSession,
        resumption: Resumption,
    ) {
        let Some(suspended) =
            session.suspended_command.take().filter(|suspended| !suspended.must_repeat_request())
        else {
            return;
        };
        let mut handler = suspended.command.handler;
        let resume = |dispatcher: &mut Dispatcher| {
            if let Err(error) =
                dispatcher.resume_command(suspended, resumption, RequestOrigin::Resp, &mut handler)
            {
                dispatcher.reply.write_error(error.to_string());
            }
        };
        let result =
            with_client_dispatcher(server, self.worker_index, session, &mut self.reply, |dispatcher| {
                run_with_reply_mode(dispatcher, resume)
            });
        self.discard_replies_on_error(result);
    }

    /// Replaces all replies of the run with the error, if the node lost its cluster lease during the run.
    fn discard_replies_on_error(&mut self, result: CommandResult) {
        if let Err(error) = result {
            self.reply.clear();
            self.reply.write_error(error.to_string());
        }
    }
}

#[inline]
fn run_batches(
    dispatcher: &mut Dispatcher,
    batch: &mut RequestBatch,
    parser: &mut RequestParser,
    input: &[u8],
    max_request_bytes: usize,
    max_output_bytes: usize,
) -> PipelineProgress {
    let mut progress = PipelineProgress { has_pending_requests: true, ..PipelineProgress::default() };
    while dispatcher.session.is_ready() {
        if progress.consumed_bytes >= MAX_INPUT_BYTES_PER_RUN || dispatcher.reply.len() >= max_output_bytes {
            progress.is_interrupted = progress.consumed_bytes < input.len();
            progress.has_pending_requests = progress.is_interrupted;
            break;
        }
        let limits =
            RequestLimits { max_request_bytes, is_authenticated: dispatcher.session.is_authenticated() };
        let mut end_offsets = [0; MAX_BATCH_REQUESTS];
        let (parsed_bytes, batch_end) =
            parse_batch(parser, input, progress.consumed_bytes, limits, batch, &mut end_offsets);
        if batch.len() >= MIN_REQUESTS_FOR_INDEX_LOCK {
            dispatcher.store.try_lock_index();
        }
        if !batch.is_empty() {
            set_checkpoint(Instant::now());
        }
        let run_count = if dispatcher.store.is_restricted() {
            run_batch_while_busy(dispatcher, batch, input)
        } else {
            run_batch(dispatcher, batch, input, max_output_bytes)
        };
        if run_count > 0 && (run_count < batch.len() || !dispatcher.session.is_ready()) {
            // The remaining requests are parsed again when they can run.
            let suspended = dispatcher.session.suspended_command.as_ref();
            let repeated_count =
                usize::from(suspended.is_some_and(|suspended| suspended.must_repeat_request()));
            if let Some(&end_offset) = end_offsets[..run_count - repeated_count].last() {
                progress.consumed_bytes = end_offset;
            }
            *parser = RequestParser::default();
            continue;
        }
        progress.consumed_bytes = parsed_bytes;
        match batch_end {
            BatchEnd::BatchFull => {}
            BatchEnd::Incomplete => {
                progress.has_pending_requests = false;
                break;
            }
            BatchEnd::Rejected(error) => dispatcher.reject_request(None, error),
            BatchEnd::ProtocolError(error) => {
                dispatcher.reject_request(None, error);
                dispatcher.session.is_closing = true;
            }
        }
    }
    batch.clear();
    let session = &mut *dispatcher.session;
    let is_waiting_for_disk =
        session.suspended_command.as_ref().is_some_and(|suspended| suspended.is_waiting_for_disk());
    if !progress.is_interrupted && !is_waiting_for_disk {
        session.read_ahead = None;
    }
    progress
}

/// Parses requests from `offset` on into `batch`, and their end offsets into `end_offsets`. Returns the new offset.
#[inline]
fn parse_batch(
    parser: &mut RequestParser,
    input: &[u8],
    mut offset: usize,
    limits: RequestLimits,
    batch: &mut RequestBatch,
    end_offsets: &mut [usize; MAX_BATCH_REQUESTS],
) -> (usize, BatchEnd) {
    // Any request may authenticate the client, which raises the limits for the next request.
    let max_requests = if limits.is_authenticated { MAX_BATCH_REQUESTS } else { 1 };
    batch.clear();
    while batch.len() < max_requests && batch.count_arguments() < MAX_BATCH_ARGUMENTS {
        match parser.parse_request(input, offset, limits, batch) {
            Ok(ParseOutcome::Request(end_offset)) => {
                end_offsets[batch.len() - 1] = end_offset;
                offset = end_offset;
            }
            // A batch starts with a request, so that it can be parsed again from its start.
            Ok(ParseOutcome::Skipped(end_offset)) if batch.is_empty() => {
                return (end_offset, BatchEnd::BatchFull);
            }
            Ok(ParseOutcome::Skipped(end_offset)) => offset = end_offset,
            Ok(ParseOutcome::Incomplete) => return (offset, BatchEnd::Incomplete),
            Ok(ParseOutcome::TooLarge) => return (offset, BatchEnd::Rejected(CommandError::RequestTooLarge)),
            Err(error) => {
                return (
                    offset,
                    BatchEnd::ProtocolError(CommandError::other(format!("Protocol error: {error}"))),
                );
            }
        }
    }
    (offset, BatchEnd::BatchFull)
}

/// Returns the number of requests that ran, which is at least 1 unless `batch` is empty.
#[inline]
fn run_batch(
    dispatcher: &mut Dispatcher,
    batch: &RequestBatch,
    input: &[u8],
    max_output_bytes: usize,
) -> usize {
    let mut resolved_requests: [(Option<&'static CommandSpec>, Option<HashedKey>); PREFETCH_GROUP_REQUESTS] =
        [(None, None); PREFETCH_GROUP_REQUESTS];
    let mut last_lookup = None;
    for index in 0..batch.len() {
        if index % PREFETCH_GROUP_REQUESTS == 0 {
            let prefetch_group = &mut resolved_requests[..PREFETCH_GROUP_REQUESTS.min(batch.len() - index)];
            for (later_index, resolved_request) in (index..).zip(prefetch_group.iter_mut()) {
                *resolved_request =
                    resolve_command_and_key(dispatcher, batch.get_args(later_index, input), &mut last_lookup);
            }
            dispatcher.store.prefetch_key_batch(prefetch_group.iter().filter_map(|&(_, key)| key));
        }
        // Each arm gets its own arguments, because shared ones would be copied through the stack.
        match resolved_requests[index % PREFETCH_GROUP_REQUESTS] {
            (Some(command), first_key) if dispatcher.session.reply_mode == ReplyMode::On => {
                dispatcher.dispatch_command(command, batch.get_args(index, input), first_key)
            }
            _ => run_unresolved_request(dispatcher, batch.get_args(index, input)),
        }
        if !dispatcher.session.is_ready() || dispatcher.reply.len() >= max_output_bytes {
            prefetch::start_read_ahead(
                dispatcher,
                (index + 1..batch.len()).map(|later_index| batch.get_args(later_index, input)),
            );
            return index + 1;
        }
    }
    batch.len()
}

/// Looks up the command of `args`, and runs it under any `CLIENT REPLY` mode.
#[inline(never)]
fn run_unresolved_request(dispatcher: &mut Dispatcher, args: Args) {
    run_with_reply_mode(dispatcher, |dispatcher| dispatcher.dispatch_request(args));
}

/// Like [`run_batch`], for use while a script is busy, when keys cannot be prefetched.
#[cold]
fn run_batch_while_busy(dispatcher: &mut Dispatcher, batch: &RequestBatch, input: &[u8]) -> usize {
    for index in 0..batch.len() {
        run_unresolved_request(dispatcher, batch.get_args(index, input));
        if !dispatcher.session.is_ready() {
            return index + 1;
        }
    }
    batch.len()
}

/// Returns the command and the first key of `args`. Pipelines repeat commands, so `last_lookup` is checked first.
#[inline(always)]
fn resolve_command_and_key<'a>(
    dispatcher: &Dispatcher,
    args: Args<'a>,
    last_lookup: &mut Option<(&'a [u8], &'static CommandSpec)>,
) -> (Option<&'static CommandSpec>, Option<HashedKey<'a>>) {
    let command_name = args.get_argument(0);
    // For a short name, this loop is faster than the `memcmp` call of `==`.
    let is_same_name = |cached_name: &[u8]| {
        cached_name.len() == command_name.len() && cached_name.iter().zip(command_name).all(|(a, b)| a == b)
    };
    let command = match *last_lookup {
        Some((cached_name, command)) if is_same_name(cached_name) => Some(command),
        _ => table::resolve_command(args).ok().inspect(|&command| {
            *last_lookup =
                (!command.is_subcommand && !command.has_subcommands).then_some((command_name, command));
        }),
    };
    let key_index = command.and_then(|command| match command.key_specs {
        _ if command.is_single_key => Some(1),
        [first_key_spec, ..] if command.is_valid_argument_count(args.len()) => {
            first_key_spec.iter_key_indexes(args).next()
        }
        _ => None,
    });
    let key = key_index
        .and_then(|key_index| args.get(key_index))
        .map(|argument| dispatcher.store.hash_key(dispatcher.session.database, argument));
    (command, key)
}

/// Calls `run`, and discards the reply if CLIENT REPLY has disabled it and the command did not enable it again.
#[inline(never)]
fn run_with_reply_mode(dispatcher: &mut Dispatcher, run: impl FnOnce(&mut Dispatcher)) {
    if dispatcher.session.reply_mode == ReplyMode::On {
        return run(dispatcher);
    }
    if dispatcher.session.reply_mode == ReplyMode::SkipNext {
        dispatcher.session.reply_mode = ReplyMode::SkipCurrent;
    }
    let checkpoint = dispatcher.reply.create_checkpoint();
    run(dispatcher);
    let is_push_reply = dispatcher
        .session
        .last_command
        .is_some_and(|command| command.flags.contains(CommandFlags::PUSH_REPLY));
    if dispatcher.session.reply_mode != ReplyMode::On && !is_push_reply {
        dispatcher.reply.rewind_to_checkpoint(checkpoint);
    }
    if dispatcher.session.reply_mode == ReplyMode::SkipCurrent
        && dispatcher.session.suspended_command.is_none()
    {
        dispatcher.session.reply_mode = ReplyMode::On;
    }
}
