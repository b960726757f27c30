use fastrand::Rng;
use redis_protocol::resp2::{encode::encode, types::OwnedFrame, types::Resp2Frame};

use super::*;

const DEFAULT_LIMITS: RequestLimits = RequestLimits { max_request_bytes: MIB, is_authenticated: true };

#[derive(Debug, PartialEq)]
enum ParseEvent {
    Arguments(Vec<Vec<u8>>),
    TooLarge,
    Error(ProtocolError),
}

/// Parses `input` as if it arrived in chunks whose sizes `next_chunk_size` returns.
fn parse_all_requests(
    input: &[u8],
    limits: RequestLimits,
    mut next_chunk_size: impl FnMut() -> usize,
) -> Vec<ParseEvent> {
    let mut parser = RequestParser::default();
    let mut batch = RequestBatch::default();
    let mut events = Vec::new();
    let mut start_offset = 0;
    let mut received_bytes = 0;
    loop {
        batch.clear();
        match parser.parse_request(&input[..received_bytes], start_offset, limits, &mut batch) {
            Ok(ParseOutcome::Request(end_offset)) => {
                events.push(ParseEvent::Arguments(
                    batch.get_args(0, input).iter().map(<[u8]>::to_vec).collect(),
                ));
                start_offset = end_offset;
            }
            Ok(ParseOutcome::Skipped(end_offset)) => start_offset = end_offset,
            Ok(ParseOutcome::TooLarge) => events.push(ParseEvent::TooLarge),
            Ok(ParseOutcome::Incomplete) if received_bytes == input.len() => return events,
            Ok(ParseOutcome::Incomplete) => {
                received_bytes = input.len().min(received_bytes.saturating_add(next_chunk_size()))
            }
            Err(error) => {
                events.push(ParseEvent::Error(error));
                return events;
            }
        }
    }
}

fn encode_request(arguments: &[Vec<u8>]) -> Vec<u8> {
    let frame = OwnedFrame::Array(arguments.iter().cloned().map(OwnedFrame::BulkString).collect());
    let mut input = vec![0; frame.encode_len(false)];
    encode(&mut input, &frame, false).unwrap();
    input
}

fn generate_requests(rng: &mut Rng) -> Vec<Vec<Vec<u8>>> {
    let generate_argument =
        |rng: &mut Rng| (0..rng.usize(..1 << rng.clone().u32(..11))).map(|_| rng.u8(..)).collect();
    (0..rng.usize(1..6)).map(|_| (0..rng.usize(1..14)).map(|_| generate_argument(rng)).collect()).collect()
}

#[test]
fn parsed_requests_are_independent_of_chunk_boundaries() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let requests = generate_requests(&mut rng);
        let input: Vec<u8> = requests.iter().flat_map(|arguments| encode_request(arguments)).collect();
        let expected: Vec<_> = requests.into_iter().map(ParseEvent::Arguments).collect();
        assert_eq!(parse_all_requests(&input, DEFAULT_LIMITS, || rng.usize(1..40)), expected, "seed {seed}");
    }
}

#[test]
fn corrupt_input_result_is_independent_of_chunk_boundaries() {
    for seed in 0..1000 {
        let mut rng = Rng::with_seed(seed);
        let mut input: Vec<u8> =
            generate_requests(&mut rng).iter().flat_map(|arguments| encode_request(arguments)).collect();
        for _ in 0..3 {
            let offset = rng.usize(..input.len().min(60));
            input[offset] = rng.choice(*b"*$\r\n-019\" x").unwrap();
        }
        let limits = RequestLimits { max_request_bytes: 2000, is_authenticated: rng.bool() };
        assert_eq!(
            parse_all_requests(&input, limits, || rng.usize(1..9)),
            parse_all_requests(&input, limits, || usize::MAX),
            "seed {seed}"
        );
    }
}

#[test]
fn oversized_request_is_skipped_and_next_is_parsed() {
    let ping = vec![b"PING".to_vec()];
    let input =
        [encode_request(&[b"SET".to_vec(), vec![b'*'; 5000], b"tail".to_vec()]), encode_request(&ping)]
            .concat();
    let events =
        parse_all_requests(&input, RequestLimits { max_request_bytes: 1000, ..DEFAULT_LIMITS }, || 7);
    assert_eq!(events, [ParseEvent::TooLarge, ParseEvent::Arguments(ping)]);
}

#[test]
fn blank_lines_and_empty_arrays_are_skipped() {
    let events = parse_all_requests(b"\r\n*0\r\n*-1\r\n \nGET k\n", DEFAULT_LIMITS, || 1);
    assert_eq!(events, [ParseEvent::Arguments(vec![b"GET".to_vec(), b"k".to_vec()])]);
}

#[test]
fn malformed_input_returns_specific_protocol_error() {
    use ProtocolError::*;
    let unterminated_line = vec![b'1'; MAX_INLINE_BYTES];
    let cases: [(&[u8], bool, ProtocolError); 10] = [
        (b"*abc\r\n", true, ArgumentCount),
        (b"*99999999999\r\n", true, ArgumentCount),
        (b"*1\r\n$-1\r\n", true, BulkLength),
        (b"*1\r\n$536870913\r\n", true, BulkLength),
        (b"*1\r\n*1\r\n", true, NotBulk(b'*')),
        (b"*1\r\n$4\r\nPINGxx", true, Unterminated),
        (b"SET k \"abc\r\n", true, UnbalancedQuotes),
        (&unterminated_line, true, InlineTooLong),
        (b"*11\r\n", false, ArgumentCountBeforeAuth),
        (b"*1\r\n$16385\r\n", false, BulkLengthBeforeAuth),
    ];
    for (input, is_authenticated, error) in cases {
        assert_eq!(
            parse_all_requests(input, RequestLimits { is_authenticated, ..DEFAULT_LIMITS }, || 999),
            [ParseEvent::Error(error)]
        );
    }
}
