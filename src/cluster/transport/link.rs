//! A connection between two nodes, mutually authenticated with `cluster-secret`.
//!
//! A frame is two big-endian `u32` lengths, a [`Message`] as JSON, and a binary payload.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use ring::hmac;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::cipher::RecordCipher;
use super::dial::{Dialer, DuplexStream};
use super::message::{Message, PROTOCOL_VERSION};
use crate::cluster::state::generate_random_bytes;
use crate::cluster::topology::{ClusterNode, NodeId};
use crate::memory::{KIB, MIB, MemoryCategory};
use crate::store::{MemoryPurpose, Store, reserve_memory};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
/// Applies to sending a frame, and to waiting for a response.
const IO_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKE_FRAME_BYTES: usize = KIB;
const MAX_FRAME_BYTES: usize = 1024 * MIB;
/// Memory is reclaimed before receiving a larger payload.
const MAX_UNRESERVED_PAYLOAD_BYTES: usize = 512 * KIB;

/// Opens and accepts links.
#[derive(Clone)]
pub struct ClusterBus {
    pub dialer: Dialer,
    pub store: Arc<Store>,
}

impl ClusterBus {
    /// Fails with [`PermissionDenied`](io::ErrorKind::PermissionDenied) if `peer` has a different secret,
    /// and with [`Unsupported`](io::ErrorKind::Unsupported) if it has a different protocol version.
    pub async fn connect(&self, own_id: &str, peer: &ClusterNode) -> io::Result<Link> {
        let handshake = async {
            let stream = self.dialer.open_connection(&peer.bus, self.dialer.0.tls_cluster).await?;
            self.perform_handshake(stream, own_id, true).await
        };
        let link = timeout(HANDSHAKE_TIMEOUT, handshake).await??;
        if link.peer_id == peer.id {
            Ok(link)
        } else {
            Err(io::Error::other(format!(
                "expected node {} at {}, found node {}",
                peer.id, peer.bus, link.peer_id
            )))
        }
    }

    pub async fn accept(
        &self,
        own_id: &str,
        stream: TcpStream,
        tls_acceptor: Option<TlsAcceptor>,
    ) -> io::Result<Link> {
        stream.set_nodelay(true)?;
        let handshake = async {
            match tls_acceptor {
                Some(tls_acceptor) => {
                    self.perform_handshake(Box::new(tls_acceptor.accept(stream).await?), own_id, false).await
                }
                None => self.perform_handshake(Box::new(stream), own_id, false).await,
            }
        };
        timeout(HANDSHAKE_TIMEOUT, handshake).await?
    }

    /// The initiator sends its proof first, so an unauthenticated client gets no HMAC to guess the secret from.
    async fn perform_handshake(
        &self,
        stream: Box<dyn DuplexStream>,
        own_id: &str,
        is_initiator: bool,
    ) -> io::Result<Link> {
        let mut link = Link {
            stream: BufReader::new(stream),
            send_cipher: None,
            receive_cipher: None,
            peer_id: NodeId::new(),
            max_frame_bytes: MAX_HANDSHAKE_FRAME_BYTES,
            store: Arc::clone(&self.store),
        };
        let own_challenge = generate_random_bytes();
        let hello = Message::Hello { id: own_id.into(), challenge: own_challenge, version: PROTOCOL_VERSION };
        let (peer_id, peer_challenge) = match link.send_request(&hello).await? {
            Message::Hello { id, challenge, version: PROTOCOL_VERSION } => (id, challenge),
            Message::Hello { version, .. } => {
                let release_suffix = if version == 0 { " (Larder 0.1.0)" } else { "" };
                let message = format!(
                    "the other node uses link protocol version {version}{release_suffix} and this node version \
                     {PROTOCOL_VERSION}; stop all old nodes first, or set a different cluster-name on the new nodes"
                );
                return Err(io::Error::new(io::ErrorKind::Unsupported, message));
            }
            other => return Err(link.reject_message(&other)),
        };
        let config = &self.dialer.0;
        let secret = config.cluster_secret.as_ref().map_or("", |secret| secret.expose_secret()).as_bytes();
        let hmac_key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let own_transcript =
            [&[u8::from(is_initiator)], &own_challenge[..], &peer_challenge, own_id.as_bytes()].concat();
        let peer_transcript =
            [&[u8::from(!is_initiator)], &peer_challenge[..], &own_challenge, peer_id.as_bytes()].concat();
        let own_proof = hmac::sign(&hmac_key, &own_transcript);
        if is_initiator {
            link.send_message(&Message::Proof, own_proof.as_ref()).await?;
        }
        let (_, peer_proof) = link.receive_message().await?;
        if hmac::verify(&hmac_key, &peer_transcript, &peer_proof).is_err() {
            if !is_initiator {
                link.send_message(&Message::AuthFailed, &[]).await?;
            }
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "the two nodes differ in cluster-secret",
            ));
        }
        if !is_initiator {
            link.send_message(&Message::Proof, own_proof.as_ref()).await?;
        }
        if !config.tls_cluster {
            link.send_cipher = Some(RecordCipher::new(secret, &own_transcript));
            link.receive_cipher = Some(RecordCipher::new(secret, &peer_transcript));
        }
        Ok(Link { peer_id, max_frame_bytes: MAX_FRAME_BYTES, ..link })
    }
}

