//! Tests of an in-process server over loopback sockets. Replies are parsed by an independent decoder.

mod blocking;
mod buffers;
mod busy;
mod embedded;
mod fairness;
mod http;
mod protocol;
