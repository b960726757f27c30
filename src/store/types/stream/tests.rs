use std::collections::BTreeMap;

use super::*;
use crate::store::types::StoredEntry;
use crate::store::types::validate::is_valid_stream;

impl Stream<'_> {
    /// Returns the whole state as text that is independent of the encoding.
    pub fn describe_elements(&self) -> Vec<String> {
        let mut stream = self.clone();
        stream.convert_to_large();
        let elements = encode_elements(&stream).into_iter();
        elements.map(|[numbers, bytes]| format!("{numbers:?} {}", bytes.escape_ascii())).collect()
    }
}

fn encode_elements(stream: &Stream) -> Vec<[Vec<u8>; 2]> {
    let mut cursor = StreamCursor::default();
    let mut elements = Vec::new();
    let mut add_element = |numbers: &[u8], bytes: StoredEntry| {
        elements.push([numbers.to_vec(), bytes.decode().into_owned()]);
        true
    };
    while cursor.visit_element(stream, &mut add_element).is_some() {}
    elements
}

fn decode_elements(elements: &[[Vec<u8>; 2]]) -> Option<Stream<'static>> {
    let mut decoder = StreamDecoder::default();
    elements.iter().try_for_each(|[numbers, bytes]| decoder.add_element(numbers, bytes))?;
    Some(decoder.stream)
}

fn create_stream(entry_count: u64) -> Stream<'static> {
    let mut stream = Stream::default();
    for number in 1..=entry_count {
        stream.append_entry(StreamId::new(number, 0), [&b"field"[..], b"value"].into_iter());
    }
    stream
}

fn trim_exactly(stream: &mut Stream, threshold: TrimThreshold) -> usize {
    stream.trim_entries(TrimOptions { threshold, approximation: None, policy: ReferencePolicy::default() })
}

#[test]
fn entries_match_a_btree_map() {
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut stream = Stream::default();
        let mut model = BTreeMap::new();
        let mut last_time_ms = 0;
        for step in 0..if seed < 6 { 60 } else { 4000 } {
            let first_time_ms = stream.get_first_id().time_ms.saturating_sub(2);
            let mut draw_id = || StreamId::new(rng.u64(first_time_ms..last_time_ms + 3), 0);
            let (id, other_id) = (draw_id(), draw_id());
            // Phases of growth and of deletion alternate, so that tombstones come to outnumber the entries.
            match rng.u32(..1000) {
                0..3 => {
                    let expected_count = model.extract_if(..id, |_, _| true).count();
                    assert_eq!(trim_exactly(&mut stream, TrimThreshold::MinId(id)), expected_count);
                }
                3..30 if let Some((last_id, _)) = model.pop_last() => assert!(stream.delete_entry(last_id)),
                30..60 if model.pop_first().is_some() => {
                    assert_eq!(trim_exactly(&mut stream, TrimThreshold::MaxLen(model.len())), 1);
                }
                draw if draw < if step % 2000 < 1000 { 800 } else { 100 } => {
                    last_time_ms += rng.u64(1..3);
                    let value = vec![rng.u8(..); rng.usize(..300)];
                    stream.append_entry(StreamId::new(last_time_ms, 0), [&b"f"[..], &value].into_iter());
                    model.insert(StreamId::new(last_time_ms, 0), value);
                }
                _ => {
                    let id = model.range(id..).next().map_or(id, |(id, _)| *id);
                    assert_eq!(stream.delete_entry(id), model.remove(&id).is_some());
                    assert!(!stream.delete_entry(id));
                }
            }
            let end_ids = [model.first_key_value(), model.last_key_value()]
                .map(|item| item.map_or_default(|(id, _)| *id));
            assert_eq!([stream.get_first_id(), stream.get_last_entry_id()], end_ids);
            assert_eq!(stream.count_entries(), model.len());
            assert_eq!(stream.find_entry(other_id).is_some(), model.contains_key(&other_id));
            let ids = id.min(other_id)..=id.max(other_id);
            let start_side = if rng.bool() { SequenceEnd::Front } else { SequenceEnd::Back };
            let max_count = rng.usize(1..80);
            let selection = stream.select_entries(ids.clone(), start_side, max_count);
            let read_value =
                |entry: StreamEntry| entry.decode_fields().iter_strings().1.last().unwrap().to_vec();
            let actual: Vec<_> = selection.iter().map(|entry| (entry.id, read_value(entry))).collect();
            let expected = start_side.iter_from_end(model.range(ids)).take(max_count);
            assert!(actual.iter().map(|(id, value)| (id, value)).eq(expected), "seed {seed}, step {step}");
            assert_eq!(selection.count_entries(), actual.len());
            assert!(stream.as_packed().is_none_or(|bytes| bytes.is_empty() || is_valid_stream(bytes)));
        }
    }
}

