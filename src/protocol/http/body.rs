//! Response bodies and response constructors.

use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderMap, HeaderValue};
use tokio::time::{Instant, Sleep, sleep};

use super::HttpResponse;
use crate::memory::ValueHandle;
use crate::store::{BLOB_BLOCK_BYTES, Blob, GzipStream};

pub enum ResponseBody {
    Bytes(Bytes),
    /// Shared with the store, and read one block at a time as the client receives it.
    Blob(Arc<Blob>, Range<usize>),
    Gzip(Box<GzipStream>),
    ProxiedBody(Box<ProxiedBody>),
}

/// A body that is streamed from an origin or another node.
pub struct ProxiedBody {
    /// The bytes that were read before the response was found to be uncacheable.
    buffered_prefix: Bytes,
    upstream: Incoming,
    idle_timeout: Duration,
    idle_timer: Pin<Box<Sleep>>,
}

impl ResponseBody {
    pub const EMPTY: Self = Self::Bytes(Bytes::new());

    pub fn from_upstream(buffered_prefix: Bytes, upstream: Incoming, idle_timeout: Duration) -> Self {
        Self::ProxiedBody(Box::new(ProxiedBody {
            buffered_prefix,
            upstream,
            idle_timeout,
            idle_timer: Box::pin(sleep(idle_timeout)),
        }))
    }

    /// Returns the memory that the body retains while it is sent, and the stored value that it shares in addition.
    pub fn get_retained_memory(&self) -> (usize, Option<ValueHandle>) {
        match self {
            Self::Bytes(bytes) => (bytes.len(), None),
            Self::Blob(blob, _) => {
                (if blob.is_compressed() { BLOB_BLOCK_BYTES } else { 0 }, Some(blob.create_handle()))
            }
            Self::Gzip(stream) => (BLOB_BLOCK_BYTES, Some(stream.get_blob().create_handle())),
            Self::ProxiedBody(proxied_body) => (proxied_body.buffered_prefix.len(), None),
        }
    }

    /// Returns `range` of a stored body. Panics for a gzip or proxied body.
    pub fn slice_range(self, range: Range<usize>) -> Self {
        match self {
            Self::Bytes(bytes) => Self::Bytes(bytes.slice(range)),
            Self::Blob(blob, blob_range) => {
                Self::Blob(blob, blob_range.start + range.start..blob_range.start + range.end)
            }
            Self::Gzip(_) | Self::ProxiedBody(_) => {
                unreachable!("ranges apply only to uncompressed stored bodies")
            }
        }
    }
}

impl hyper::body::Body for ResponseBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.is_end_stream() {
            return Poll::Ready(None);
        }
        let bytes = match self.get_mut() {
            Self::Bytes(bytes) => std::mem::take(bytes),
            Self::Blob(blob, unread_range) => {
                let chunk = blob.read_slice(unread_range.clone());
                unread_range.start += chunk.len();
                chunk
            }
            Self::Gzip(stream) => stream.next().unwrap_or_default(),
            Self::ProxiedBody(proxied_body) if proxied_body.buffered_prefix.is_empty() => {
                return proxied_body.poll_upstream(cx);
            }
            Self::ProxiedBody(proxied_body) => std::mem::take(&mut proxied_body.buffered_prefix),
        };
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }

    fn is_end_stream(&self) -> bool {
        self.size_hint().exact() == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        let body_length = match self {
            Self::Bytes(bytes) => Some(bytes.len() as u64),
            Self::Blob(_, unread_range) => Some(unread_range.len() as u64),
            Self::Gzip(stream) => Some(stream.remaining_bytes() as u64),
            Self::ProxiedBody(proxied_body) => proxied_body
                .upstream
                .size_hint()
                .exact()
                .map(|remaining_bytes| remaining_bytes + proxied_body.buffered_prefix.len() as u64),
        };
        body_length.map(SizeHint::with_exact).unwrap_or_default()
    }
}

impl ProxiedBody {
    fn poll_upstream(&mut self, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Poll::Ready(frame) = hyper::body::Body::poll_frame(Pin::new(&mut self.upstream), cx) else {
            return self.idle_timer.as_mut().poll(cx).map(|()| Some(Err(io::ErrorKind::TimedOut.into())));
        };
        self.idle_timer.as_mut().reset(Instant::now() + self.idle_timeout);
        Poll::Ready(frame.map(|frame| frame.map_err(io::Error::other)))
    }
}

pub fn build_response(status: StatusCode, headers: HeaderMap, body: ResponseBody) -> HttpResponse {
    let mut response = HttpResponse::new(body);
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}

pub fn build_empty_response(status: StatusCode) -> HttpResponse {
    build_response(status, HeaderMap::new(), ResponseBody::EMPTY)
}

/// Builds a response with `Cache-Control: no-store`, for server-generated content.
pub fn build_uncached_response(content_type: &'static str, bytes: impl Into<Bytes>) -> HttpResponse {
    let mut response = HttpResponse::new(ResponseBody::Bytes(bytes.into()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub fn build_json_response(value: &serde_json::Value) -> HttpResponse {
    build_uncached_response("application/json", format!("{value}\n"))
}
