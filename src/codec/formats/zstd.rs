//! Headerless Zstandard blocks and their dictionaries.
//!
//! Frame and block headers would add 1/8 to a small compressed record. The safe bindings can neither start a
//! headerless block from a prepared dictionary nor bound the tables' memory, so this module calls the C API.
#![allow(unsafe_code)]

use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use zstd::zstd_safe::zstd_sys as sys;

use crate::memory::KIB;

/// Covers the largest dictionary plus the largest value.
const WINDOW_LOG: u32 = 18;
/// Larger match tables gain under 1% on values that fit a block.
const MAX_TABLE_LOG: u32 = 15;
/// With this much spare capacity after the output, the decoder stays on its fast path until the end.
pub const DECODING_PADDING_BYTES: usize = 64;
/// The fixed overhead of a prepared dictionary, for encoding and decoding combined.
const ENTROPY_TABLE_BYTES: usize = 42 * KIB;
/// The maximum number of bytes that [`finalize_dictionary`] adds to the content.
pub const MAX_DICTIONARY_HEADER_BYTES: usize = 256;
/// The memory that [`finalize_dictionary`] allocates to build the entropy tables.
pub const ENTROPY_CONTEXT_BYTES: usize = 384 * KIB;

const LIBC_ALLOCATOR: sys::ZSTD_customMem =
    sys::ZSTD_customMem { customAlloc: None, customFree: None, opaque: null_mut() };
const BARE_BLOCK_PARAMETERS: sys::ZSTD_frameParameters =
    sys::ZSTD_frameParameters { contentSizeFlag: 0, checksumFlag: 0, noDictIDFlag: 1 };

/// Returns the strategy of level 3 with tables sized for `search_window_bytes`. The next higher strategy takes
/// twice the time and compresses about 4% better.
fn compute_parameters(search_window_bytes: usize) -> sys::ZSTD_compressionParameters {
    let table_log = search_window_bytes.next_power_of_two().ilog2().clamp(10, MAX_TABLE_LOG + 2) - 2;
    sys::ZSTD_compressionParameters {
        windowLog: WINDOW_LOG,
        hashLog: table_log,
        chainLog: table_log - 1,
        searchLog: 1,
        minMatch: 5,
        targetLength: 0,
        strategy: sys::ZSTD_strategy::ZSTD_dfast,
    }
}

/// Returns `code` as a size, or `None` if it is a Zstandard error code.
fn check_result_code(code: usize) -> Option<usize> {
    // SAFETY: `ZSTD_isError` only compares an integer.
    (unsafe { sys::ZSTD_isError(code) } == 0).then_some(code)
}

/// An owned pointer to a C library object, with its destructor.
struct ZstdHandle<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> usize);

// SAFETY: Zstandard objects have no thread affinity.
unsafe impl<T> Send for ZstdHandle<T> {}
// SAFETY: this module mutates contexts only through `&mut`, and never mutates dictionaries.
unsafe impl<T> Sync for ZstdHandle<T> {}

impl<T> Drop for ZstdHandle<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is the sole owner, and each constructor pairs the object with its matching destructor.
        unsafe { self.1(self.0.as_ptr()) };
    }
}

/// A dictionary prepared for encoding.
pub struct EncodingTables {
    tables: ZstdHandle<sys::ZSTD_CDict>,
    _dictionary: Arc<[u8]>,
}

impl EncodingTables {
    /// Prepares `dictionary`. The tables also index the value being encoded, so for long values
    /// `search_window_bytes` should exceed the dictionary's length.
    pub fn new(dictionary: Arc<[u8]>, search_window_bytes: usize) -> Option<Self> {
        // SAFETY: the tables point into `dictionary`, which is immutable and is dropped after them.
        let tables = unsafe {
            sys::ZSTD_createCDict_advanced(
                dictionary.as_ptr().cast(),
                dictionary.len(),
                sys::ZSTD_dictLoadMethod_e::ZSTD_dlm_byRef,
                sys::ZSTD_dictContentType_e::ZSTD_dct_fullDict,
                compute_parameters(dictionary.len().max(search_window_bytes)),
                LIBC_ALLOCATOR,
            )
        };
        Some(Self { tables: ZstdHandle(NonNull::new(tables)?, sys::ZSTD_freeCDict), _dictionary: dictionary })
    }

