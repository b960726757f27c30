//! The arguments of one request, borrowed from the input buffer or owned.

use std::ops::Index;

/// The byte range of an argument within its request.
#[derive(Clone, Copy, Debug)]
pub(super) struct ArgumentSpan {
    pub start_offset: u32,
    pub end_offset: u32,
}

impl ArgumentSpan {
    /// Requests are limited to well under 4 GiB, so the offsets fit.
    #[inline]
    pub fn new(start: usize, end: usize) -> Self {
        Self { start_offset: start as u32, end_offset: end as u32 }
    }
}

/// The arguments of a request. Index 0 is the command name.
#[derive(Clone, Copy, Debug)]
pub struct Args<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) spans: &'a [ArgumentSpan],
}

impl<'a> Args<'a> {
    #[inline]
    pub fn len(self) -> usize {
        self.spans.len()
    }

    pub fn is_empty(self) -> bool {
        self.spans.is_empty()
    }

    /// Returns the argument at `index`. Unlike indexing, the result borrows from the buffer and can outlive `self`.
    #[inline]
    pub fn get_argument(self, index: usize) -> &'a [u8] {
        self.resolve_span(self.spans[index])
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<&'a [u8]> {
        self.spans.get(index).map(|&span| self.resolve_span(span))
    }

    /// Returns the arguments starting at `index`.
    #[inline]
    pub fn skip(self, index: usize) -> Self {
        Self { spans: &self.spans[index.min(self.len())..], ..self }
    }

    /// Returns the first `argument_count` arguments.
    pub fn take(self, argument_count: usize) -> Self {
        Self { spans: &self.spans[..argument_count.min(self.len())], ..self }
    }

    #[inline]
    pub fn iter(self) -> impl ExactSizeIterator<Item = &'a [u8]> + DoubleEndedIterator + Clone {
        self.spans.iter().map(move |&span| self.resolve_span(span))
    }

    /// Iterates over the arguments in pairs, ignoring an unpaired last one.
    pub fn iter_pairs(self) -> impl ExactSizeIterator<Item = (&'a [u8], &'a [u8])> + Clone {
        self.spans
            .as_chunks::<2>()
            .0
            .iter()
            .map(move |pair| (self.resolve_span(pair[0]), self.resolve_span(pair[1])))
    }

    /// Returns the number of bytes from the start of the first argument to the end of the last.
    #[inline]
    pub fn get_span_bytes(self) -> usize {
        match (self.spans.first(), self.spans.last()) {
            (Some(first_span), Some(last_span)) => (last_span.end_offset - first_span.start_offset) as usize,
            _ => 0,
        }
    }

    #[inline]
    fn resolve_span(self, span: ArgumentSpan) -> &'a [u8] {
        &self.bytes[span.start_offset as usize..span.end_offset as usize]
    }
}

impl Index<usize> for Args<'_> {
    type Output = [u8];

    #[inline]
    fn index(&self, index: usize) -> &[u8] {
        self.get_argument(index)
    }
}

/// A request that outlives its buffer, or that the server builds itself.
#[derive(Clone, Debug, Default)]
pub struct OwnedArgs {
    pub(super) bytes: Vec<u8>,
    pub(super) spans: Vec<ArgumentSpan>,
}

impl OwnedArgs {
    pub fn push(&mut self, argument: &[u8]) {
        let start_offset = self.bytes.len();
        self.bytes.extend_from_slice(argument);
        self.spans.push(ArgumentSpan::new(start_offset, self.bytes.len()));
    }

    /// Appends `suffix` to the last argument.
    pub fn extend_last_argument(&mut self, suffix: &[u8]) {
        self.bytes.extend_from_slice(suffix);
        if let Some(last_span) = self.spans.last_mut() {
            last_span.end_offset = self.bytes.len() as u32;
        }
    }

    pub fn reserve(&mut self, additional_bytes: usize) {
        self.bytes.reserve_exact(additional_bytes);
        crate::sys::process::prefault_buffer(&mut self.bytes);
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.spans.clear();
    }

    pub fn as_args(&self) -> Args<'_> {
        Args { bytes: &self.bytes, spans: &self.spans }
    }

    pub fn get_heap_bytes(&self) -> usize {
        self.bytes.capacity() + self.spans.capacity() * size_of::<ArgumentSpan>()
    }
}

impl From<Args<'_>> for OwnedArgs {
    fn from(args: Args<'_>) -> Self {
        let mut owned_args =
            Self { bytes: Vec::with_capacity(args.get_span_bytes()), spans: Vec::with_capacity(args.len()) };
        for argument in args.iter() {
            owned_args.push(argument);
        }
        owned_args
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for OwnedArgs {
    fn from_iter<I: IntoIterator<Item = T>>(arguments: I) -> Self {
        let mut owned_args = Self::default();
        for argument in arguments {
            owned_args.push(argument.as_ref());
        }
        owned_args
    }
}
