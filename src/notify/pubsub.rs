//! Subscriptions to channels, patterns and shard channels, and message delivery.
//!
//! A channel's entry stays locked while a message is enqueued. All subscribers therefore receive its
//! messages in the same order, and a client receives none after it has unsubscribed.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use super::KeyEventDispatcher;
use super::key_table::{EntryAction, KeyTable};
use crate::clients::client::ConnectedClient;
use crate::memory::{KIB, MemoryCategory};
use crate::resp::{ReplyWriter, StreamedValue};
use crate::util::glob;

/// Receivers share one buffer for a message part if their copies would total more than this.
const MAX_COPIED_BYTES: usize = 32 * KIB;
/// Sharing a shorter part would save no memory.
const MIN_SHARED_BYTES: usize = 512;
/// Covers the entries in the client's subscription set and in the subscriber list.
const BYTES_PER_SUBSCRIPTION: usize = 96;
/// Channels belong to no database.
const ANY_DATABASE: u8 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubscriptionType {
    Channel,
    Pattern,
    ShardChannel,
}

impl SubscriptionType {
    pub const ALL: [Self; 3] = [Self::Channel, Self::Pattern, Self::ShardChannel];
}

/// Sorted by client id.
type SubscriberList = Vec<Arc<ConnectedClient>>;

#[derive(Default)]
pub struct PubSubRegistry([KeyTable<SubscriberList>; 3]);

impl PubSubRegistry {
    /// Returns an upper bound on the memory of a subscription to `name`.
    pub fn estimate_subscription_bytes(name: &[u8]) -> usize {
        KeyTable::<SubscriberList>::estimate_entry_bytes(name) + name.len() + BYTES_PER_SUBSCRIPTION
    }

    /// Returns the number of channels or patterns that have a subscriber.
    pub fn count_names(&self, subscription_type: SubscriptionType) -> usize {
        self.get_table(subscription_type).len()
    }

    pub fn visit_names(&self, subscription_type: SubscriptionType, mut visit: impl FnMut(&[u8])) {
        self.get_table(subscription_type).visit_entries(|_, name, _| visit(name));
    }

    pub fn count_subscribers(&self, subscription_type: SubscriptionType, name: &[u8]) -> usize {
        self.get_table(subscription_type)
            .visit_entry(ANY_DATABASE, name, |subscribers| subscribers.len())
            .unwrap_or(0)
    }

    fn get_table(&self, subscription_type: SubscriptionType) -> &KeyTable<SubscriberList> {
        &self.0[subscription_type as usize]
    }
}

impl ConnectedClient {
    pub fn count_subscriptions(&self, subscription_type: SubscriptionType) -> usize {
        self.subscriptions
            .lock()
            .as_ref()
            .map_or(0, |subscriptions| subscriptions.0[subscription_type as usize].len())
    }

    pub fn is_subscribed(&self) -> bool {
        self.subscriptions.lock().is_some()
    }

    pub fn list_subscriptions(&self, subscription_type: SubscriptionType) -> Vec<Box<[u8]>> {
        self.subscriptions
            .lock()
            .iter()
            .flat_map(|subscriptions| &subscriptions.0[subscription_type as usize])
            .cloned()
            .collect()
    }
}

impl KeyEventDispatcher {
    pub fn add_subscription(
        &self,
        client: &Arc<ConnectedClient>,
        subscription_type: SubscriptionType,
        name: &[u8],
    ) {
        if client.subscriptions.lock().get_or_insert_default().0[subscription_type as usize]
            .insert(name.into())
        {
            self.clients.budget.adjust_charge(
                MemoryCategory::Other,
                0,
                PubSubRegistry::estimate_subscription_bytes(name),
            );
            self.pubsub.get_table(subscription_type).upsert_entry(
                ANY_DATABASE,
                name,
                Vec::new,
                |subscribers| {
                    subscribers.insert(find_subscriber_index(subscribers, client), Arc::clone(client));
                },
            );
        }
    }