    /// Returns the size of the tables, excluding the dictionary, which [`DecodingTables::get_memory_bytes`] counts.
    pub fn get_memory_bytes(&self) -> usize {
        // SAFETY: the tables are alive.
        unsafe { sys::ZSTD_sizeof_CDict(self.tables.0.as_ptr()) }
    }
}

/// A dictionary prepared for decoding.
pub struct DecodingTables {
    tables: ZstdHandle<sys::ZSTD_DDict>,
    dictionary: Arc<[u8]>,
}

impl DecodingTables {
    pub fn new(dictionary: Arc<[u8]>) -> Option<Self> {
        // SAFETY: the tables point into `dictionary`, which is immutable and is dropped after them.
        let tables =
            unsafe { sys::ZSTD_createDDict_byReference(dictionary.as_ptr().cast(), dictionary.len()) };
        Some(Self { tables: ZstdHandle(NonNull::new(tables)?, sys::ZSTD_freeDDict), dictionary })
    }

    /// Returns the ID in the dictionary's header, or 0 if it has no header.
    pub fn get_dictionary_id(&self) -> u32 {
        // SAFETY: the tables are alive.
        unsafe { sys::ZSTD_getDictID_fromDDict(self.tables.0.as_ptr()) }
    }

    pub fn dictionary(&self) -> &[u8] {
        &self.dictionary
    }

    pub fn get_memory_bytes(&self) -> usize {
        // SAFETY: the tables are alive.
        self.dictionary.len() + unsafe { sys::ZSTD_sizeof_DDict(self.tables.0.as_ptr()) }
    }
}

pub struct ZstdEncoder(ZstdHandle<sys::ZSTD_CCtx>);

impl Default for ZstdEncoder {
    fn default() -> Self {
        // SAFETY: `ZSTD_createCCtx` has no preconditions.
        let context = unsafe { sys::ZSTD_createCCtx() };
        Self(ZstdHandle(
            NonNull::new(context).expect("failed to allocate a zstd compression context"),
            sys::ZSTD_freeCCtx,
        ))
    }
}

impl ZstdEncoder {
    /// Appends `raw_value` to `output` as one compressed block. Returns false if the block would not be smaller.
    pub fn encode_block(
        &mut self,
        raw_value: &[u8],
        dictionary: Option<&EncodingTables>,
        output: &mut Vec<u8>,
    ) -> bool {
        let context = self.0.0.as_ptr();
        let pledged_bytes = raw_value.len() as u64;
        output.reserve(raw_value.len());
        let spare_capacity = output.spare_capacity_mut();
        // SAFETY: `ZSTD_compressBegin_*` clears the context's previous pointers, the dictionary outlives the
        // call, and each buffer is passed with its own length.
        let written_bytes = unsafe {
            let begin_code = match dictionary {
                Some(EncodingTables { tables, .. }) => sys::ZSTD_compressBegin_usingCDict_advanced(
                    context,
                    tables.0.as_ptr(),
                    BARE_BLOCK_PARAMETERS,
                    pledged_bytes,
                ),
                None => {
                    let parameters = sys::ZSTD_parameters {
                        cParams: compute_parameters(4 * raw_value.len()),
                        fParams: BARE_BLOCK_PARAMETERS,
                    };
                    sys::ZSTD_compressBegin_advanced(context, null(), 0, parameters, pledged_bytes)
                }
            };
            let output_pointer = spare_capacity.as_mut_ptr().cast();
            let input_pointer = raw_value.as_ptr().cast();
            check_result_code(begin_code).and_then(|_| {
                check_result_code(sys::ZSTD_compressBlock(
                    context,
                    output_pointer,
                    spare_capacity.len(),
                    input_pointer,
                    raw_value.len(),
                ))
            })
        };
        let written_bytes = written_bytes.unwrap_or(0);
        // SAFETY: the library initialized `written_bytes` of the spare capacity.
        unsafe { output.set_len(output.len() + written_bytes) };
        written_bytes > 0
    }

