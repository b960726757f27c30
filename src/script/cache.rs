//! A size-bounded LRU cache of compiled scripts, keyed by digest.
//!
//! A client that generates a new source for each EVAL must not evict the scripts that others added with
//! SCRIPT LOAD, so each origin has its own LRU list, and EVAL scripts are evicted first.

use lru::LruCache;

use super::lua::RegistryRef;
use super::{ScriptDigest, ScriptFlags};

const MAX_EVAL_SCRIPTS: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ScriptOrigin {
    Eval,
    Load,
}

pub struct CompiledScript {
    pub function: RegistryRef,
    pub flags: Option<ScriptFlags>,
    pub estimated_bytes: usize,
}

pub struct ScriptCache {
    eval_scripts: LruCache<ScriptDigest, CompiledScript, ahash::RandomState>,
    loaded_scripts: LruCache<ScriptDigest, CompiledScript, ahash::RandomState>,
    used_bytes: usize,
}

impl ScriptCache {
    /// The cache's overhead per script, outside the Lua heap.
    pub const ENTRY_BYTES: usize = 128;

    pub fn new() -> Self {
        let create_lru = || LruCache::unbounded_with_hasher(ahash::RandomState::new());
        Self { eval_scripts: create_lru(), loaded_scripts: create_lru(), used_bytes: 0 }
    }

    pub fn len(&self) -> usize {
        self.eval_scripts.len() + self.loaded_scripts.len()
    }

    pub fn contains(&self, digest: &ScriptDigest) -> bool {
        self.loaded_scripts.contains(digest) || self.eval_scripts.contains(digest)
    }

    /// Returns the script with `digest`, and marks it as most recently used.
    pub fn get(&mut self, digest: &ScriptDigest) -> Option<&CompiledScript> {
        self.loaded_scripts.get(digest).or_else(|| self.eval_scripts.get(digest))
    }

    /// Inserts `script`. The cache must not already contain `digest`.
    pub fn insert(&mut self, digest: ScriptDigest, script: CompiledScript, origin: ScriptOrigin) {
        self.used_bytes += script.estimated_bytes;
        let scripts = match origin {
            ScriptOrigin::Load => &mut self.loaded_scripts,
            ScriptOrigin::Eval => &mut self.eval_scripts,
        };
        scripts.put(digest, script);
    }

    pub fn mark_loaded(&mut self, digest: ScriptDigest) {
        if let Some(script) = self.eval_scripts.pop(&digest) {
            self.loaded_scripts.put(digest, script);
        }
    }

    /// Removes the least recently used script if the cache exceeds `max_bytes`, or if a new script from
    /// `origin` would exceed [`MAX_EVAL_SCRIPTS`].
    pub fn evict_script(&mut self, max_bytes: usize, origin: ScriptOrigin) -> Option<CompiledScript> {
        let is_at_count_limit = origin == ScriptOrigin::Eval && self.eval_scripts.len() >= MAX_EVAL_SCRIPTS;
        if !is_at_count_limit && self.used_bytes <= max_bytes {
            return None;
        }
        let (_, script) = self.eval_scripts.pop_lru().or_else(|| self.loaded_scripts.pop_lru())?;
        self.used_bytes -= script.estimated_bytes;
        Some(script)
    }
}