    pub fn remove_subscription(
        &self,
        client: &ConnectedClient,
        subscription_type: SubscriptionType,
        name: &[u8],
    ) {
        let mut subscriptions = client.subscriptions.lock();
        if !subscriptions
            .as_mut()
            .is_some_and(|subscriptions| subscriptions.0[subscription_type as usize].remove(name))
        {
            return;
        }
        subscriptions.take_if(|subscriptions| subscriptions.0.iter().all(BTreeSet::is_empty));
        drop(subscriptions);
        self.clients.budget.adjust_charge(
            MemoryCategory::Other,
            PubSubRegistry::estimate_subscription_bytes(name),
            0,
        );
        self.pubsub.get_table(subscription_type).update_entry(ANY_DATABASE, name, |subscribers| {
            subscribers.remove(find_subscriber_index(subscribers, client));
            if subscribers.capacity() > 4 * subscribers.len() {
                subscribers.shrink_to_fit();
            }
            EntryAction::from_should_remove(subscribers.is_empty())
        });
    }

    pub fn remove_all_subscriptions(&self, client: &ConnectedClient) {
        for subscription_type in SubscriptionType::ALL {
            for name in client.list_subscriptions(subscription_type) {
                self.remove_subscription(client, subscription_type, &name);
            }
        }
    }

    /// Sends `message` to the local subscribers of `channel`, and returns the number of receivers.
    pub fn publish_message(
        &self,
        subscription_type: SubscriptionType,
        channel: &[u8],
        message: &[u8],
    ) -> usize {
        let channel_part = MessagePart::new(channel);
        let message = MessagePart::new(message);
        let mut receiver_count = 0;
        let mut deliver_message =
            |message_type: &str, pattern: Option<&[u8]>, subscribers: &SubscriberList| {
                receiver_count += subscribers.len();
                for client in subscribers {
                    self.clients.enqueue_push(client, |reply| {
                        reply.write_push_header(3 + usize::from(pattern.is_some()));
                        reply.write_bulk(message_type);
                        if let Some(pattern) = pattern {
                            reply.write_bulk(pattern);
                        }
                        channel_part.write_bulk(self, reply, receiver_count);
                        message.write_bulk(self, reply, receiver_count);
                    });
                }
            };
        let message_type =
            if subscription_type == SubscriptionType::ShardChannel { "smessage" } else { "message" };
        self.pubsub.get_table(subscription_type).visit_entry(ANY_DATABASE, channel, |subscribers| {
            deliver_message(message_type, None, subscribers)
        });
        if subscription_type == SubscriptionType::Channel {
            self.pubsub.get_table(SubscriptionType::Pattern).visit_entries(|_, pattern, subscribers| {
                if glob::matches_pattern(pattern, channel) {
                    deliver_message("pmessage", Some(pattern), subscribers);
                }
            });
        }
        receiver_count
    }
}

fn find_subscriber_index(subscribers: &SubscriberList, client: &ConnectedClient) -> usize {
    subscribers.partition_point(|subscriber| subscriber.id < client.id)
}

/// A channel name or payload that is written to many push queues.
struct MessagePart<'a> {
    bytes: &'a [u8],
    shared_copy: OnceCell<Bytes>,
}

impl<'a> MessagePart<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, shared_copy: OnceCell::new() }
    }

    #[inline]
    fn write_bulk(&self, events: &KeyEventDispatcher, reply: &mut ReplyWriter, receiver_count: usize) {
        let part_bytes = self.bytes.len();
        if part_bytes < MIN_SHARED_BYTES || part_bytes * receiver_count <= MAX_COPIED_BYTES {
            return reply.write_bulk(self.bytes);
        }
        let create_shared_copy = || events.clients.budget.track_client_buffer(self.bytes.to_vec());
        reply.write_streamed_bulk(StreamedValue::from_bytes(
            self.shared_copy.get_or_init(create_shared_copy).clone(),
        ));
    }
}
