//! XREADGROUP.

use std::mem;

use super::arguments::parse_id;
use super::delivery::{Delivery, increment_delivery_count};
use super::read::{ReadOptions, parse_read_options, write_stream_name, write_streams_header};
use super::{
    describe_missing_group, get_unix_time_ms, is_reply_rejected, write_counter, write_entry, write_id,
};
use crate::command::blocking::WakeCondition;
use crate::command::handlers::prelude::*;
use crate::resp::{OutputLimitMode, ReplyWriter};
use crate::store::types::stream::{ConsumerGroup, PendingEntry, Stream, StreamEntry, StreamId};

/// A delivery to another consumer wakes nobody, so a blocked CLAIM checks for one at most this often.
const MIN_CLAIM_POLL_INTERVAL_MS: i64 = 100;

/// One run of the command.
struct GroupRead<'a> {
    options: ReadOptions<'a>,
    /// The names of the group and the consumer.
    names: (&'a [u8], &'a [u8]),
    now_ms: i64,
}

/// What to read from one stream.
#[derive(Clone, Copy)]
struct StreamRequest<'a> {
    key: HashedKey<'a>,
    /// The ID after which the consumer's pending entries are read again, or `None` for `>`.
    history_start_id: Option<StreamId>,
    /// How long until the stream has something to reply with, if that can happen without a write to it.
    delay_ms: Option<i64>,
}

impl StreamRequest<'_> {
    fn has_output(&self) -> bool {
        self.delay_ms == Some(0)
    }
}

pub fn handle_xreadgroup(context: &mut CommandContext) -> CommandResult {
    let read = GroupRead::parse(context)?;
    let mut requests = read.resolve_requests(context)?;
    let checkpoint = context.reply.create_checkpoint();
    let stream_count = requests.iter().filter(|request| request.has_output()).count();
    if stream_count > 0 {
        write_streams_header(context.reply, stream_count);
    }
    let deliveries = requests.iter().map(|request| read.plan_delivery(context, request));
    let deliveries = deliveries.collect::<CommandResult<Vec<_>>>()?;
    if stream_count == 0 || !has_repeated_key(&mut requests) {
        Delivery::commit_all(context, &deliveries)?;
    } else if Delivery::admit_all(context, &deliveries)? {
        context.reply.rewind_to_checkpoint(checkpoint);
        read.serve_sequentially(context)?;
    }
    match read.options.timeout {
        _ if stream_count > 0 => {}
        None => context.reply.write_null_array(),
        Some(timeout) => {
            let condition = WakeCondition::Custom { get_ready_time, wakes_on_delete: true };
            context.block_on_keys(
                context.declared_keys,
                condition,
                timeout,
                ReplyWriter::write_null_array,
            )?;
        }
    }
    Ok(())
}

/// A blocked XREADGROUP is also ready if it would fail, because its stream or its group is gone.
fn get_ready_time(context: &mut CommandContext) -> Option<u64> {
    let Ok(requests) = GroupRead::parse(context).and_then(|read| read.resolve_requests(context)) else {
        return Some(0);
    };
    let delay_ms = requests.iter().filter_map(|request| request.delay_ms).min()?;
    Some(context.store.get_time_ms().saturating_add(delay_ms as u64))
}

fn has_repeated_key(requests: &mut [StreamRequest]) -> bool {
    requests.sort_unstable_by_key(|request| request.key.bytes());
    requests.array_windows().any(|[left, right]| left.key.bytes() == right.key.bytes())
}

impl<'a> GroupRead<'a> {
    fn parse(context: &CommandContext<'a, '_>) -> CommandResult<Self> {
        let options = parse_read_options(context, true)?;
        let names =
            options.group_and_consumer.ok_or(CommandError::other("Missing GROUP option for XREADGROUP"))?;
        Ok(Self { options, names, now_ms: get_unix_time_ms(context) })
    }

