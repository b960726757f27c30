//! The request parser returns the same requests however the input is split into reads.
#![no_main]

use larder::internal::{ParseOutcome, RequestBatch, RequestLimits, RequestParser};

/// Parses `input` as if it arrived `read_bytes` at a time, and returns the arguments of each request.
fn parse_requests(input: &[u8], limits: RequestLimits, read_bytes: usize) -> Vec<Vec<Vec<u8>>> {
    let mut parser = RequestParser::default();
    let mut batch = RequestBatch::default();
    let mut requests = Vec::new();
    let mut offset = 0;
    let mut received_bytes = 0;
    loop {
        batch.clear();
        match parser.parse_request(&input[..received_bytes], offset, limits, &mut batch) {
            Ok(ParseOutcome::Request(end_offset)) => {
                requests.push(batch.get_args(0, input).iter().map(<[u8]>::to_vec).collect());
                offset = end_offset;
            }
            Ok(ParseOutcome::Skipped(end_offset)) => offset = end_offset,
            Ok(ParseOutcome::TooLarge) => {}
            Ok(ParseOutcome::Incomplete) if received_bytes < input.len() => {
                received_bytes = input.len().min(received_bytes + read_bytes);
            }
            Ok(ParseOutcome::Incomplete) | Err(_) => return requests,
        }
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&options, input)) = data.split_first() else { return };
    let limits = RequestLimits { max_request_bytes: 1 << 20, is_authenticated: options & 1 == 1 };
    let read_bytes = usize::from(options / 2) + 1;
    assert_eq!(parse_requests(input, limits, read_bytes), parse_requests(input, limits, input.len()));
    parse_requests(input, RequestLimits { max_request_bytes: 64, ..limits }, read_bytes);
});
