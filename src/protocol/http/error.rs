//! HTTP errors: a status code and a JSON body that describes the cause.

use std::borrow::Cow;

use hyper::StatusCode;
use hyper::header::{HeaderName, HeaderValue, WWW_AUTHENTICATE};
use serde_json::json;

use super::{HttpResponse, body};
use crate::command::CommandError;

#[derive(Clone, Debug)]
pub struct HttpError {
    status: StatusCode,
    /// A stable, machine-readable identifier.
    code: &'static str,
    message: Cow<'static, str>,
    header: Option<Box<(HeaderName, HeaderValue)>>,
}

impl HttpError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<Cow<'static, str>>) -> Self {
        Self { status, code, message: message.into(), header: None }
    }

    pub fn with_header(self, name: HeaderName, value: HeaderValue) -> Self {
        Self { header: Some(Box::new((name, value))), ..self }
    }

    pub fn bad_request(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", message)
    }

    pub fn unauthorized(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "unauthorized", message).with_header(
            WWW_AUTHENTICATE,
            HeaderValue::from_static(r#"Basic realm="Larder", charset="UTF-8""#),
        )
    }

    pub fn forbidden(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }

    pub fn not_found(message: &'static str) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub fn precondition_failed() -> Self {
        let message = "the If-Match or If-None-Match precondition failed";
        Self::new(StatusCode::PRECONDITION_FAILED, "precondition_failed", message)
    }

    pub fn out_of_memory(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::INSUFFICIENT_STORAGE, "out_of_memory", message)
    }

    pub fn unavailable(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
    }

    pub fn into_response(self) -> HttpResponse {
        let mut response = body::build_json_response(&json!({ "error": self.code, "message": self.message }));
        *response.status_mut() = self.status;
        response.headers_mut().extend(self.header.map(|header| *header));
        response
    }
}

impl From<CommandError> for HttpError {
    fn from(error: CommandError) -> Self {
        let message = error.format_message();
        match error {
            CommandError::NoAuth | CommandError::WrongPassword => Self::unauthorized(message),
            CommandError::NoPermission(_) | CommandError::ProtectedMode => Self::forbidden(message),
            CommandError::WrongType => {
                Self::new(StatusCode::CONFLICT, "wrong_type", "the key holds a collection, not a string")
            }
            CommandError::OutOfMemory
            | CommandError::RetryWithMemory(_)
            | CommandError::RequestTooLarge
            | CommandError::ReplyTooLarge
            | CommandError::ScratchTooLarge
            | CommandError::TransactionTooLarge
            | CommandError::DiskValuesTooLarge => Self::out_of_memory(message),
            _ => Self::unavailable(message),
        }
    }
}
