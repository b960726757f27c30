//! Command errors, with Redis's message texts. An error is a reply; it never closes the connection.

use std::borrow::Cow;

use crate::resp::Args;
use crate::store::{MAX_KEY_BYTES, StoreError};

pub type CommandResult<T = ()> = Result<T, CommandError>;

/// The maximum length of client input that an error message quotes.
const MAX_QUOTED_BYTES: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CommandError {
    #[error("ERR syntax error")]
    Syntax,
    #[error("ERR wrong number of arguments for '{0}' command")]
    WrongArity(&'static str),
    #[error("WRONGTYPE Operation against a key holding the wrong kind of value")]
    WrongType,
    #[error("ERR value is not an integer or out of range")]
    NotInteger,
    #[error("ERR value is not a valid float")]
    NotFloat,
    #[error("ERR increment or decrement would overflow")]
    Overflow,
    #[error("ERR no such key")]
    NoSuchKey,
    #[error("ERR invalid expire time in '{0}' command")]
    InvalidExpireTime(&'static str),
    #[error("ERR DB index is out of range")]
    NoSuchDatabase,
    #[error("ERR string exceeds maximum allowed size (proto-max-bulk-len)")]
    StringTooLong,
    #[error("ERR key is longer than {MAX_KEY_BYTES} bytes")]
    KeyTooLong,
    #[error(
        "ERR Can't execute '{0}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context"
    )]
    NotAllowedWhileSubscribed(&'static str),
    #[error("UNBLOCKED client unblocked via CLIENT UNBLOCK")]
    Unblocked,
    #[error(
        "BUSY Redis is busy running a script. You can only call {} KILL or SHUTDOWN NOSAVE.",
        if *.is_function { "FUNCTION" } else { "SCRIPT" }
    )]
    Busy { is_function: bool },
    #[error("NOAUTH Authentication required.")]
    NoAuth,
    #[error("WRONGPASS invalid username-password pair or user is disabled.")]
    WrongPassword,
    #[error("NOPERM {0}")]
    NoPermission(Box<str>),
    #[error(
        "DENIED Larder is in protected mode: it has no password, so it serves only clients on its own \
         host. Set a password with --requirepass or LARDER_REQUIREPASS. If every host that can reach it is trusted, \
         start it with --protected-mode no or LARDER_PROTECTED_MODE=no."
    )]
    ProtectedMode,
    #[error("ERR max number of clients reached")]
    TooManyClients,
    #[error(transparent)]
    Route(#[from] RouteError),
    #[error("OOM command not allowed when used memory > 'maxmemory'.")]
    OutOfMemory,
    #[error("OOM request is too large for 'maxmemory'.")]
    RequestTooLarge,
    #[error("OOM reply is too large for 'maxmemory'.")]
    ReplyTooLarge,
    #[error("OOM transaction is too large for 'maxmemory'.")]
    TransactionTooLarge,
    #[error("OOM values on disk are too large to use at once for 'maxmemory'.")]
    DiskValuesTooLarge,
    #[error("OOM temporary memory of the command is too large for 'maxmemory'.")]
    ScratchTooLarge,
    /// The handler has changed nothing yet. The dispatcher reserves this many bytes and runs it again.
    #[error("OOM command not allowed when used memory > 'maxmemory'.")]
    RetryWithMemory(usize),
    /// The message that follows the `ERR` code.
    #[error("ERR {0}")]
    Other(Cow<'static, str>),
    /// A message that starts with its own error code.
    #[error("{0}")]
    WithCode(Cow<'static, str>),
}

/// Why a cluster node does not serve a request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RouteError {
    #[error("MOVED {slot} {address}")]
    Moved { slot: u16, address: Box<str> },
    #[error("TRYAGAIN Slot {slot} is migrating")]
    Migrating { slot: u16 },
    #[error("CROSSSLOT Keys in request don't hash to the same slot")]
    CrossSlot,
    #[error("CLUSTERDOWN The cluster is down")]
    ClusterDown,
    #[error("READONLY You can't write against a read only replica.")]
    ReadOnlyReplica,
    #[error("ERR Script attempted to access a non local key in a cluster node")]
    NonLocalScriptKey,
}

impl CommandError {
    pub fn other(message: impl Into<Cow<'static, str>>) -> Self {
        Self::Other(message.into())
    }

    pub fn with_code(message: impl Into<Cow<'static, str>>) -> Self {
        Self::WithCode(message.into())
    }

    /// Returns the message without its leading error code, for protocols that have their own codes.
    pub fn format_message(&self) -> String {
        self.to_string().split_once(' ').map_or_default(|(_, message)| message.to_owned())
    }

    /// Returns an `EXECABORT` error with this error as its cause.
    pub fn to_exec_abort(&self) -> Self {
        let reason = self.to_string();
        let reason = reason.strip_prefix("ERR ").unwrap_or(&reason);
        Self::with_code(format!("EXECABORT Transaction discarded because of: {reason}"))
    }

    pub fn from_unknown_command(args: Args) -> Self {
        let mut quoted_arguments = String::new();
        for argument in args.skip(1).iter() {
            let Some(remaining_bytes @ 1..) = MAX_QUOTED_BYTES.checked_sub(quoted_arguments.len()) else {
                break;
            };
            quoted_arguments +=
                &format!("'{}' ", truncate_for_message(&argument[..argument.len().min(remaining_bytes)]));
        }
        Self::other(format!(
            "unknown command '{}', with args beginning with: {quoted_arguments}",
            truncate_for_message(&args[0])
        ))
    }

    /// Returns the error for a subcommand with too many arguments, where its arity cannot express the maximum.
    pub fn from_subcommand_syntax(args: Args) -> Self {
        let command = truncate_for_message(&args[0]).to_uppercase();
        let subcommand = truncate_for_message(&args[1]);
        Self::other(format!(
            "unknown subcommand or wrong number of arguments for '{subcommand}'. Try {command} HELP."
        ))
    }

    pub fn from_unknown_subcommand(args: Args) -> Self {
        let command = truncate_for_message(&args[0]).to_uppercase();
        let subcommand = truncate_for_message(&args[1]);
        Self::other(format!("unknown subcommand '{subcommand}'. Try {command} HELP."))
    }
}

impl From<StoreError> for CommandError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::WrongType => Self::WrongType,
            StoreError::KeyTooLong => Self::KeyTooLong,
            StoreError::StringTooLong => Self::StringTooLong,
            StoreError::RetryWithMemory(required_bytes) => Self::RetryWithMemory(required_bytes),
            StoreError::OutOfMemory => Self::OutOfMemory,
            StoreError::ScratchTooLarge => Self::ScratchTooLarge,
            StoreError::DiskRead(error_kind) => {
                Self::with_code(format!("IOERR cannot read the value from the disk tier: {error_kind}"))
            }
        }
    }
}

/// Returns at most `MAX_QUOTED_BYTES` of the client input `text`, as lossy UTF-8.
pub fn truncate_for_message(text: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&text[..text.len().min(MAX_QUOTED_BYTES)])
}
