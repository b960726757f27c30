//! Edits streams, whose groups can change without the key counting as modified.

use super::StoreGuard;
use crate::store::StoreError;
use crate::store::changes::KeyChange;
use crate::store::raw::HashedKey;
use crate::store::types::stream::Stream;

impl StoreGuard<'_> {
    /// Like [`edit_collection`](Self::edit_collection), but `edit` returns how its change is reported: as
    /// [`KeyChange::Updated`] or [`KeyChange::StreamStateUpdated`].
    #[inline]
    pub fn edit_stream<T, E: From<StoreError>>(
        &mut self,
        key: HashedKey,
        edit: impl FnOnce(&mut Stream) -> Result<(T, Option<KeyChange>), E>,
    ) -> Result<T, E> {
        self.writer.is_update_deferred = true;
        let outcome = self.edit_collection::<Stream, _, E>(key, |stream| {
            let was_present = stream.exists();
            let (result, change) = edit(stream)?;
            Ok(((result, change.filter(|_| was_present)), change.is_some()))
        });
        self.writer.is_update_deferred = false;
        let (result, update) = outcome?;
        if let Some(update) = update {
            self.writer.notify_listener(key, update);
        }
        Ok(result)
    }
}
