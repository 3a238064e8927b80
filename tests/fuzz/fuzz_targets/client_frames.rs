//! Any bytes are frames or a fault, and a request that decodes survives being encoded.

#![no_main]

use mortarmq::protocol::{Frame, MAX_FRAME_BYTES, Request, Response, validate_lookup};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rest = input;
    while let Ok(Some(frame)) = Frame::split(rest, MAX_FRAME_BYTES) {
        rest = &rest[frame.wire_bytes()..];
        _ = (Response::decode(frame.op, frame.payload), validate_lookup(frame.payload));
        if let Ok(request) = Request::decode(frame.op, frame.payload) {
            let mut again = Vec::new();
            request.encode(&mut again);
            assert_eq!(Request::decode(frame.op, &again[5..]), Ok(request));
        }
    }
});
