//! Seeded random edits in both encodings, checked against the standard library's collections.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;

use super::*;
use crate::codec::{CodecContext, CompressionMode, SharedCodecState};
use crate::memory::{MIB, MemoryBudget};

/// Steps in a run. Each run grows for the first half, and shrinks for the second.
const STEP_COUNT: usize = 3000;

/// The state of one seeded sequence of edits.
struct RandomEditRun {
    rng: Rng,
    step_index: usize,
    distinct_element_count: i64,
    element_style: u64,
}

impl RandomEditRun {
    /// Calls `edit` for each step of each run. A packed collection borrows its bytes, as it does in the store.
    /// A large one is partly compressed, re-encoded or decompressed between steps.
    fn run_each_step<L: LargeEncoding, M: Default>(
        is_valid: fn(&[u8]) -> bool,
        mut edit: impl FnMut(&mut Self, &mut Collection<L>, &mut M),
    ) {
        let mut encodings = BTreeSet::new();
        let codecs = SharedCodecState::new(CompressionMode::Snappy, MemoryBudget::new(64 * MIB));
        let mut codec_context = CodecContext::new(codecs.clone());
        for seed in 0..15 {
            let distinct_element_count = [20, 300, 3000][seed as usize % 3];
            let mut run = Self {
                rng: Rng::with_seed(seed),
                step_index: 0,
                distinct_element_count,
                element_style: seed / 3,
            };
            let mut collection = Collection::default();
            let mut model = M::default();
            for step in 0..STEP_COUNT {
                run.step_index = step;
                if let Some(mut record) = collection.as_packed().map(|bytes| bytes.to_vec()) {
                    let mut borrowed_collection =
                        Collection::from_packed(PackedBytes::Exclusive(&mut record));
                    edit(&mut run, &mut borrowed_collection, &mut model);
                    collection = borrowed_collection.into_owned();
                } else {
                    edit(&mut run, &mut collection, &mut model);
                }
                encodings.insert(collection.as_packed().is_some());
                if let Some(bytes) = collection.as_packed() {
                    assert!(
                        collection.is_empty() || is_valid(bytes),
                        "packed bytes must pass snapshot validation"
                    );
                } else if step % 700 == 0 {
                    collection = collection.clone();
                } else if run.rng.u8(..8) == 0 {
                    let mut compressor = EntryCompressor {
                        codecs: &codecs,
                        codec_context: &mut codec_context,
                        frame_buffer: &mut Vec::new(),
                        key_hash: seed,
                        retired_mask: 0,
                    };
                    run.change_compression(collection.convert_to_pages(), &mut compressor);
                }
            }
        }
        assert_eq!(encodings.len(), 2, "the runs must cover both encodings");
        assert!(codecs.get_stats().decompression_count > 10_000, "the runs must read compressed elements");
    }

    fn change_compression(&mut self, pages: &mut PageDeque, compressor: &mut EntryCompressor) {
        let frames = (0..pages.len()).filter_map(|index| pages.get_frame(index));
        let raw_bytes: usize = frames.map(crate::codec::read_raw_len).sum();
        assert_eq!(pages.get_frames().map_or(0, |frames| frames.raw_bytes()), raw_bytes);
        match self.rng.u8(..100) {
            0 => pages.decompress_entries(),
            1 => compressor
                .codecs
                .set_mode([CompressionMode::Snappy, CompressionMode::Zstd][self.rng.usize(..2)]),
            _ => _ = pages.compress_entries(compressor, self.rng.usize(1..20_000)),
        }
    }

    fn should_insert(&mut self) -> bool {
        self.rng.u8(..10) < if self.step_index < STEP_COUNT / 2 { 8 } else { 2 }
    }

    fn should_check_all(&self) -> bool {
        self.step_index.is_multiple_of(97)
    }

