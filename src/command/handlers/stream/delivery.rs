//! The change that XREADGROUP, XCLAIM or XAUTOCLAIM makes to a group.
//!
//! These commands first plan it while they write their reply, and apply it only if the whole reply fits in memory.
//! A replica receives its result as other commands, which depend neither on its clock nor on idle times.

use super::STATE_CHANGED;
use crate::command::handlers::prelude::*;
use crate::resp::OwnedArgs;
use crate::store::types::stream::{ConsumerGroup, GroupPosition, PendingEntry, StreamId};

pub struct Delivery<'a> {
    pub key: HashedKey<'a>,
    group_name: &'a [u8],
    consumer_name: &'a [u8],
    now_ms: i64,
    pub delivered_at_ms: i64,
    /// The entries that become pending for the consumer, with their new delivery counts.
    pub assigned_entries: Vec<(StreamId, u64)>,
    /// The number of those that may not have been pending for it before.
    pub transferred_count: usize,
    /// Pending entries that the stream no longer has.
    pub deleted_ids: Vec<StreamId>,
    pub position: Option<GroupPosition>,
    is_new_consumer: bool,
}

impl<'a> Delivery<'a> {
    /// Returns a plan that only records that the consumer was seen at `now_ms`.
    pub fn new(
        key: HashedKey<'a>,
        group: &ConsumerGroup,
        (group_name, consumer_name): (&'a [u8], &'a [u8]),
        now_ms: i64,
    ) -> Self {
        Self {
            key,
            group_name,
            consumer_name,
            now_ms,
            delivered_at_ms: now_ms,
            assigned_entries: Vec::new(),
            transferred_count: 0,
            deleted_ids: Vec::new(),
            position: None,
            is_new_consumer: group.find_consumer(consumer_name).is_none(),
        }
    }

    /// Makes the entry `id` pending for the consumer, which counts as its activity.
    #[inline]
    pub fn transfer_entry(&mut self, id: StreamId, delivery_count: u64) {
        self.assigned_entries.push((id, delivery_count));
        self.transferred_count += 1;
    }

    fn estimate_growth_bytes(&self) -> usize {
        if self.is_new_consumer || self.transferred_count > 0 {
            ConsumerGroup::estimate_growth_bytes(self.consumer_name, self.transferred_count)
        } else {
            0
        }
    }

    /// Returns false if the reply is truncated, in which case the command will run again. Otherwise checks that the
    /// memory for `deliveries` is available.
    pub fn admit_all(context: &CommandContext, deliveries: &[Self]) -> CommandResult<bool> {
        if context.reply.missing_bytes() > 0 {
            return Ok(false);
        }
        context.store.check_reservation(deliveries.iter().map(Self::estimate_growth_bytes).sum())?;
        Ok(true)
    }

    /// Applies `deliveries` if they are [admitted](Self::admit_all).
    pub fn commit_all(context: &mut CommandContext, deliveries: &[Self]) -> CommandResult {
        if Self::admit_all(context, deliveries)? {
            deliveries.iter().try_for_each(|delivery| delivery.apply(context))?;
        }
        Ok(())
    }

    pub fn apply(&self, context: &mut CommandContext) -> CommandResult {
        let has_other_changes =
            self.position.is_some() || !(self.assigned_entries.is_empty() && self.deleted_ids.is_empty());
        // An earlier delivery for the same key may have created the consumer since this one was planned.
        let has_created_consumer = context.store.edit_stream(self.key, |stream| -> CommandResult<_> {
            let has_created_consumer = stream.edit_group(self.group_name, |group| self.update_group(group));
            // A consumer's seen time alone is not worth replicating.
            let is_changed = has_created_consumer.is_some_and(|is_new| is_new || has_other_changes);
            Ok((has_created_consumer == Some(true), is_changed.then_some(STATE_CHANGED)))
        })?;
        if has_created_consumer {
            context.notify_keyspace_event(EventClasses::STREAM, "xgroup-createconsumer", self.key);
        }
        if (has_created_consumer || has_other_changes) && context.store.has_pending_changes() {
            self.propagate(context);
        }
        Ok(())
    }

    /// Returns true if it created the consumer.
    fn update_group(&self, group: &mut ConsumerGroup) -> bool {
        let old_consumer_count = group.count_consumers();
        let active_at_ms = (self.transferred_count > 0).then_some(self.now_ms);
        let owner = Some(group.upsert_consumer(self.consumer_name, self.now_ms, active_at_ms));
        for &(id, delivery_count) in &self.assigned_entries {
            group.set_pending(
                id,
                PendingEntry { owner, delivered_at_ms: self.delivered_at_ms, delivery_count },
            );
        }
        for &id in &self.deleted_ids {
            group.remove_pending(id);
        }
        group.position = self.position.unwrap_or(group.position);
        group.count_consumers() > old_consumer_count
    }

    #[inline(never)]
    fn propagate(&self, context: &mut CommandContext) {
        let &Self { key, group_name, consumer_name, .. } = self;
        let mut log_command =
            |first_arguments: &[&[u8]], ids: &mut dyn Iterator<Item = StreamId>, options: &str| {
                let mut request = OwnedArgs::from_iter(first_arguments);
                ids.for_each(|id| request.push(&id.to_text()));
                options.split_whitespace().for_each(|option| request.push(option.as_bytes()));
                context.propagate_request(key, request.as_args().iter());
            };
        if self.is_new_consumer && self.assigned_entries.is_empty() {
            let arguments = [&b"xgroup"[..], b"createconsumer", key.bytes(), group_name, consumer_name];
            log_command(&arguments, &mut std::iter::empty(), "");
        }
        for entries in self.assigned_entries.chunk_by(|left, right| left.1 == right.1) {
            log_command(
                &[b"xclaim", key.bytes(), group_name, consumer_name, b"0"],
                &mut entries.iter().map(|&(id, _)| id),
                &format!("TIME {} RETRYCOUNT {} FORCE JUSTID", self.delivered_at_ms, entries[0].1),
            );
        }
        if !self.deleted_ids.is_empty() {
            log_command(&[b"xack", key.bytes(), group_name], &mut self.deleted_ids.iter().copied(), "");
        }
        if let Some(GroupPosition { last_delivered_id, read_count }) = self.position {
            let read_count = read_count.map_or(-1, |read_count| read_count.try_into().unwrap_or(i64::MAX));
            log_command(
                &[b"xgroup", b"setid", key.bytes(), group_name],
                &mut std::iter::once(last_delivered_id),
                &format!("ENTRIESREAD {read_count}"),
            );
        }
    }
}

/// Returns `delivery_count` plus 1, within the range of a RESP integer.
pub fn increment_delivery_count(delivery_count: u64) -> u64 {
    delivery_count.saturating_add(1).min(i64::MAX as u64)
}
