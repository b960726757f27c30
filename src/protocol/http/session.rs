//! Dispatches HTTP requests as Redis commands, so that ACLs, memory limits and statistics apply equally.

use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use hyper::header::HeaderValue;

use super::error::HttpError;
use crate::command::{
    AclMode, ClientSession, CommandContext, CommandResult, RequestOrigin, ServerState, run_to_completion,
};
use crate::protocol::redis::get_worker_index;
use crate::resp::{Args, OwnedArgs};

pub struct HttpSession {
    pub session: ClientSession,
}

/// The credentials in an `Authorization` header.
pub struct HttpCredentials {
    pub username: Vec<u8>,
    password: Vec<u8>,
}

impl HttpCredentials {
    fn parse_user_password(user_password: &[u8]) -> Option<Self> {
        let colon_index = user_password.iter().position(|&byte| byte == b':')?;
        let username = if colon_index == 0 { b"default" } else { &user_password[..colon_index] };
        Some(Self { username: username.into(), password: user_password[colon_index + 1..].into() })
    }

    pub fn from_basic_header(header: &HeaderValue) -> Option<Self> {
        Self::parse_user_password(
            &STANDARD_PAD_INDIFFERENT.decode(strip_auth_scheme(header, "Basic ")?).ok()?,
        )
    }

    /// Parses a token as `user:password` if that user exists, or else as the default user's password.
    fn from_bearer_header(header: &HeaderValue, server: &ServerState) -> Option<Self> {
        let token = strip_auth_scheme(header, "Bearer ")?;
        let credentials = Self::parse_user_password(token).filter(|credentials| {
            token[0] != b':' && server.users.find_user(&credentials.username).is_some()
        });
        credentials.or(Some(Self { username: b"default".into(), password: token.into() }))
    }
}

fn strip_auth_scheme<'a>(header: &'a HeaderValue, scheme: &str) -> Option<&'a [u8]> {
    let (prefix, rest) = header.as_bytes().split_at_checked(scheme.len())?;
    prefix.eq_ignore_ascii_case(scheme.as_bytes()).then_some(rest.trim_ascii_start())
}

impl HttpSession {
    pub fn new(session: ClientSession) -> Self {
        Self { session }
    }

    pub fn get_server(&self) -> &Arc<ServerState> {
        &self.session.server
    }

    /// Authenticates each request separately, because a proxy can multiplex many users over one connection.
    pub async fn authenticate_request(
        &mut self,
        authorization: Option<&HeaderValue>,
    ) -> Result<(), HttpError> {
        let users = &self.session.server.users;
        let credentials = authorization.and_then(|header| {
            HttpCredentials::from_basic_header(header)
                .or_else(|| HttpCredentials::from_bearer_header(header, self.get_server()))
        });
        let user = match credentials {
            None if authorization.is_some() => {
                return Err(HttpError::unauthorized("the Authorization header is neither Basic nor Bearer"));
            }
            None => users.get_initial_user(),
            Some(HttpCredentials { username, password }) => {
                match users.authenticate_user(&username, &password) {
                    Some(user) => user,
                    // Running AUTH produces the error message and the ACL log entry.
                    None => {
                        let request = OwnedArgs::from_iter([&b"AUTH"[..], &username, &password]);
                        let handler = |context: &mut CommandContext| (context.command.handler)(context);
                        return Box::pin(self.run_with_handler(AclMode::Enforce, request.as_args(), handler))
                            .await;
                    }
                }
            }
        };
        if !Arc::ptr_eq(&user, self.session.user()) {
            self.session.set_user(user);
        }
        if self.session.is_authenticated() {
            Ok(())
        } else {
            Err(HttpError::unauthorized(
                "this server needs a password: send it as Basic or Bearer credentials",
            ))
        }
    }

    /// Runs `handler` with the ACL check, memory reservation and locks of `request`. It can run more than once.
    pub async fn run_with_handler<T: Send>(
        &mut self,
        acl_mode: AclMode,
        request: Args<'_>,
        mut handler: impl FnMut(&mut CommandContext) -> CommandResult<T> + Send,
    ) -> Result<T, HttpError> {
        let mut result = None;
        let mut handler = |context: &mut CommandContext| handler(context).map(|value| result = Some(value));
        run_to_completion(
            &mut self.session,
            get_worker_index(),
            request,
            RequestOrigin::Http(acl_mode),
            &mut handler,
        )
        .await?;
        Ok(result.expect("a successful dispatch has run the handler"))
    }
}
