//! An order-statistic B-tree, which finds an entry by rank, or a rank by search, in O(log n).
//!
//! The tree does not compare entries: callers search for a rank with a predicate, then edit at that rank.

use std::iter;
use std::ops::Range;
use std::ptr::from_ref;

use arrayvec::ArrayVec;

use super::footprint;
use crate::sys::cpu::prefetch_address;

/// The capacities of both node types are chosen to fill an allocator size class.
type LeafNode = ArrayVec<ScoreEntry, 63>;
type BranchNode = ArrayVec<Subtree, 31>;

/// A score, and the position of its member in a table.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
pub struct ScoreEntry {
    pub score: f64,
    pub position: u32,
}

#[derive(Clone)]
pub struct RankTree {
    root: Subtree,
    heap_bytes: usize,
}

/// A node with its cached first entry and entry count. Only the root can be empty.
#[derive(Clone)]
struct Subtree {
    first_entry: ScoreEntry,
    len: u32,
    node: RankTreeNode,
}

#[derive(Clone)]
enum RankTreeNode {
    Leaf(Box<LeafNode>),
    Branch(Box<BranchNode>),
}

impl Default for RankTree {
    fn default() -> Self {
        let root = Subtree::new(RankTreeNode::Leaf(Box::default()));
        Self { heap_bytes: root.node.get_heap_bytes(), root }
    }
}

impl RankTree {
    /// The most that one insertion allocates: a split on every level of a tree of maximum height.
    pub const MAX_GROWTH_BYTES: usize = 8 * size_of::<BranchNode>();

    /// Builds a tree of full nodes, bottom-up, from sorted `entries`.
    pub fn from_sorted(mut entries: impl Iterator<Item = ScoreEntry>) -> Self {
        let leaves =
            iter::repeat_with(|| entries.by_ref().take(LeafNode::new().capacity()).collect::<LeafNode>());
        let leaves = leaves
            .take_while(|leaf| !leaf.is_empty())
            .map(|leaf| Subtree::new(RankTreeNode::Leaf(Box::new(leaf))));
        let mut level_subtrees: Vec<_> = leaves.collect();
        let mut heap_bytes = level_subtrees.len() * footprint::get_box_bytes::<LeafNode>();
        while level_subtrees.len() > 1 {
            let branch_capacity = BranchNode::new().capacity();
            let child_count = level_subtrees.len();
            let mut children = level_subtrees.into_iter();
            let create_branch = |_| {
                Subtree::new(RankTreeNode::Branch(Box::new(
                    children.by_ref().take(branch_capacity).collect(),
                )))
            };
            level_subtrees = (0..child_count.div_ceil(branch_capacity)).map(create_branch).collect();
            heap_bytes += level_subtrees.len() * footprint::get_box_bytes::<BranchNode>();
        }
        level_subtrees.pop().map_or_else(Self::default, |root| Self { root, heap_bytes })
    }

    pub fn get_heap_bytes(&self) -> usize {
        self.heap_bytes
    }

    pub fn first(&self) -> Option<ScoreEntry> {
        (self.root.len > 0).then_some(self.root.first_entry)
    }

    /// Returns the length of the prefix that matches `predicate`. No entry after that prefix may match.
    #[inline]
    pub fn count_leading_entries(&self, predicate: impl Fn(ScoreEntry) -> bool) -> usize {
        let (mut subtree, mut rank) = (&self.root, 0);
        loop {
            subtree.node.prefetch_node();
            match &subtree.node {
                RankTreeNode::Leaf(entries) => {
                    return rank + entries.partition_point(|entry| predicate(*entry));
                }
                RankTreeNode::Branch(children) => {
                    let index = children[1..].partition_point(|child| predicate(child.first_entry));
                    rank += children[..index].iter().map(|child| child.len as usize).sum::<usize>();
                    subtree = &children[index];
                }
            }
        }
    }

    pub fn get(&self, rank: usize) -> ScoreEntry {
        let (leaf, slot_index) = self.root.find_leaf(rank);
        leaf[slot_index]
    }

