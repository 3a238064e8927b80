//! Any bytes with a right checksum are a packet or are refused, and likewise for RPC messages.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let frame = [&crc32fast::hash(input).to_le_bytes(), input].concat();
    mortarmq_shards::parse_untrusted_packet(&frame);
    mortarmq_shards::parse_untrusted_message(input);
});
