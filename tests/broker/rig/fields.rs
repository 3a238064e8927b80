//! The fields of Kafka's messages, as its versions that are not flexible lay them out.

/// Writes the body of a request.
#[derive(Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn i8(&mut self, number: i8) -> &mut Self {
        self.raw(&number.to_be_bytes())
    }

    pub fn i16(&mut self, number: i16) -> &mut Self {
        self.raw(&number.to_be_bytes())
    }

    pub fn i32(&mut self, number: i32) -> &mut Self {
        self.raw(&number.to_be_bytes())
    }

    pub fn i64(&mut self, number: i64) -> &mut Self {
        self.raw(&number.to_be_bytes())
    }

    pub fn string(&mut self, text: &str) -> &mut Self {
        self.i16(text.len() as i16).raw(text.as_bytes())
    }

    pub fn nullable_string(&mut self, text: Option<&str>) -> &mut Self {
        match text {
            Some(text) => self.string(text),
            None => self.i16(-1),
        }
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.i32(bytes.len() as i32).raw(bytes)
    }

    pub fn strings(&mut self, texts: &[&str]) -> &mut Self {
        self.array(texts, |w, text| w.string(text))
    }

    pub fn array<T>(
        &mut self,
        items: &[T],
        write: impl for<'w> Fn(&'w mut Self, &T) -> &'w mut Self,
    ) -> &mut Self {
        items.iter().fold(self.i32(items.len() as i32), write)
    }

    /// Opens a list of one topic with one partition, whose other fields follow.
    pub fn partition(&mut self, topic: &str, partition: i32) -> &mut Self {
        self.i32(1).string(topic).i32(1).i32(partition)
    }
}

/// Reads the body of a response, and panics if that ends too soon.
pub struct Reader(bytes::Bytes);

impl Reader {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn raw(&mut self, length: usize) -> Vec<u8> {
        self.0.split_to(length).to_vec()
    }

    pub fn skip(&mut self, length: usize) -> &mut Self {
        self.raw(length);
        self
    }

    pub fn i8(&mut self) -> i8 {
        self.raw(1)[0] as i8
    }

    pub fn i16(&mut self) -> i16 {
        i16::from_be_bytes(self.raw(2).try_into().unwrap())
    }

    pub fn i32(&mut self) -> i32 {
        i32::from_be_bytes(self.raw(4).try_into().unwrap())
    }

    pub fn i64(&mut self) -> i64 {
        i64::from_be_bytes(self.raw(8).try_into().unwrap())
    }

    /// A zigzag varint, as a record has them.
    pub fn varint(&mut self) -> i64 {
        let mut zigzag = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.raw(1)[0];
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)
    }

    /// Text of this length, which is negative for null.
    pub fn text(&mut self, length: i64) -> Option<String> {
        Some(String::from_utf8_lossy(&self.raw(length.try_into().ok()?)).into())
    }

    pub fn nullable_string(&mut self) -> Option<String> {
        let length = self.i16();
        self.text(length.into())
    }

    /// Null reads as empty, here and in `bytes` and `array`.
    pub fn string(&mut self) -> String {
        self.nullable_string().unwrap_or_default()
    }

    pub fn bytes(&mut self) -> Vec<u8> {
        let length = self.i32().max(0);
        self.raw(length as usize)
    }

    pub fn array<T>(&mut self, mut read: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.i32()).map(|_| read(self)).collect()
    }

    /// Passes the count and the name that open a list of one topic or group.
    pub fn only(&mut self) -> &mut Self {
        assert_eq!(self.i32(), 1);
        self.string();
        self
    }

    /// Passes what opens a list of one topic with one partition.
    pub fn partition(&mut self) -> &mut Self {
        assert_eq!(self.only().i32(), 1);
        self.skip(4)
    }
}