    /// Returns, depending on `element_style`, integers of every width, short strings, a mix, strings of varied
    /// length, or long strings that compress.
    fn generate_element(&mut self) -> Vec<u8> {
        let id = self.rng.i64(0..self.distinct_element_count);
        match self.element_style {
            0 => ((id - 10) << (id % 50)).to_string(),
            2 if id % 150 != 7 => id.to_string(),
            3 => id.to_string().repeat([0, 1, 2, 40, 85, 200][id as usize % 6]),
            4 => format!("{{element:{id}}}").repeat([3, 8, 30][id as usize % 3]),
            _ => format!("element:{id}"),
        }
        .into_bytes()
    }

    fn choose_end(&mut self) -> SequenceEnd {
        if self.rng.bool() { SequenceEnd::Front } else { SequenceEnd::Back }
    }

    fn generate_range(&mut self, len: usize, max_len: usize) -> std::ops::Range<usize> {
        let start_index = self.rng.usize(..=len);
        start_index..self.rng.usize(start_index..=len.min(start_index + max_len))
    }
}

#[test]
fn hash_matches_reference_model() {
    RandomEditRun::run_each_step(
        validate::is_valid_hash,
        |run, hash: &mut Hash, model: &mut BTreeMap<Vec<u8>, (Vec<u8>, Option<u64>)>| {
            let field = run.generate_element();
            let value = run.generate_element();
            let now_ms = run.step_index as u64;
            if run.should_insert() {
                assert_eq!(hash.insert(&field, &value), model.insert(field, (value, None)).is_none());
            } else {
                assert_eq!(hash.remove(&field), model.remove(&field).is_some());
            }
            let field = run.generate_element();
            assert_eq!(hash.get(&field).as_deref(), model.get(&field).map(|(value, _)| &value[..]));
            if let Some((_, expires_at_ms)) =
                model.get_mut(&field).filter(|_| run.step_index > STEP_COUNT / 3)
            {
                assert_eq!(hash.get_field_expiry(&field), *expires_at_ms);
                hash.set_field_expiry(&field, *expires_at_ms.insert(now_ms + run.rng.u64(..900)));
            }
            if run.should_check_all() {
                let old_len = model.len();
                model.retain(|_, (_, expires_at_ms)| {
                    expires_at_ms.is_none_or(|expires_at_ms| expires_at_ms > now_ms)
                });
                assert_eq!(hash.remove_expired_fields(now_ms), old_len - model.len());
                assert_eq!(
                    hash.get_next_field_expiry(),
                    model.values().filter_map(|(_, expires_at_ms)| *expires_at_ms).min()
                );
                let elements = Vec::from_iter(hash.iter().map(|(field, value)| (field, value.decode())));
                let sorted_elements: BTreeMap<_, _> =
                    elements.iter().map(|(field, value)| (*field, &**value)).collect();
                assert!(
                    sorted_elements
                        .into_iter()
                        .eq(model.iter().map(|(field, (value, _))| (&field[..], &value[..])))
                );
                let indexed_elements = (0..hash.len()).map(|position| hash.get_element(position));
                assert!(indexed_elements.map(|(field, value)| (field, value.decode())).eq(elements));
            }
            assert_eq!(hash.len(), model.len());
        },
    );
}

#[test]
fn set_matches_reference_model() {
    RandomEditRun::run_each_step(
        validate::is_valid_set,
        |run, set: &mut Set, model: &mut BTreeSet<Vec<u8>>| {
            let member = run.generate_element();
            assert_eq!(set.contains(&member), model.contains(&member));
            if run.should_insert() {
                assert_eq!(set.insert(&member), model.insert(member));
            } else if run.rng.bool() || set.is_empty() {
                assert_eq!(set.remove(&member), model.remove(&member));
            } else {
                let positions =
                    BTreeSet::from_iter((0..run.rng.u8(1..4)).map(|_| run.rng.usize(..set.len())));
                let positions = Vec::from_iter(positions);
                set.visit_members(&positions, |member| assert!(model.remove(&*member)));
                set.remove_positions(&positions);
            }
            assert_eq!(set.len(), model.len());
            if run.should_check_all() {
                assert_eq!(set.iter().map(|member| member.to_vec()).collect::<BTreeSet<_>>(), *model);
            }
        },
    );
}

