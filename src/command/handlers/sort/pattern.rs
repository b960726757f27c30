//! The BY and GET patterns of SORT, which map each element to a value.

use std::borrow::Cow;
use std::sync::Arc;

use memchr::{memchr, memmem};

use crate::command::handlers::prelude::*;
use crate::command::handlers::string::ignore_wrong_type;
use crate::store::StringRef;
use crate::store::types::{Hash, StoredEntry};

pub enum SortPattern<'a> {
    /// `#`: the element itself.
    Element,
    /// A pattern without `*`.
    NoWildcard,
    /// The element replaces the first `*`. A following `->field` selects a hash field.
    Key { prefix: &'a [u8], suffix: &'a [u8], field: Option<&'a [u8]> },
}

impl<'a> SortPattern<'a> {
    pub fn parse(pattern: &'a [u8]) -> Self {
        let Some(wildcard_index) = memchr(b'*', pattern) else {
            return if pattern == b"#" { Self::Element } else { Self::NoWildcard };
        };
        let after_wildcard = &pattern[wildcard_index + 1..];
        let arrow_index =
            memmem::find(after_wildcard, b"->").filter(|arrow_index| arrow_index + 2 < after_wildcard.len());
        let suffix = &after_wildcard[..arrow_index.unwrap_or(after_wildcard.len())];
        let field = arrow_index.map(|arrow_index| &after_wildcard[arrow_index + 2..]);
        Self::Key { prefix: &pattern[..wildcard_index], suffix, field }
    }

    /// Returns the value for `element`, or `None` if its key is missing or has the wrong type. The key name
    /// is built in `key_buffer`.
    pub fn look_up_value<'e>(
        &self,
        context: &mut CommandContext,
        element: &'e [u8],
        key_buffer: &mut Vec<u8>,
    ) -> CommandResult<Option<Cow<'e, [u8]>>> {
        let Self::Key { prefix, suffix, field } = *self else {
            return Ok(matches!(self, Self::Element).then_some(element.into()));
        };
        let key = build_key(context, [prefix, element, suffix], key_buffer);
        if let Some(field) = field {
            let hash = ignore_wrong_type(context.store.get_collection::<Hash>(key))?;
            return Ok(hash.and_then(|hash| Some(hash.get(field)?.into_owned().into())));
        }
        match ignore_wrong_type(context.store.get_string(key))?.flatten() {
            Some(StringRef::Slice(bytes)) => Ok(Some(bytes.to_vec().into())),
            Some(StringRef::Blob(blob)) => {
                let blob = Arc::clone(blob);
                context.store.check_reservation(blob.len())?;
                Ok(Some(StringRef::Blob(&blob).to_contiguous().into_owned().into()))
            }
            None => Ok(None),
        }
    }

    /// Returns the length of the value for `element` without copying it, or 0 if there is none.
    pub fn look_up_len(
        &self,
        context: &mut CommandContext,
        element: &[u8],
        key_buffer: &mut Vec<u8>,
    ) -> usize {
        let Self::Key { prefix, suffix, field } = *self else {
            return if matches!(self, Self::Element) { element.len() } else { 0 };
        };
        let key = build_key(context, [prefix, element, suffix], key_buffer);
        let value_len = match field {
            Some(field) => context
                .store
                .get_collection::<Hash>(key)
                .map(|hash| hash.get_stored_value(field).map_or(0, StoredEntry::len)),
            None => context.store.get_string_len(key),
        };
        value_len.unwrap_or(0)
    }
}

fn build_key<'k>(context: &CommandContext, parts: [&[u8]; 3], key_buffer: &'k mut Vec<u8>) -> HashedKey<'k> {
    key_buffer.clear();
    for part in parts {
        key_buffer.extend_from_slice(part);
    }
    context.store.hash_key(context.session.database, key_buffer)
}
