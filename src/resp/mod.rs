//! The Redis wire protocol: a request parser and a reply writer for RESP2 and RESP3.

mod args;
mod inline;
mod output;
mod parser;
mod reply;

pub use args::{Args, OwnedArgs};
pub use inline::split_arguments;
pub use output::{OutputBuffer, OutputCheckpoint, OutputLimitMode, StreamedValue};
pub use parser::{ParseOutcome, RequestBatch, RequestLimits, RequestParser};
pub use reply::{ReplyWriter, RespVersion};
