//! Authenticated encryption of a node link that does not use TLS.
//!
//! A record is a big-endian `u32` length followed by that many bytes of AES-256-GCM ciphertext and tag. Each
//! direction of each link has its own key, and the nonce is the record's sequence number, so a record that is
//! modified, replayed, reordered or reflected fails authentication.

use std::io;

use bytes::Buf;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce};
use ring::hkdf::{HKDF_SHA256, Salt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::memory::KIB;

const MAX_PLAINTEXT_BYTES: usize = 64 * KIB;
const LENGTH_BYTES: usize = size_of::<u32>();

/// The state of one direction of a link.
pub struct RecordCipher {
    key: LessSafeKey,
    sequence_number: u64,
    /// The last record that was read. Its first `read_offset` bytes have been consumed.
    plaintext: Vec<u8>,
    read_offset: usize,
}

impl RecordCipher {
    /// `transcript` must be unique to the link and the direction.
    pub fn new(secret: &[u8], transcript: &[u8]) -> Self {
        let (master_key, info) = (Salt::new(HKDF_SHA256, b"larder node link").extract(secret), [transcript]);
        let key = master_key.expand(&info, &AES_256_GCM).expect("HKDF can derive 32 bytes");
        Self { key: LessSafeKey::new(key.into()), sequence_number: 0, plaintext: Vec::new(), read_offset: 0 }
    }

    pub async fn write_all(
        &mut self,
        stream: &mut (impl AsyncWrite + Unpin),
        mut plaintext: impl Buf,
    ) -> io::Result<()> {
        let mut record =
            Vec::with_capacity(LENGTH_BYTES + plaintext.remaining().min(MAX_PLAINTEXT_BYTES) + MAX_TAG_LEN);
        while plaintext.has_remaining() {
            let chunk_bytes = plaintext.remaining().min(MAX_PLAINTEXT_BYTES);
            record.clear();
            record.extend(((chunk_bytes + MAX_TAG_LEN) as u32).to_be_bytes());
            bytes::BufMut::put(&mut record, Buf::take(&mut plaintext, chunk_bytes));
            let nonce = self.generate_nonce();
            let tag = self.key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut record[LENGTH_BYTES..]);
            record.extend_from_slice(tag.expect("a record is below AES-GCM's length limit").as_ref());
            stream.write_all(&record).await?;
        }
        Ok(())
    }

    pub async fn read_exact(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        mut output: &mut [u8],
    ) -> io::Result<()> {
        while !output.is_empty() {
            if self.plaintext.is_empty() {
                self.read_record(stream).await?;
            }
            let copied_bytes = io::Write::write(&mut output, &self.plaintext[self.read_offset..])?;
            self.read_offset += copied_bytes;
            if self.read_offset == self.plaintext.len() {
                // An idle link retains no buffer.
                self.plaintext = Vec::new();
                self.read_offset = 0;
            }
        }
        Ok(())
    }

    async fn read_record(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        let record_bytes = stream.read_u32().await? as usize;
        if record_bytes > MAX_PLAINTEXT_BYTES + MAX_TAG_LEN {
            return Err(io::Error::other(format!("invalid record length {record_bytes} on a node link")));
        }
        let mut record = vec![0; record_bytes];
        stream.read_exact(&mut record).await?;
        let nonce = self.generate_nonce();
        if self.key.open_in_place(nonce, Aad::empty(), &mut record).is_err() {
            return Err(io::Error::other(format!(
                "record {} of a node link failed authentication",
                self.sequence_number
            )));
        }
        record.truncate(record_bytes - MAX_TAG_LEN);
        self.plaintext = record;
        Ok(())
    }

    fn generate_nonce(&mut self) -> Nonce {
        self.sequence_number += 1;
        let mut nonce = [0; NONCE_LEN];
        nonce[..8].copy_from_slice(&self.sequence_number.to_le_bytes());
        Nonce::assume_unique_for_key(nonce)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn encrypt_records(plaintext: &[u8]) -> Vec<u8> {
        let mut records = Vec::new();
        RecordCipher::new(b"secret", b"link").write_all(&mut records, plaintext).await.unwrap();
        records
    }

    async fn decrypt_records(
        transcript: &[u8],
        mut records: &[u8],
        plaintext_bytes: usize,
    ) -> io::Result<Vec<u8>> {
        let mut cipher = RecordCipher::new(b"secret", transcript);
        let mut output = vec![0; plaintext_bytes];
        for chunk in output.chunks_mut(1000) {
            cipher.read_exact(&mut records, chunk).await?;
        }
        Ok(output)
    }

    #[tokio::test]
    async fn data_of_several_records_round_trips_and_is_not_readable_on_the_wire() {
        let plaintext = b"cached value".repeat(20_000);
        let records = encrypt_records(&plaintext).await;
        assert_eq!(memchr::memmem::find(&records, b"cached value"), None);
        assert_eq!(decrypt_records(b"link", &records, plaintext.len()).await.unwrap(), plaintext);
    }

    #[tokio::test]
    async fn a_corrupt_duplicate_or_foreign_record_is_rejected() {
        let record = encrypt_records(b"value").await;
        for index in 0..record.len() {
            let mut corrupt_record = record.clone();
            corrupt_record[index] ^= 0x10;
            assert!(decrypt_records(b"link", &corrupt_record, 5).await.is_err(), "byte {index}");
        }
        assert!(decrypt_records(b"link", &record.repeat(2), 10).await.is_err());
        assert!(decrypt_records(b"other link", &record, 5).await.is_err());
    }
}
