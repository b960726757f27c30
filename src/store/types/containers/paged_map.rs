//! An ordered map of sorted pages. Unlike a plain `BTreeMap` it knows its memory use, takes one small allocation
//! while it has few items, and fills its pages when keys arrive in ascending order.

use std::borrow::Borrow;
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use super::footprint;

const MAX_PAGE_ITEMS: usize = 64;

type Page<K, V> = VecDeque<(K, V)>;

pub struct PagedMap<K, V> {
    /// Every page but the last, by an upper bound of its keys. None is empty.
    sealed_pages: BTreeMap<K, Page<K, V>>,
    /// Empty only if the map is.
    last_page: Page<K, V>,
    len: usize,
    /// The sum of the pages' allocations.
    page_bytes: usize,
}

impl<K, V> Default for PagedMap<K, V> {
    fn default() -> Self {
        Self { sealed_pages: BTreeMap::new(), last_page: Page::new(), len: 0, page_bytes: 0 }
    }
}

impl<K: Ord + Clone, V: Clone> Clone for PagedMap<K, V> {
    /// Keeps each page's capacity, so that an owner's sum of heap sizes stays valid for its clone.
    fn clone(&self) -> Self {
        let clone_page = |page: &Page<K, V>| {
            let mut copy = Page::with_capacity(page.capacity());
            copy.extend(page.iter().cloned());
            copy
        };
        let sealed_pages = self.sealed_pages.iter().map(|(bound, page)| (bound.clone(), clone_page(page)));
        Self { sealed_pages: sealed_pages.collect(), last_page: clone_page(&self.last_page), ..*self }
    }
}

impl<K: Ord + Clone, V> PagedMap<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the heap usage in O(1), excluding allocations that the keys and values own.
    #[inline]
    pub fn get_heap_bytes(&self) -> usize {
        self.page_bytes + estimate_btree_bytes::<K, Page<K, V>>(self.sealed_pages.len())
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let page = self.find_page(key);
        search_page(page, key).ok().map(|index| &page[index].1)
    }

    pub fn get_mut<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        let page = Self::find_page_mut(&mut self.sealed_pages, &mut self.last_page, key).1;
        search_page(page, key).ok().map(|index| &mut page[index].1)
    }

    pub fn get_last(&self) -> Option<&(K, V)> {
        self.last_page.back()
    }

    /// Returns the item with the greatest key below `end_key`.
    pub fn find_last_before(&self, end_key: &K) -> Option<&(K, V)> {
        let page = self.find_page(end_key);
        match page.partition_point(|(key, _)| key < end_key) {
            0 => self.sealed_pages.range(..end_key).next_back()?.1.back(),
            end_index => page.get(end_index - 1),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &(K, V)> + Clone {
        self.sealed_pages.values().chain([&self.last_page]).flatten()
    }

    /// Iterates in ascending order from `start_bound`.
    pub fn iter_from<'m, Q: Ord + ?Sized>(
        &'m self,
        start_bound: Bound<&Q>,
    ) -> impl Iterator<Item = &'m (K, V)> + Clone + use<'m, K, V, Q>
    where
        K: Borrow<Q>,
    {
        let sealed_pages = self.sealed_pages.range::<Q, _>((start_bound, Unbounded));
        let mut pages = sealed_pages.map(|(_, page)| page).chain([&self.last_page]);
        let first_page = pages.next().unwrap_or(&self.last_page);
        let start_index = first_page.partition_point(|(key, _)| match start_bound {
            Included(start_key) => key.borrow() < start_key,
            Excluded(start_key) => key.borrow() <= start_key,
            Unbounded => false,
        });
        first_page.range(start_index..).chain(pages.flatten())
    }

    /// Sets the value of `key`, and returns its previous value.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let is_append = self.last_page.back().is_none_or(|(last_key, _)| *last_key < key);
        if is_append && self.last_page.len() == MAX_PAGE_ITEMS {
            let full_page = mem::replace(&mut self.last_page, Page::with_capacity(MAX_PAGE_ITEMS));
            self.page_bytes += get_page_bytes(&self.last_page);
            self.seal_page(full_page);
        }
        let (page, index) = if is_append {
            let index = self.last_page.len();
            (&mut self.last_page, index)
        } else {
            let page = Self::find_page_mut(&mut self.sealed_pages, &mut self.last_page, &key).1;
            match search_page(page, &key) {
                Ok(index) => return Some(mem::replace(&mut page[index].1, value)),
                Err(index) => (page, index),
            }
        };
        if page.len() == MAX_PAGE_ITEMS {
            let front_half = page.drain(..MAX_PAGE_ITEMS / 2).collect();
            self.page_bytes += get_page_bytes(&front_half);
            self.seal_page(front_half);
            return self.insert(key, value);
        }
        if page.len() == page.capacity() {
            self.page_bytes -= get_page_bytes(page);
            page.reserve_exact(page.len().clamp(1, MAX_PAGE_ITEMS - page.len()));
            self.page_bytes += get_page_bytes(page);
        }
        page.insert(index, (key, value));
        self.len += 1;
        None
    }

    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let (upper_bound, page) = Self::find_page_mut(&mut self.sealed_pages, &mut self.last_page, key);
        let (_, value) = page.remove(search_page(page, key).ok()?)?;
        self.len -= 1;
        if page.len() <= page.capacity() / 4 {
            self.page_bytes -= get_page_bytes(page);
            page.shrink_to(page.len());
            self.page_bytes += get_page_bytes(page);
        }
        if page.is_empty() {
            match upper_bound.cloned() {
                Some(upper_bound) => _ = self.sealed_pages.remove::<K>(&upper_bound),
                None => self.last_page = self.sealed_pages.pop_last().map_or_default(|(_, page)| page),
            }
            if self.sealed_pages.is_empty() {
                // An emptied B-tree keeps its root node.
                self.sealed_pages = BTreeMap::new();
            }
        }
        Some(value)
    }

    fn seal_page(&mut self, page: Page<K, V>) {
        if let Some((last_key, _)) = page.back() {
            self.sealed_pages.insert(last_key.clone(), page);
        }
    }

    fn find_page<Q: Ord + ?Sized>(&self, key: &Q) -> &Page<K, V>
    where
        K: Borrow<Q>,
    {
        let sealed_page = self.sealed_pages.range::<Q, _>((Included(key), Unbounded)).next();
        sealed_page.map_or(&self.last_page, |(_, page)| page)
    }

    /// Returns the page for `key`, with its upper bound unless it is the last page.
    fn find_page_mut<'m, Q: Ord + ?Sized>(
        sealed_pages: &'m mut BTreeMap<K, Page<K, V>>,
        last_page: &'m mut Page<K, V>,
        key: &Q,
    ) -> (Option<&'m K>, &'m mut Page<K, V>)
    where
        K: Borrow<Q>,
    {
        let sealed_page = sealed_pages.range_mut::<Q, _>((Included(key), Unbounded)).next();
        sealed_page.map_or((None, last_page), |(upper_bound, page)| (Some(upper_bound), page))
    }
}