#[test]
fn list_matches_reference_model() {
    RandomEditRun::run_each_step(
        validate::is_valid_list,
        |run, list: &mut List, model: &mut VecDeque<Vec<u8>>| {
            let element = run.generate_element();
            let end = run.choose_end();
            let index = run.rng.usize(..=model.len());
            match (run.should_insert(), run.rng.u8(..4)) {
                // Some runs never insert in the middle, like a queue.
                (true, 0) if run.distinct_element_count != 3000 => {
                    list.insert(index, &element);
                    model.insert(index, element);
                }
                (true, 1) => {
                    let elements = [element, run.generate_element()];
                    list.push_elements(end, elements.iter().map(Vec::as_slice));
                    elements.into_iter().for_each(|new_element| {
                        model.insert(if end == SequenceEnd::Front { 0 } else { model.len() }, new_element)
                    });
                }
                (true, _) => {
                    list.push(end, &element);
                    model.insert(if end == SequenceEnd::Front { 0 } else { model.len() }, element);
                }
                (false, 0) if index < model.len() => {
                    assert_eq!(*list.get(index), model[index]);
                    list.replace(index, &element);
                    model[index] = element;
                }
                (false, 1) if run.step_index > STEP_COUNT / 2 => {
                    let max_removed_count = [1, 3, usize::MAX][index % 3];
                    let occurrences =
                        end.iter_from_end(0..model.len()).filter(|index| model[*index] == element);
                    let removed_indexes: BTreeSet<_> = occurrences.take(max_removed_count).collect();
                    assert_eq!(
                        list.remove_occurrences(&element, end, max_removed_count),
                        removed_indexes.len()
                    );
                    removed_indexes.into_iter().rev().for_each(|index| drop(model.remove(index)));
                }
                (false, 2) => {
                    let expected =
                        if end == SequenceEnd::Front { model.pop_front() } else { model.pop_back() };
                    assert_eq!(
                        list.pop_if(end, |element| Some(element) == expected.as_deref()),
                        expected.is_some()
                    );
                }
                (false, _) => {
                    let element_count = model.len().min(if run.should_check_all() { 70 } else { index % 3 });
                    list.trim_elements(end, element_count);
                    model.drain(end.get_nearest_indexes(element_count, model.len()));
                }
            }
            assert_eq!(list.len(), model.len());
            let occurrences =
                end.iter_from_end(0..model.len()).take(50).filter(|index| model[*index] == model[0]);
            assert!(
                model
                    .front()
                    .is_none_or(|first_element| list.find_indexes(first_element, end, 50).eq(occurrences))
            );
            let range =
                if run.should_check_all() { 0..model.len() } else { run.generate_range(model.len(), 20) };
            assert!(
                list.iter_range(range.clone(), end)
                    .eq(end.iter_from_end(model.range(range).map(Vec::as_slice)))
            );
        },
    );
}

#[test]
fn sorted_set_matches_reference_model() {
    RandomEditRun::run_each_step(
        validate::is_valid_sorted_set,
        |run, set: &mut SortedSet, model: &mut Vec<(f64, Vec<u8>)>| {
            let member = run.generate_element();
            let scores = [run.rng.i8(-3..3).into(), run.rng.f64(), run.step_index as f64, f64::NEG_INFINITY];
            let score = scores[run.rng.usize(..4)];
            let old_rank = model.iter().position(|(_, other_member)| *other_member == member);
            assert_eq!(set.get_rank(&member), old_rank.map(|rank| (rank, model[rank].0)));
            let old_score = old_rank.map(|rank| model.remove(rank).0);
            assert_eq!(set.get_score(&member), old_score);
            if run.should_insert() {
                assert_eq!(set.insert(&member, score), old_score);
                let entry = (score, member);
                model.insert(model.partition_point(|other| *other < entry), entry);
            } else {
                assert_eq!(set.remove(&member), old_score.is_some());
                let ranks = run.generate_range(model.len(), if run.should_check_all() { 200 } else { 2 });
                set.remove_range(ranks.clone());
                model.drain(ranks);
            }
            assert_eq!(
                (set.len(), set.get_min_score()),
                (model.len(), model.first().map(|(score, _)| *score))
            );
            assert_eq!(
                set.count_leading_scores(|other| other < score),
                model.partition_point(|other| other.0 < score)
            );
            let end = run.choose_end();
            let ranks =
                if run.should_check_all() { 0..model.len() } else { run.generate_range(model.len(), 9) };
            let expected = model[ranks.clone()].iter().map(|(score, member)| (member.into(), *score));
            assert!(set.iter_range(ranks, end).eq(end.iter_from_end(expected)));
        },
    );
}