    /// Iterates over the entries in `ranks`, one slice per leaf.
    pub fn iter_leaf_slices(&self, ranks: Range<usize>) -> LeafSliceIter<'_> {
        LeafSliceIter { root: &self.root, ranks }
    }

    pub fn insert(&mut self, rank: usize, entry: ScoreEntry) {
        if self.root.node.is_full() {
            let new_root = Subtree { node: RankTreeNode::Branch(Box::default()), ..self.root };
            self.heap_bytes += new_root.node.get_heap_bytes();
            let old_root = std::mem::replace(&mut self.root, new_root);
            if let RankTreeNode::Branch(children) = &mut self.root.node {
                children.push(old_root);
            }
        }
        let is_append = rank == self.root.len as usize;
        self.root.insert(rank, entry, is_append, &mut self.heap_bytes);
    }

    pub fn replace(&mut self, rank: usize, entry: ScoreEntry) {
        self.root.replace(rank, entry);
    }

    pub fn remove(&mut self, mut ranks: Range<usize>) {
        while !ranks.is_empty() {
            ranks.end -= self.root.remove(ranks.start, ranks.len(), &mut self.heap_bytes);
            self.collapse_root();
        }
    }

    fn collapse_root(&mut self) {
        while let RankTreeNode::Branch(children) = &mut self.root.node
            && children.len() == 1
        {
            let only_child = children.remove(0);
            self.heap_bytes -= self.root.node.get_heap_bytes();
            self.root = only_child;
        }
    }
}

pub struct LeafSliceIter<'t> {
    root: &'t Subtree,
    ranks: Range<usize>,
}

impl<'t> Iterator for LeafSliceIter<'t> {
    type Item = &'t [ScoreEntry];

    fn next(&mut self) -> Option<&'t [ScoreEntry]> {
        let (leaf, first_index) = self.root.find_leaf(self.ranks.clone().next()?);
        let slice = &leaf[first_index..leaf.len().min(first_index + self.ranks.len())];
        self.ranks.start += slice.len();
        Some(slice)
    }
}

impl DoubleEndedIterator for LeafSliceIter<'_> {
    fn next_back(&mut self) -> Option<Self::Item> {
        let (leaf, last_index) = self.root.find_leaf(self.ranks.clone().next_back()?);
        let slice = &leaf[(last_index + 1).saturating_sub(self.ranks.len())..=last_index];
        self.ranks.end -= slice.len();
        Some(slice)
    }
}

impl Subtree {
    fn new(node: RankTreeNode) -> Self {
        let len = match &node {
            RankTreeNode::Leaf(entries) => entries.len() as u32,
            RankTreeNode::Branch(children) => children.iter().map(|child| child.len).sum(),
        };
        Self { first_entry: node.first(), len, node }
    }

    fn find_leaf(&self, rank: usize) -> (&[ScoreEntry], usize) {
        match &self.node {
            RankTreeNode::Leaf(entries) => (entries, rank),
            RankTreeNode::Branch(children) => {
                let (index, rank) = find_child(children, rank);
                children[index].find_leaf(rank)
            }
        }
    }

    /// Inserts `entry` at `rank`. Full nodes are split during the descent, so this node is never full.
    fn insert(&mut self, rank: usize, entry: ScoreEntry, is_append: bool, heap_bytes: &mut usize) {
        match &mut self.node {
            RankTreeNode::Leaf(entries) => entries.insert(rank, entry),
            RankTreeNode::Branch(children) => {
                let (mut index, mut child_rank) = find_child(children, rank);
                if children[index].node.is_full() {
                    let upper_subtree = children[index].split_node(is_append);
                    *heap_bytes += upper_subtree.node.get_heap_bytes();
                    children.insert(index + 1, upper_subtree);
                    (index, child_rank) = find_child(children, rank);
                }
                children[index].insert(child_rank, entry, is_append, heap_bytes);
            }
        }
        self.len += 1;
        if rank == 0 {
            self.first_entry = entry;
        }
    }

    /// Splits off the upper half or, if `is_append`, only the last entry or child. The latter keeps nodes full
    /// for increasing scores, such as timestamps.
    fn split_node(&mut self, is_append: bool) -> Self {
        let split_index = if is_append { self.node.len() - 1 } else { self.node.len() / 2 };
        let upper_subtree = Self::new(match &mut self.node {
            RankTreeNode::Leaf(entries) => {
                RankTreeNode::Leaf(Box::new(entries.drain(split_index..).collect()))
            }
            RankTreeNode::Branch(children) => {
                RankTreeNode::Branch(Box::new(children.drain(split_index..).collect()))
            }
        });
        self.len -= upper_subtree.len;
        upper_subtree
    }

