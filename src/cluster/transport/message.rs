//! The messages of the node link protocol. The `rename` attributes define their serialized names.

use serde::{Deserialize, Serialize};

use crate::cluster::topology::{ClusterNode, NodeId, Topology};
use crate::replication::DatabaseKey;

/// Incremented for every incompatible change of a message, of its payload, or of the values in etcd.
/// The encoding of [`Message::Hello`] must stay compatible, so that any two versions can detect a mismatch.
pub const PROTOCOL_VERSION: u32 = 2;

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    Hello {
        id: NodeId,
        challenge: [u8; 16],
        /// Larder 0.1.0 omits this field, so its version is 0.
        #[serde(default)]
        version: u32,
    },
    /// The payload is an HMAC of both challenges, keyed with `cluster-secret`.
    Proof,
    /// The initiator's proof was made with a different secret.
    #[serde(rename = "Disproved")]
    AuthFailed,
    /// Requests that a member connect back to the joining node.
    #[serde(rename = "Introduce")]
    ProbeRequest(ClusterNode),
    /// The error, if connecting back failed.
    #[serde(rename = "CalledBack")]
    ProbeResult(Option<String>),
    /// Requests that the receiver not remove the sender from the topology for one lease TTL.
    #[serde(rename = "Confirm")]
    PeerLeaseRequest { epoch: u64, is_serving: bool },
    #[serde(rename = "Confirmed")]
    PeerLeaseResponse {
        #[serde(rename = "is_promised")]
        is_granted: bool,
        /// The responder's topology, if its epoch is higher than the request's.
        #[serde(rename = "newer")]
        newer_topology: Option<Topology>,
    },
    /// A topology that etcd has accepted.
    Announce(Topology),
    /// Requests a replica's offset in the stream of this primary.
    #[serde(rename = "Progress")]
    ReplicationOffsetRequest(NodeId),
    /// `None` if the replica has not completed a full sync with that primary.
    #[serde(rename = "Reached")]
    ReplicationOffset(Option<u64>),
    /// After this message, the link carries only [`Publish`](Self::Publish).
    #[serde(rename = "Publishing")]
    OpenPublishStream,
    /// The payload is the channel followed by the message.
    Publish { is_sharded: bool, channel_length: usize },
    /// Opens the stream of keys of a migration, or to a replica if `migration_id` is `None`.
    #[serde(rename = "Stream")]
    OpenReplicationStream {
        epoch: u64,
        #[serde(rename = "moving")]
        migration_id: Option<u64>,
        #[serde(rename = "run")]
        replication_id: u64,
    },
    /// True if the stream resumes, and false if it needs a full sync.
    #[serde(rename = "Resumes")]
    StreamOpened(bool),
    /// The payload is the next chunks of the effect log. `number` counts from 1 in each stream, and identifies a
    /// repeated message. If `is_continued`, the payload may end inside an atomic group.
    Effects { epoch: u64, number: u64, is_continued: bool },
    /// The response to `Effects`, with the keys whose full values the receiver needs.
    EffectsApplied { missing_keys: Vec<DatabaseKey> },
    /// Ends a batch. After the full sync, it has the offset up to which the receiver has every change.
    Commit(Option<u64>),
    /// Requests that a migration's target wait for its own replicas. If `is_last`, no more keys follow.
    #[serde(rename = "Settle")]
    WaitForReplicas { is_last: bool },
    /// False if the wait timed out.
    #[serde(rename = "Settled")]
    ReplicasSynced(bool),
    #[serde(rename = "Done")]
    Ack,
}

impl Message {
    /// Returns the bytes of a frame that precede a payload of `payload_length` bytes.
    pub fn encode_frame_header(&self, payload_length: usize) -> Vec<u8> {
        let message_json = serde_json::to_vec(self).expect("a message has only serializable fields");
        let section_lengths =
            [message_json.len(), payload_length].map(|length| (length as u32).to_be_bytes());
        [section_lengths.as_flattened(), &message_json].concat()
    }
}
