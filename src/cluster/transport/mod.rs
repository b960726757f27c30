//! Connections to etcd, and the links between nodes (the cluster bus).

mod cipher;
mod dial;
mod etcd;
mod link;
mod message;
mod publish_queue;

pub use dial::Dialer;
pub use etcd::{EtcdClient, EtcdSnapshot};
pub use link::{ClusterBus, Link};
pub use message::Message;
pub use publish_queue::{PublishQueue, receive_publications};