    fn replace(&mut self, rank: usize, entry: ScoreEntry) {
        match &mut self.node {
            RankTreeNode::Leaf(entries) => entries[rank] = entry,
            RankTreeNode::Branch(children) => {
                let (index, child_rank) = find_child(children, rank);
                children[index].replace(child_rank, entry);
            }
        }
        if rank == 0 {
            self.first_entry = entry;
        }
    }

    /// Removes up to `max_removed_count` entries from `rank` to the end of its leaf. Returns the number removed.
    fn remove(&mut self, rank: usize, max_removed_count: usize, heap_bytes: &mut usize) -> usize {
        let removed_count = match &mut self.node {
            RankTreeNode::Leaf(entries) => {
                entries.drain(rank..entries.len().min(rank + max_removed_count)).len()
            }
            RankTreeNode::Branch(children) => {
                let (index, child_rank) = find_child(children, rank);
                let removed_count = children[index].remove(child_rank, max_removed_count, heap_bytes);
                *heap_bytes -= merge_child_if_sparse(children, index);
                removed_count
            }
        };
        self.len -= removed_count as u32;
        if rank == 0 {
            self.first_entry = self.node.first();
        }
        removed_count
    }
}

/// Returns the index of the child that holds `rank`, and the rank within it. A rank past the end maps to the last child.
#[inline]
fn find_child(children: &BranchNode, mut rank: usize) -> (usize, usize) {
    let mut index = 0;
    while index + 1 < children.len() && rank >= children[index].len as usize {
        rank -= children[index].len as usize;
        index += 1;
    }
    (index, rank)
}

/// Removes the child at `index` if it is empty, or merges it with a sibling if it is under half full and the
/// result is at most 7/8 full. Returns the bytes freed.
fn merge_child_if_sparse(children: &mut BranchNode, index: usize) -> usize {
    let node = &children[index].node;
    let freed_bytes = node.get_heap_bytes();
    let node_len = node.len();
    let capacity = node.capacity();
    if node_len == 0 {
        children.remove(index);
        return freed_bytes;
    }
    let can_merge = |sibling_index: &usize| {
        children.get(*sibling_index).is_some_and(|sibling| node_len + sibling.node.len() <= capacity * 7 / 8)
    };
    let mut sibling_indexes =
        [index.wrapping_sub(1), index + 1].into_iter().filter(|_| node_len < capacity / 2);
    let Some(lower_index) = sibling_indexes.find(can_merge).map(|sibling_index| sibling_index.min(index))
    else {
        return 0;
    };
    let upper_subtree = children.remove(lower_index + 1);
    children[lower_index].len += upper_subtree.len;
    match (&mut children[lower_index].node, upper_subtree.node) {
        (RankTreeNode::Leaf(entries), RankTreeNode::Leaf(upper_contents)) => entries.extend(*upper_contents),
        (RankTreeNode::Branch(children), RankTreeNode::Branch(upper_contents)) => {
            children.extend(*upper_contents)
        }
        _ => unreachable!("sibling nodes must have the same depth"),
    }
    freed_bytes
}

impl RankTreeNode {
    /// Prefetches the whole node, so that a binary search does not incur sequential cache misses.
    #[inline]
    fn prefetch_node(&self) {
        let (node_address, size_bytes): (*const u8, _) = match self {
            Self::Leaf(entries) => (from_ref(&**entries).cast(), size_of::<LeafNode>()),
            Self::Branch(children) => (from_ref(&**children).cast(), size_of::<BranchNode>()),
        };
        (0..size_bytes).step_by(64).for_each(|offset| prefetch_address(node_address.wrapping_add(offset)));
    }

    fn first(&self) -> ScoreEntry {
        match self {
            Self::Leaf(entries) => entries.first().copied(),
            Self::Branch(children) => children.first().map(|child| child.first_entry),
        }
        .unwrap_or_default()
    }

    fn len(&self) -> usize {
        match self {
            Self::Leaf(entries) => entries.len(),
            Self::Branch(children) => children.len(),
        }
    }

    fn capacity(&self) -> usize {
        match self {
            Self::Leaf(entries) => entries.capacity(),
            Self::Branch(children) => children.capacity(),
        }
    }

    fn is_full(&self) -> bool {
        self.len() == self.capacity()
    }

    fn get_heap_bytes(&self) -> usize {
        match self {
            Self::Leaf(_) => footprint::get_box_bytes::<LeafNode>(),
            Self::Branch(_) => footprint::get_box_bytes::<BranchNode>(),
        }
    }
}