    fn resolve_requests(
        &self,
        context: &mut CommandContext<'a, '_>,
    ) -> CommandResult<Vec<StreamRequest<'a>>> {
        let keys_and_ids = context.declared_keys.iter().zip(self.options.id_arguments.iter());
        keys_and_ids.map(|(&key, id_text)| self.resolve_request(context, key, id_text)).collect()
    }

    fn resolve_request(
        &self,
        context: &mut CommandContext,
        key: HashedKey<'a>,
        id_text: &[u8],
    ) -> CommandResult<StreamRequest<'a>> {
        let stream = context.store.get_collection::<Stream>(key)?;
        let group = self.require_group(&stream, key)?;
        let history_start_id = match id_text {
            b">" => None,
            &[symbol @ (b'$' | b'+')] => {
                let symbol = char::from(symbol);
                return Err(CommandError::other(format!(
                    "The {symbol} ID is meaningless in the context of XREADGROUP: you want to read the history of \
                     this consumer by specifying a proper ID, or use the > ID to get new messages. The {symbol} ID \
                     would just return an empty result set."
                )));
            }
            _ => Some(parse_id(id_text)?).filter(|&id| id != StreamId::MAX),
        };
        let has_entries =
            history_start_id.is_some() || stream.get_last_entry_id() > group.position.last_delivered_id;
        let delay_ms = match self.options.min_claim_idle_ms {
            _ if has_entries => Some(0),
            Some(min_idle_ms) => Some(match iter_claim_candidates(&stream, group).next() {
                Some((_, pending)) => (min_idle_ms - pending.get_idle_ms(self.now_ms)).max(0),
                None => min_idle_ms.max(MIN_CLAIM_POLL_INTERVAL_MS),
            }),
            None => None,
        };
        Ok(StreamRequest { key, history_start_id, delay_ms })
    }

    fn require_group<'g>(&self, stream: &'g Stream, key: HashedKey) -> CommandResult<&'g ConsumerGroup> {
        stream.get_group(self.names.0).ok_or_else(|| {
            CommandError::with_code(
                describe_missing_group(key, self.names.0) + " in XREADGROUP with GROUP option",
            )
        })
    }

    /// Writes the part of the reply for `request`, if it has output, and returns the change to its group.
    fn plan_delivery(
        &self,
        context: &mut CommandContext,
        request: &StreamRequest<'a>,
    ) -> CommandResult<Delivery<'a>> {
        let stream = context.store.get_collection::<Stream>(request.key)?;
        let group = self.require_group(&stream, request.key)?;
        let mut delivery = Delivery::new(request.key, group, self.names, self.now_ms);
        if request.has_output() {
            write_stream_name(context.reply, request.key);
            match request.history_start_id {
                Some(start_id) => self.plan_history(&stream, group, start_id, context.reply, &mut delivery),
                None => self.plan_new_entries(&stream, group, context.reply, &mut delivery),
            }
        }
        Ok(delivery)
    }

    /// Delivers the consumer's pending entries after `start_id` again.
    fn plan_history(
        &self,
        stream: &Stream,
        group: &ConsumerGroup,
        start_id: StreamId,
        reply: &mut ReplyWriter,
        delivery: &mut Delivery,
    ) {
        let Some((consumer_id, min_id)) = group.find_consumer(self.names.1).zip(start_id.get_successor())
        else {
            return reply.write_array_header(0);
        };
        let pending_entries = group.iter_pending(Some(consumer_id), min_id).take(self.options.max_count);
        reply.write_array_header(pending_entries.clone().count());
        for (id, pending) in pending_entries {
            if let Some(entry) = stream.find_entry(id) {
                write_entry(reply, entry, 0);
                delivery.assigned_entries.push((id, increment_delivery_count(pending.delivery_count)));
            } else {
                reply.write_array_header(2);
                write_id(reply, id);
                reply.write_null_array();
            }
            if is_reply_rejected(reply) {
                break;
            }
        }
    }

    /// Delivers the entries that are idle enough to claim, and then those that the group has not read.
    fn plan_new_entries(
        &self,
        stream: &Stream,
        group: &ConsumerGroup,
        reply: &mut ReplyWriter,
        delivery: &mut Delivery,
    ) {
        let ReadOptions { max_count, min_claim_idle_ms, skips_acknowledgement, .. } = self.options;
        let iter_claimed_entries = || {
            min_claim_idle_ms.into_iter().flat_map(|min_idle_ms| {
                let candidates = iter_claim_candidates(stream, group).take(max_count);
                candidates.take_while(move |(_, pending)| pending.get_idle_ms(self.now_ms) >= min_idle_ms)
            })
        };
        let claimed_count = iter_claimed_entries().count();
        let new_entries =
            stream.select_entries_after(group.position.last_delivered_id, max_count - claimed_count);
        reply.write_array_header(claimed_count + new_entries.count_entries());
        for (entry, pending) in iter_claimed_entries() {
            write_entry(reply, entry, 2);
            reply.write_integer(if pending.owner.is_some() {
                pending.get_idle_ms(self.now_ms)
            } else {
                self.now_ms
            });
            write_counter(reply, pending.delivery_count);
            delivery.transfer_entry(entry.id, increment_delivery_count(pending.delivery_count));
            if is_reply_rejected(reply) {
                return;
            }
        }
        let summary = stream.get_summary();
        for entry in new_entries.iter() {
            if min_claim_idle_ms.is_some() {
                // The idle time and the number of earlier deliveries.
                write_entry(reply, entry, 2);
                reply.write_count(0);
                reply.write_count(0);
            } else {
                write_entry(reply, entry, 0);
            }
            delivery.position =
                Some(summary.advance_position(delivery.position.unwrap_or(group.position), entry.id));
            if !skips_acknowledgement {
                delivery.transfer_entry(entry.id, 1);
            }
            if is_reply_rejected(reply) {
                return;
            }
        }
    }

    /// Serves a request that names a key twice, and whose second read must see the effect of the first.
    #[cold]
    fn serve_sequentially(&self, context: &mut CommandContext<'a, '_>) -> CommandResult {
        // The header precedes the streams, but their number is known only afterwards.
        let mut other_reply = ReplyWriter::new(&context.server.store.budget, context.reply.protocol);
        mem::swap(context.reply, &mut other_reply);
        let mut keys_and_ids = context.declared_keys.iter().zip(self.options.id_arguments.iter());
        let stream_count =
            keys_and_ids.try_fold(0, |stream_count, (&key, id_text)| -> CommandResult<usize> {
                let request = self.resolve_request(context, key, id_text)?;
                self.plan_delivery(context, &request)?.apply(context)?;
                Ok(stream_count + usize::from(request.has_output()))
            });
        mem::swap(context.reply, &mut other_reply);
        context.reply.set_limit_mode(OutputLimitMode::Unlimited);
        write_streams_header(context.reply, stream_count?);
        context.reply.append(&mut other_reply);
        Ok(())
    }
}

/// Iterates over the pending entries that `stream` still has, the longest idle first.
fn iter_claim_candidates<'s>(
    stream: &'s Stream,
    group: &'s ConsumerGroup,
) -> impl Iterator<Item = (StreamEntry<'s>, &'s PendingEntry)> {
    group.iter_pending_by_time().filter_map(|(id, pending)| Some((stream.find_entry(id)?, pending)))
}