#[test]
fn deleting_behind_an_old_entry_does_not_accumulate_memory() {
    let mut stream = create_stream(100);
    for number in 101..50_000 {
        stream.append_entry(StreamId::new(number, 0), [&b"field"[..], b"value"].into_iter());
        assert!(stream.delete_entry(StreamId::new(number - 1, 0)));
    }
    assert!(stream.get_heap_bytes() < 16 * 1024, "{} bytes", stream.get_heap_bytes());
}

#[test]
fn pending_entries_and_consumers_are_counted_and_released() {
    const PENDING_COUNT: u64 = 10_000;
    let mut stream = create_stream(1);
    stream.convert_to_large();
    let initial_bytes = stream.get_heap_bytes();
    stream.create_group(b"group", GroupPosition::default());
    stream.edit_group(b"group", |group| {
        for number in 0..PENDING_COUNT {
            let owner = Some(group.upsert_consumer(&[number as u8 % 7; 100], 5, None));
            group.set_pending(
                StreamId::new(number, 1),
                PendingEntry { owner, delivered_at_ms: 5, delivery_count: 1 },
            );
        }
    });
    let pending_bytes = stream.get_heap_bytes() - initial_bytes;
    assert!(pending_bytes >= 80 * PENDING_COUNT as usize, "{pending_bytes} bytes");
    assert!(pending_bytes <= ConsumerGroup::estimate_growth_bytes(&[], PENDING_COUNT as usize));
    stream = stream.clone();
    stream.edit_group(b"group", |group| {
        assert!((0..7).all(|number| group.remove_consumer(&[number; 100]).is_some()));
        assert_eq!((group.count_pending(), group.get_heap_bytes()), (0, 0));
    });
    stream.remove_group(b"group");
    assert!(stream.get_heap_bytes() <= initial_bytes);
}

#[test]
fn idempotent_ids_of_inactive_producers_are_purged() {
    let mut table = IdempotencyTable::new(IdempotencyLimits { duration_seconds: 1, max_ids_per_producer: 2 });
    let mut rng = fastrand::Rng::with_seed(1);
    for time_ms in (0..1_000_000).step_by(100) {
        table.purge_expired_records(time_ms);
        table.insert_record(&rng.u64(..).to_be_bytes(), b"id", StreamId::new(time_ms, 0));
    }
    assert!(table.get_heap_bytes() < 64 * 1024, "{} bytes", table.get_heap_bytes());
}

#[test]
fn elements_round_trip_and_corrupt_ones_never_panic() {
    let mut stream = create_stream(50);
    stream.delete_entry(StreamId::new(7, 0));
    stream.reset_idempotency_table(IdempotencyLimits { duration_seconds: 9, max_ids_per_producer: 9 });
    for name in [b"a", b"b"] {
        stream.create_group(name, GroupPosition { last_delivered_id: StreamId::MAX, read_count: Some(3) });
        stream.edit_group(name, |group| {
            group.upsert_consumer(b"", 4, None);
            let owner = Some(group.upsert_consumer(b"owner", 5, Some(6)));
            group.set_pending(StreamId::MAX, PendingEntry { owner, delivered_at_ms: 7, delivery_count: 8 });
            group.release_pending(StreamId::new(2, 0), 1);
        });
        for idempotent_id in [b"x", b"y"] {
            stream.get_idempotency_table_mut().unwrap().insert_record(
                name,
                idempotent_id,
                StreamId::new(3, 0),
            );
        }
    }
    let elements = encode_elements(&stream);
    assert_eq!(elements.len(), 1 + 49 + 2 * 5 + 1 + 4);
    assert_eq!(encode_elements(&decode_elements(&elements).unwrap()), elements);
    assert!(decode_elements(&elements[1..]).is_none());
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut corrupt_elements = elements.clone();
        let field = &mut corrupt_elements[rng.usize(..elements.len())][rng.usize(..2)];
        if let Some(byte) = rng.choice(field) {
            *byte = rng.u8(..);
        }
        if let Some(decoded) = decode_elements(&corrupt_elements) {
            assert!(decode_elements(&encode_elements(&decoded)).is_some());
        }
    }
}