#[inline]
fn search_page<K: Borrow<Q>, V, Q: Ord + ?Sized>(page: &Page<K, V>, key: &Q) -> Result<usize, usize> {
    page.binary_search_by(|(candidate, _)| candidate.borrow().cmp(key))
}

fn get_page_bytes<K, V>(page: &Page<K, V>) -> usize {
    footprint::get_array_bytes::<(K, V)>(page.capacity())
}

/// Estimates the allocations of a `BTreeMap<K, V>` with `item_count` items, assuming nodes of the minimum occupancy.
#[inline]
fn estimate_btree_bytes<K, V>(item_count: usize) -> usize {
    const NODE_CAPACITY: usize = 11;
    const MIN_NODE_ITEMS: usize = NODE_CAPACITY / 2;
    const NODE_HEADER_BYTES: usize = 32;
    let node_bytes = NODE_HEADER_BYTES + NODE_CAPACITY * (size_of::<K>() + size_of::<V>());
    item_count.div_ceil(MIN_NODE_ITEMS) * footprint::round_to_size_class(node_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paged_map_matches_btree_map_and_frees_all_pages() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut map = PagedMap::default();
        let mut model = BTreeMap::new();
        for step in 0..30_000_u32 {
            let key = if rng.u8(..4) == 0 { step / 10 } else { rng.u32(..=step / 10) };
            if rng.u32(..10) < 7 - step / 6000 {
                assert_eq!(map.insert(key, step), model.insert(key, step));
            } else {
                assert_eq!(map.remove(&key), model.remove(&key));
            }
            assert_eq!((map.len(), map.get(&key)), (model.len(), model.get(&key)));
            let previous_key = map.find_last_before(&key).map(|(key, _)| key);
            assert_eq!(previous_key, model.range(..key).next_back().map(|(key, _)| key));
            let start_bound = if rng.bool() { Included(&key) } else { Excluded(&key) };
            let actual = map.iter_from(start_bound).map(|(key, value)| (key, value));
            assert!(actual.take(3).eq(model.range((start_bound, Unbounded)).take(3)), "step {step}");
        }
        map = map.clone();
        assert!(map.iter().copied().eq(model.clone()));
        for key in model.keys() {
            map.remove(key);
        }
        assert_eq!((map.len(), map.get_heap_bytes()), (0, 0));
    }
}
