//! `GET /keys`: describes any key of database 0 except a page variant, for the dashboard's key lookup.

use hyper::header::CONTENT_TYPE;
use serde_json::json;

use super::entry::HttpMetadata;
use super::error::HttpError;
use super::session::HttpSession;
use super::{HttpRequest, HttpResult, body, proxy};
use crate::command::{AclMode, CommandContext, CommandResult};
use crate::memory::KIB;
use crate::resp::OwnedArgs;
use crate::store::ValueType;

const PREVIEW_BYTES: usize = 4 * KIB;

pub fn parse_key_parameter(request: &HttpRequest) -> Result<String, HttpError> {
    let query_pairs: Vec<_> =
        form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes()).collect();
    match &query_pairs[..] {
        [(name, key)] if name == "key" => Ok(key.to_string()),
        _ => Err(HttpError::bad_request("the query must be key=KEY")),
    }
}

/// Returns a JSON description of the key in the query of `request`. Requires permission to GET the key.
pub async fn handle_inspect_key(http_session: &mut HttpSession, request: HttpRequest) -> HttpResult {
    let arguments = OwnedArgs::from_iter(["GET", &parse_key_parameter(&request)?]);
    let description =
        http_session.run_with_handler(AclMode::Enforce, arguments.as_args(), describe_key).await?;
    Ok(body::build_json_response(&description.ok_or(HttpError::not_found("key not found"))?))
}

fn describe_key(context: &mut CommandContext) -> CommandResult<Option<serde_json::Value>> {
    let key = context.get_key(1);
    if proxy::is_variant_key(key.bytes()) {
        return Ok(None);
    }
    // Inspection counts as neither a hit nor a miss.
    context.store.set_read_mode(false);
    let Some(key_info) = context.store.get_key_info(key) else { return Ok(None) };
    let mut description = json!({
        "type": key_info.value_type.as_str(),
        "ttl": key_info.expires_at_ms.map(|expires_at_ms| (expires_at_ms - context.store.get_time_ms()).div_ceil(1000)),
        "memory": if context.session.can_see_stored_sizes() { key_info.memory_bytes } else { key_info.uncompressed_memory_bytes },
    });
    if key_info.value_type != ValueType::String {
        return Ok(Some(description));
    }
    let metadata = context
        .store
        .get_string_info(key)?
        .and_then(|string_info| HttpMetadata::from_bytes(string_info.metadata))
        .unwrap_or_default();
    if let Some(content_type) = metadata.headers.get(CONTENT_TYPE) {
        description["content_type"] = String::from_utf8_lossy(content_type.as_bytes()).into();
    }
    if let Some(value) = context.store.get_string(key)? {
        let mut preview = Vec::new();
        value.visit_range(0..value.len().min(PREVIEW_BYTES), |chunk| preview.extend_from_slice(chunk));
        description["length"] = value.len().into();
        description["start"] = String::from_utf8_lossy(&preview).into();
    }
    Ok(Some(description))
}
