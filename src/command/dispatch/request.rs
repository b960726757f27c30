//! The input of the dispatcher's stages.

use std::time::Duration;

use crate::command::spec::CommandSpec;
use crate::command::suspension::SuspendedCommand;
use crate::resp::Args;

/// Whether the ACL rules of the session's user apply to a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AclMode {
    Enforce,
    /// For requests that the server makes on its own behalf, such as storing a proxied page.
    Bypass,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RequestOrigin {
    /// A RESP client, directly or through a transaction or a script.
    Resp,
    Http(AclMode),
    /// This node's primary. The request is not validated, authorized, routed or instrumented.
    Replication,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub command: &'static CommandSpec,
    pub args: Args<'a>,
    pub origin: RequestOrigin,
    /// The suspension that has just ended, or `None` for a new request.
    pub resumed_from: Option<&'a SuspendedCommand>,
}

impl<'a> Request<'a> {
    #[inline(always)]
    pub fn new(command: &'static CommandSpec, args: Args<'a>, origin: RequestOrigin) -> Self {
        Self { command, args, origin, resumed_from: None }
    }

    pub(super) fn from_suspended(suspended: &'a SuspendedCommand, origin: RequestOrigin) -> Self {
        Self {
            command: suspended.command,
            args: suspended.args.as_args(),
            origin,
            resumed_from: Some(suspended),
        }
    }

    /// Returns how long the command ran before it was suspended, or `None` if it has not started.
    pub fn get_execution_time(&self) -> Option<Duration> {
        self.resumed_from?.execution_time
    }
}