pub struct Link {
    stream: BufReader<Box<dyn DuplexStream>>,
    /// Both are `None` during the handshake, and over TLS.
    send_cipher: Option<RecordCipher>,
    receive_cipher: Option<RecordCipher>,
    pub peer_id: NodeId,
    max_frame_bytes: usize,
    store: Arc<Store>,
}

impl Link {
    /// Returns the error for a `message` that the protocol does not allow at this point.
    pub fn reject_message(&self, message: &Message) -> io::Error {
        let debug_text = format!("{message:?}");
        let variant_name = debug_text.split([' ', '(']).next().unwrap_or_default();
        io::Error::other(format!("unexpected message {variant_name} from node {}", self.peer_id))
    }

    pub async fn send_message(&mut self, message: &Message, payload: &[u8]) -> io::Result<()> {
        self.send_frames(Buf::chain(&message.encode_frame_header(payload.len())[..], payload)).await
    }

    pub async fn send_frames(&mut self, mut frames: impl Buf) -> io::Result<()> {
        let write_future = async {
            match &mut self.send_cipher {
                Some(cipher) => cipher.write_all(&mut self.stream, frames).await?,
                None => self.stream.write_all_buf(&mut frames).await?,
            }
            self.stream.flush().await
        };
        timeout(IO_TIMEOUT, write_future).await?
    }

    pub async fn receive_message(&mut self) -> io::Result<(Message, Bytes)> {
        let mut section_lengths = [[0; 4]; 2];
        self.read_exact(section_lengths.as_flattened_mut()).await?;
        let section_lengths = section_lengths.map(|bytes| u32::from_be_bytes(bytes) as usize);
        let frame_bytes = section_lengths[0] + section_lengths[1];
        if frame_bytes > self.max_frame_bytes {
            return Err(io::Error::other(format!(
                "frame of {frame_bytes} bytes exceeds the limit of {}",
                self.max_frame_bytes
            )));
        }
        if section_lengths[1] > MAX_UNRESERVED_PAYLOAD_BYTES
            && reserve_memory(
                &mut self.store.lock_background_context(),
                section_lengths[1],
                MemoryPurpose::Temporary,
            )
            .is_err()
        {
            return Err(io::Error::other(format!(
                "cannot allocate {} bytes for a message from node {}",
                section_lengths[1], self.peer_id
            )));
        }
        let charge = self.store.budget.charge_bytes(MemoryCategory::Transient, section_lengths[1]);
        let [mut message_json, mut payload] = section_lengths.map(|length| vec![0; length]);
        self.read_exact(&mut message_json).await?;
        self.read_exact(&mut payload).await?;
        drop(charge);
        Ok((serde_json::from_slice(&message_json)?, self.store.budget.track_client_buffer(payload)))
    }

    async fn read_exact(&mut self, output: &mut [u8]) -> io::Result<()> {
        match &mut self.receive_cipher {
            Some(cipher) => cipher.read_exact(&mut self.stream, output).await,
            None => self.stream.read_exact(output).await.map(drop),
        }
    }

    pub async fn send_request(&mut self, message: &Message) -> io::Result<Message> {
        Ok(self.exchange_frames(message, &[]).await?.0)
    }

    pub async fn exchange_frames(
        &mut self,
        message: &Message,
        payload: &[u8],
    ) -> io::Result<(Message, Bytes)> {
        self.send_message(message, payload).await?;
        timeout(IO_TIMEOUT, self.receive_message()).await?
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::testing::TestClient;

    #[tokio::test]
    async fn a_hello_of_another_protocol_version_is_rejected() {
        let config = Arc::new(crate::config::Config::default());
        let bus = ClusterBus {
            dialer: Dialer(config),
            store: Arc::clone(&TestClient::with_settings(&[]).server.store),
        };
        for (version_field, expected) in
            [("", "version 0 (Larder 0.1.0) and"), (r#","version":99"#, "version 99 and")]
        {
            let hello = format!(r#"{{"Hello":{{"id":"peer","challenge":{:?}{version_field}}}}}"#, [0; 16]);
            let (local_stream, mut remote_stream) = tokio::io::duplex(KIB);
            remote_stream.write_u64((hello.len() as u64) << 32).await.unwrap();
            remote_stream.write_all(hello.as_bytes()).await.unwrap();
            let error = bus.perform_handshake(Box::new(local_stream), "own", true).await.err().unwrap();
            assert_eq!(error.kind(), io::ErrorKind::Unsupported);
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
