//! The snapshot file format: a signature, a version, and chunks. See `docs/snapshot-format.md`.

use std::io::{self, ErrorKind, Read, Write};

use crate::store::serialization::{CorruptDataError, chunk};

const FILE_SIGNATURE: [u8; 8] = *b"LARDER\r\n";
pub const FORMAT_VERSION: u32 = 2;

/// The reason that a snapshot cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("invalid snapshot signature")]
    InvalidSignature,
    #[error("unsupported snapshot format version {0}; this build reads versions 1 to {FORMAT_VERSION}")]
    UnsupportedVersion(u32),
    #[error("snapshot is truncated")]
    Truncated,
    #[error("snapshot is corrupt: {0}")]
    Corrupt(#[from] CorruptDataError),
    #[error("cannot read snapshot: {0}")]
    Io(io::Error),
    #[error(
        "{0} keys that 'maxmemory-policy' protects do not fit in 'maxmemory'. Raise 'maxmemory', or set the policy \
         to allkeys-lru to load only the keys that fit"
    )]
    MemoryLimitExceeded(u64),
}

impl From<io::Error> for SnapshotError {
    fn from(error: io::Error) -> Self {
        if error.kind() == ErrorKind::UnexpectedEof { Self::Truncated } else { Self::Io(error) }
    }
}

/// The content of the first chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SnapshotHeader {
    pub created_at_unix_ms: u64,
    /// The generation of the disk tier that the snapshot's stubs refer to, or 0.
    pub tier_generation_id: u64,
}

pub struct SnapshotWriter<W> {
    output: W,
    /// Covers the headers of all chunks, to detect a missing, duplicated or reordered chunk.
    header_checksum: crc32fast::Hasher,
}

impl<W: Write> SnapshotWriter<W> {
    pub fn new(
        mut output: W,
        SnapshotHeader { created_at_unix_ms, tier_generation_id }: SnapshotHeader,
    ) -> io::Result<Self> {
        output.write_all(&[&FILE_SIGNATURE[..], &FORMAT_VERSION.to_le_bytes()].concat())?;
        let mut writer = Self { output, header_checksum: crc32fast::Hasher::new() };
        writer.write_chunk(&chunk::encode_chunk(
            [created_at_unix_ms, tier_generation_id].map(u64::to_le_bytes).as_flattened(),
        ))?;
        Ok(writer)
    }

    pub fn write_chunk(&mut self, chunk: &[u8]) -> io::Result<()> {
        self.header_checksum.update(&chunk[..chunk::HEADER_BYTES]);
        self.output.write_all(chunk)
    }

    pub fn write_trailer(mut self) -> io::Result<W> {
        self.write_chunk(&chunk::encode_chunk(&[]))?;
        self.output.write_all(&self.header_checksum.finalize().to_le_bytes())?;
        Ok(self.output)
    }
}

pub struct SnapshotReader<R> {
    source: R,
    header_checksum: crc32fast::Hasher,
    chunk: Vec<u8>,
    pub header: SnapshotHeader,
}

impl<R: Read> SnapshotReader<R> {
    pub fn from_source(source: R) -> Result<Self, SnapshotError> {
        let mut reader = Self {
            source,
            header_checksum: crc32fast::Hasher::new(),
            chunk: Vec::new(),
            header: SnapshotHeader::default(),
        };
        if reader.read_array()? != FILE_SIGNATURE {
            return Err(SnapshotError::InvalidSignature);
        }
        let version = u32::from_le_bytes(reader.read_array()?);
        if !(1..=FORMAT_VERSION).contains(&version) {
            return Err(SnapshotError::UnsupportedVersion(version));
        }
        let content = chunk::verify_chunk(reader.read_next_chunk()?.ok_or(CorruptDataError::Malformed)?)?;
        let (&[created_at_bytes, generation_id_bytes], []) = content.as_chunks() else {
            return Err(CorruptDataError::Malformed.into());
        };
        reader.header = SnapshotHeader {
            created_at_unix_ms: u64::from_le_bytes(created_at_bytes),
            tier_generation_id: u64::from_le_bytes(generation_id_bytes),
        };
        Ok(reader)
    }

    /// Returns the next chunk, which the caller must verify, or `None` after a valid trailer.
    pub fn read_next_chunk(&mut self) -> Result<Option<&[u8]>, SnapshotError> {
        let header = self.read_array()?;
        self.header_checksum.update(&header);
        self.chunk.resize(chunk::parse_length(&header)?, 0);
        self.chunk[..chunk::HEADER_BYTES].copy_from_slice(&header);
        self.source.read_exact(&mut self.chunk[chunk::HEADER_BYTES..])?;
        if self.chunk.len() > chunk::HEADER_BYTES {
            return Ok(Some(&self.chunk));
        }
        let is_complete = u32::from_le_bytes(self.read_array()?) == self.header_checksum.clone().finalize()
            && self.source.read(&mut [0])? == 0;
        if is_complete { Ok(None) } else { Err(CorruptDataError::ChecksumMismatch.into()) }
    }

    fn read_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes).map(|()| bytes)
    }
}