#[test]
fn from_sorted_matches_individual_inserts() {
    for element_count in [0, 50, 129, 63 * 31, 63 * 31 + 1, 5000] {
        let members: Vec<_> = (0..element_count).map(|id| (format_member(id), (id / 7) as f64)).collect();
        let (mut bulk_set, mut incremental_set) = (SortedSet::from_sorted(&members), SortedSet::default());
        members.iter().for_each(|(member, score)| _ = incremental_set.insert(member, *score));
        assert_eq!(bulk_set.as_packed().is_some(), incremental_set.as_packed().is_some());
        for set in [&mut bulk_set, &mut incremental_set] {
            set.remove_range(element_count / 3..element_count - element_count / 3);
            set.insert(b"new", 5.0);
        }
        assert!(
            bulk_set
                .iter_range(0..bulk_set.len(), SequenceEnd::Back)
                .eq(incremental_set.iter_range(0..incremental_set.len(), SequenceEnd::Back))
        );
    }
}

fn format_member(id: usize) -> Vec<u8> {
    format!("member:{id:09}").into_bytes()
}

#[test]
fn multilevel_rank_tree_preserves_order_during_inserts_and_removals() {
    let mut ids: Vec<usize> = (0..20_000).collect();
    Rng::with_seed(1).shuffle(&mut ids);
    let mut set = SortedSet::default();
    ids.iter().for_each(|&id| assert_eq!(set.insert(&format_member(id), (id / 10) as f64), None));
    assert!(set.get_heap_bytes() < 64 * ids.len());
    while !ids.is_empty() {
        let sorted_elements: BTreeSet<_> = ids.iter().map(|id| format_member(*id)).collect();
        assert!(
            set.iter_range(0..set.len(), SequenceEnd::Front)
                .map(|(member, _)| member)
                .eq(sorted_elements.iter().map(Vec::as_slice))
        );
        assert!(set.get_heap_bytes() < 4096 + 128 * ids.len());
        ids.drain(ids.len() / 3..).for_each(|id| assert!(set.remove(&format_member(id))));
    }
}

#[test]
fn large_encodings_are_compact_and_shrink() {
    let mut set = Set::default();
    let mut list = List::default();
    let element_count = 20_000;
    for id in 0..element_count {
        let max_bytes = set.get_heap_bytes() + set.estimate_growth_bytes(1);
        set.insert(&format_member(id));
        assert!(set.get_heap_bytes() <= max_bytes);
        list.push(SequenceEnd::Front, &format_member(id));
    }
    assert!((16 * element_count..33 * element_count).contains(&set.get_heap_bytes()));
    assert!((16 * element_count..20 * element_count).contains(&list.get_heap_bytes()));
    (10..element_count).for_each(|id| assert!(set.remove(&format_member(id))));
    list.trim_elements(SequenceEnd::Back, element_count - 10);
    assert!(set.get_heap_bytes() < 2048 && list.get_heap_bytes() < 2048);
}

