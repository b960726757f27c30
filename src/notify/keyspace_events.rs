//! Keyspace notifications: messages on `__keyspace@N__:key` and `__keyevent@N__:event`.

use std::fmt::NumBuffer;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use parking_lot::Mutex;

use super::{KeyEventDispatcher, SubscriptionType};
use crate::config::EventClasses;
use crate::store::{KeyChange, ListenerGuard};

const CHANNEL_CLASSES: EventClasses = EventClasses::KEYSPACE.union(EventClasses::KEYEVENT);

#[derive(Default)]
pub(super) struct KeyspaceEventSettings {
    /// Empty unless the `K` or `E` channel class is also enabled.
    enabled_classes: AtomicU16,
    listener_guard: Mutex<Option<ListenerGuard>>,
}

impl KeyEventDispatcher {
    pub fn set_event_classes(&self, classes: EventClasses) {
        let is_enabled = classes.intersects(CHANNEL_CLASSES) && !CHANNEL_CLASSES.contains(classes);
        *self.notifications.listener_guard.lock() =
            is_enabled.then(|| self.listener_count.register_listener());
        self.notifications.enabled_classes.store(if is_enabled { classes.bits() } else { 0 }, Relaxed);
    }

    /// Returns true if any of `classes` is enabled.
    #[inline]
    pub fn is_notifying(&self, classes: EventClasses) -> bool {
        self.notifications.enabled_classes.load(Relaxed) & classes.bits() != 0
    }

    /// Publishes a keyspace notification for `key` if `class` is enabled.
    #[inline]
    pub fn notify_keyspace_event(&self, database: u8, class: EventClasses, event_name: &str, key: &[u8]) {
        let classes = EventClasses::from_bits_retain(self.notifications.enabled_classes.load(Relaxed));
        if classes.intersects(class) {
            self.publish_event(classes, database, event_name.as_bytes(), key);
        }
    }

    /// Publishes the events that originate in the store. Command handlers publish all other events.
    #[inline]
    pub(super) fn notify_store_change(&self, database: u8, key: &[u8], change: KeyChange) {
        match change {
            KeyChange::Created => self.notify_keyspace_event(database, EventClasses::NEW, "new", key),
            KeyChange::Expired => self.notify_keyspace_event(database, EventClasses::EXPIRED, "expired", key),
            KeyChange::Evicted => self.notify_keyspace_event(database, EventClasses::EVICTED, "evicted", key),
            KeyChange::Missed => self.notify_keyspace_event(database, EventClasses::KEY_MISS, "keymiss", key),
            KeyChange::FieldsExpired { is_key_deleted } => {
                self.notify_keyspace_event(database, EventClasses::HASH, "hexpired", key);
                if is_key_deleted {
                    self.notify_keyspace_event(database, EventClasses::GENERIC, "del", key);
                }
            }
            KeyChange::Updated
            | KeyChange::StreamStateUpdated { .. }
            | KeyChange::Deleted
            | KeyChange::DeletedAbsent => {}
        }
    }

    #[inline(never)]
    fn publish_event(&self, classes: EventClasses, database: u8, event_name: &[u8], key: &[u8]) {
        if self.pubsub.count_names(SubscriptionType::Channel)
            + self.pubsub.count_names(SubscriptionType::Pattern)
            == 0
        {
            return;
        }
        let mut digit_buffer = NumBuffer::new();
        let database = database.format_into(&mut digit_buffer).as_bytes();
        for (channel_class, prefix, suffix, message) in [
            (EventClasses::KEYSPACE, b"__keyspace@", key, event_name),
            (EventClasses::KEYEVENT, b"__keyevent@", event_name, key),
        ] {
            if classes.contains(channel_class) {
                self.publish_message(
                    SubscriptionType::Channel,
                    &[prefix, database, b"__:", suffix].concat(),
                    message,
                );
            }
        }
    }
}