    pub fn get_memory_bytes(&self) -> usize {
        // SAFETY: the context is alive.
        unsafe { sys::ZSTD_sizeof_CCtx(self.0.0.as_ptr()) }
    }
}

pub struct ZstdDecoder(ZstdHandle<sys::ZSTD_DCtx>);

impl Default for ZstdDecoder {
    fn default() -> Self {
        // SAFETY: `ZSTD_createDCtx` has no preconditions.
        let context = unsafe { sys::ZSTD_createDCtx() };
        Self(ZstdHandle(
            NonNull::new(context).expect("failed to allocate a zstd decompression context"),
            sys::ZSTD_freeDCtx,
        ))
    }
}

impl ZstdDecoder {
    /// Decompresses `block`, whose expected length is `raw_len`, and appends it to `output`. Returns false if it is
    /// corrupt; the library checks all bounds.
    pub fn decode_block(
        &mut self,
        block: &[u8],
        dictionary: Option<&DecodingTables>,
        raw_len: usize,
        output: &mut Vec<u8>,
    ) -> bool {
        let context = self.0.0.as_ptr();
        let tables = dictionary.map_or(null(), |dictionary| dictionary.tables.0.as_ptr());
        output.reserve(raw_len);
        let spare_capacity = output.spare_capacity_mut();
        let capacity = spare_capacity.len().min(raw_len + DECODING_PADDING_BYTES);
        let output_pointer = spare_capacity.as_mut_ptr().cast();
        // SAFETY: as in `ZstdEncoder::encode_block`; a null `tables` pointer means no dictionary.
        let written_bytes = unsafe {
            check_result_code(sys::ZSTD_decompressBegin_usingDDict(context, tables)).and_then(|_| {
                check_result_code(sys::ZSTD_decompressBlock(
                    context,
                    output_pointer,
                    capacity,
                    block.as_ptr().cast(),
                    block.len(),
                ))
            })
        };
        // SAFETY: the library initialized `written_bytes` of the spare capacity.
        unsafe { output.set_len(output.len() + written_bytes.unwrap_or(0)) };
        written_bytes.is_some()
    }

    pub fn get_memory_bytes(&self) -> usize {
        // SAFETY: the context is alive.
        unsafe { sys::ZSTD_sizeof_DCtx(self.0.0.as_ptr()) }
    }
}

/// Returns an upper bound on the memory of a dictionary of `dictionary_len` bytes with its [`EncodingTables`] and
/// [`DecodingTables`].
pub fn estimate_prepared_bytes(dictionary_len: usize, search_window_bytes: usize) -> usize {
    let parameters = compute_parameters(dictionary_len.max(search_window_bytes));
    dictionary_len + (4 << parameters.hashLog) + (4 << parameters.chainLog) + ENTROPY_TABLE_BYTES
}

/// Builds a dictionary of `content`, with entropy tables for `joined_samples`, which have `sample_lengths`.
/// The dictionary contains no string of the samples. Returns `None` if the library rejects the input.
pub fn finalize_dictionary(
    dictionary_id: u32,
    content: &[u8],
    joined_samples: &[u8],
    sample_lengths: &[usize],
) -> Option<Arc<[u8]>> {
    assert_eq!(
        sample_lengths.iter().sum::<usize>(),
        joined_samples.len(),
        "sample_lengths must sum to joined_samples.len()"
    );
    let mut dictionary = vec![0_u8; content.len() + MAX_DICTIONARY_HEADER_BYTES];
    // The level is used only to measure entropy: level 3 yields similar tables but uses three times the memory.
    let parameters = sys::ZDICT_params_t { compressionLevel: 2, notificationLevel: 0, dictID: dictionary_id };
    let sample_count = u32::try_from(sample_lengths.len()).ok()?;
    // SAFETY: each buffer is passed with its own length, and `sample_lengths` sum to `joined_samples.len()`.
    let dictionary_len = check_result_code(unsafe {
        sys::ZDICT_finalizeDictionary(
            dictionary.as_mut_ptr().cast(),
            dictionary.len(),
            content.as_ptr().cast(),
            content.len(),
            joined_samples.as_ptr().cast(),
            sample_lengths.as_ptr(),
            sample_count,
            parameters,
        )
    })?;
    Some(dictionary[..dictionary_len].into())
}
