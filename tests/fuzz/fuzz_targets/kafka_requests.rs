//! Any request gets one whole response or none, and never a panic.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [key, version, body @ ..] = input else { return };
    let (key, version) = (i16::from(key % 64), i16::from(version % 16));
    let (response, _) = mortarmq::listener::exchange_kafka(key, version, body);
    if let Some((length, rest)) = response.split_first_chunk() {
        assert_eq!(u32::from_be_bytes(*length) as usize, rest.len());
        assert_eq!(rest[..4], [0, 0, 0, 7]);
    }
});
