//! Compression at rest: encodes a value as a self-describing *frame* and decodes it.
//!
//! All threads share one [`SharedCodecState`], and each worker has its own [`CodecContext`]. `formats` wraps the
//! compression libraries, and `dictionary` trains the dictionaries of `auto` mode. The store decides when a value
//! is compressed.

mod compressibility;
mod context;
mod dictionary;
mod dictionary_sync;
mod formats;
mod frame;
mod frame_set;
mod mode;
mod shared_state;
#[cfg(test)]
pub(crate) mod tests;
mod timer;

pub use context::{CodecContext, decompress_block};
pub use dictionary_sync::{ReceivedDictionaries, SentDictionaries};
pub use formats::gzip_join::{GzipJoiner, GzipPart};
pub use frame::{CorruptFrameError, MAX_RAW_BYTES, get_dictionary_mask, get_gzip_member, read_raw_len};
pub use frame_set::FrameSet;
pub use mode::CompressionMode;
pub use shared_state::SharedCodecState;