#[test]
fn table_edits_are_correct_during_index_resize() {
    let mut rng = Rng::with_seed(1);
    let mut set = Set::default();
    let mut sorted_set = SortedSet::default();
    let mut model = BTreeSet::new();
    for step in 0..120_000 {
        let member = format_member(rng.usize(..10_000));
        let is_growing = step / 30_000 % 2 == 0;
        assert_eq!(
            [set.contains(&member), sorted_set.get_score(&member).is_some()],
            [model.contains(&member); 2]
        );
        let changes = if rng.u8(..30) < if is_growing { 24 } else { 1 } {
            [set.insert(&member), sorted_set.insert(&member, 0.0).is_none(), model.insert(member)]
        } else {
            [set.remove(&member), sorted_set.remove(&member), model.remove(&member)]
        };
        assert_eq!(changes, [changes[2]; 3]);
    }
    assert!(
        sorted_set
            .iter_range(0..sorted_set.len(), SequenceEnd::Front)
            .map(|(member, _)| member)
            .eq(model.iter().map(Vec::as_slice))
    );
    assert_eq!((set.iter().count(), sorted_set.iter().count()), (model.len(), model.len()));
}

#[test]
fn scan_returns_every_member_present_throughout() {
    let mut rng = Rng::with_seed(1);
    let mut set = Set::default();
    (0..3000).for_each(|id| assert!(set.insert(&format_member(id))));
    let mut unseen_members: BTreeSet<_> = (0..3000).step_by(10).map(format_member).collect();
    let mut cursor = 0;
    for step in 0.. {
        let (next_cursor, members) = set.scan_elements(cursor, 10);
        members.for_each(|member| _ = unseen_members.remove(&*member));
        if next_cursor == 0 {
            break;
        }
        cursor = next_cursor;
        for id in (0..200).map(|_| rng.usize(..9000)).filter(|id| id % 10 != 0) {
            if step < 30 {
                set.insert(&format_member(id))
            } else {
                set.remove(&format_member(id))
            };
        }
    }
    assert!(unseen_members.is_empty());
}

#[test]
fn capped_list_keeps_packed_length_until_mostly_empty() {
    let mut list = List::default();
    (0..21).for_each(|id| list.push(SequenceEnd::Front, &format_member(id)));
    let get_packed_len = |list: &List| list.as_packed().unwrap().len();
    let full_len = get_packed_len(&list);
    list.trim_elements(SequenceEnd::Back, 1);
    assert_eq!(get_packed_len(&list), full_len);
    list.push(SequenceEnd::Front, b"short");
    assert_eq!(get_packed_len(&list), full_len);
    list.trim_elements(SequenceEnd::Back, 20);
    assert_eq!(**list.as_packed().unwrap(), *b"\x01\x00\x05short");
}

#[test]
fn long_element_is_zeroed_on_pop_and_pushed_in_place() {
    let mut list = List::default();
    let long_element = [b'x'; 1000];
    list.push_elements(SequenceEnd::Back, [&[1; 1000][..], &[2; 1000], &long_element].into_iter());
    let mut record = list.as_packed().unwrap().to_vec();
    assert!(List::from_packed(PackedBytes::Exclusive(&mut record)).pop_if(SequenceEnd::Back, |_| true));
    assert!(validate::is_valid_list(&record) && !record.contains(&b'x'));
    List::from_packed(PackedBytes::Exclusive(&mut record)).push(SequenceEnd::Back, &long_element);
    assert_eq!(record, **list.as_packed().unwrap());
}

#[test]
fn sorted_set_range_removal_releases_memory() {
    let mut set = SortedSet::default();
    (0..50_000).for_each(|number| _ = set.insert(number.to_string().as_bytes(), number.into()));
    set.remove_range(0..49_000);
    assert!(set.get_heap_bytes() < 100 * set.len(), "{}", set.get_heap_bytes());
}

#[test]
fn packed_set_order_matches_redis() {
    let join_members = |set: &Set| set.iter().map(|member| member.to_vec()).collect::<Vec<_>>().join(&b' ');
    let mut set = Set::default();
    for member in ["300", "-9223372036854775808", "5", "-129"] {
        set.insert(member.as_bytes());
    }
    assert_eq!(join_members(&set), b"-9223372036854775808 -129 5 300");
    set.insert(b"05");
    set.insert(b"1");
    assert_eq!(join_members(&set), b"-9223372036854775808 -129 5 300 05 1");
}
