//! Pins the bytes of every message between nodes.
//!
//! Postcard writes fields and variants by position, so a message's bytes follow from its shape.
//! `golden.txt` has each shape, found by decoding made-up values. A stored type appears only by
//! name, since `stored/golden` pins it.

use std::any::type_name;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::iter::{once, repeat_n};

use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::tests::batch;
use crate::catalog::{AdminAnswer, AdminRequest};
use crate::cluster::Hello;
use crate::messages::remote::{Reply, RpcRequest};
use crate::messages::{FromShard, ReplyTo, ShardAnswer, ShardMessage, ShardRequest, ToConnection};
use crate::model::RequestError;
use crate::partition::query::QueryAnswer;
use crate::replication::{Holdings, PeerMessage, PinnedHead};

/// Enough for variants that are chosen at random to all come up.
const VALUES_PER_TYPE: usize = 3000;

struct Shapes {
    rng: fastrand::Rng,
    /// Each decoded value leaves its shape here, for what contains it to take.
    stack: Vec<String>,
    /// By type, and by variant.
    lines: BTreeSet<(String, usize, String)>,
    variant_counts: BTreeMap<String, usize>,
}

#[derive(Clone, Copy)]
struct Tracer<'a>(&'a RefCell<Shapes>);

/// The name of a type without its modules, so that moving a file changes nothing.
fn name_of<T>() -> String {
    let words = type_name::<T>().split_inclusive(['<', '(', '[', ' ']);
    words.filter_map(|word| word.rsplit("::").next()).collect()
}

impl Tracer<'_> {
    fn push(self, shape: impl Into<String>) {
        self.0.borrow_mut().stack.push(shape.into());
    }

    /// Decodes a value, and returns the shapes of its parts.
    fn parts<T>(
        self,
        names: &[&str],
        decode: impl FnOnce() -> Result<T, Error>,
    ) -> Result<(T, String), Error> {
        let start = self.0.borrow().stack.len();
        let value = decode()?;
        let named = |(at, shape): (usize, String)| match names.get(at) {
            Some(name) => format!("{name}: {shape}"),
            None => shape,
        };
        let parts: Vec<_> =
            self.0.borrow_mut().stack.drain(start..).enumerate().map(named).collect();
        Ok((value, parts.join(", ")))
    }

    fn inline<T>(self, kind: &str, decode: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let (value, parts) = self.parts(&[], decode)?;
        self.push(format!("{kind}({parts})"));
        Ok(value)
    }

    fn sequence<'de, V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(SeqDeserializer::new(repeat_n(self, length)))
    }

    fn define<T>(self, variant: usize, label: &str, (value, parts): (T, String)) -> T {
        self.0.borrow_mut().lines.insert((name_of::<T>(), variant, format!("{label}({parts})")));
        self.push(name_of::<T>());
        value
    }
}

macro_rules! primitives {
    ($($method:ident $visit:ident $value:expr;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.push(stringify!($visit).trim_start_matches("visit_"));
            visitor.$visit($value)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for Tracer<'_> {
    type Error = Error;

    primitives! {
        deserialize_bool visit_bool false;
        deserialize_u8 visit_u8 0;
        deserialize_u16 visit_u16 0;
        deserialize_u32 visit_u32 0;
        deserialize_u64 visit_u64 0;
        deserialize_i16 visit_i16 0;
        deserialize_i32 visit_i32 0;
        deserialize_i64 visit_i64 0;
        deserialize_f64 visit_f64 0.0;
        deserialize_str visit_str "";
        deserialize_string visit_str "";
        deserialize_bytes visit_bytes &batch(1).record()[..];
        deserialize_byte_buf visit_bytes &batch(1).record()[..];
    }

    serde::forward_to_deserialize_any!(i8 f32 char unit_struct tuple_struct identifier ignored_any);

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        panic!("teach the tracer how {} is decoded", type_name::<V::Value>())
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.inline("", || visitor.visit_unit())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.inline("option", || visitor.visit_some(self))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.inline("list", || self.sequence(1, visitor))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.inline("map", || visitor.visit_map(MapDeserializer::new(once((self, self)))))
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (value, parts) = self.parts(&[], || self.sequence(length, visitor))?;
        let is_stored = type_name::<V::Value>().starts_with("mortarmq");
        self.push(if is_stored { name_of::<V::Value>() } else { format!("({parts})") });
        Ok(value)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        Ok(self.define(0, "", self.parts(fields, || self.sequence(fields.len(), visitor))?))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.0.borrow_mut().variant_counts.insert(name_of::<V::Value>(), variants.len());
        let index = self.0.borrow_mut().rng.usize(..variants.len());
        let decoded = self.parts(&[], || visitor.visit_enum(Variant(self, index)))?;
        Ok(self.define(index, &format!(" {index} {}", variants[index]), decoded))
    }
}

impl IntoDeserializer<'_> for Tracer<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

struct Variant<'a>(Tracer<'a>, usize);

impl<'de> de::EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        Ok((seed.deserialize(IntoDeserializer::<Error>::into_deserializer(self.1))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.0)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.0.sequence(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (value, parts) = self.0.parts(fields, || self.0.sequence(fields.len(), visitor))?;
        self.0.push(parts);
        Ok(value)
    }
}

fn trace<T: DeserializeOwned>(shapes: &RefCell<Shapes>) {
    for _ in 0..VALUES_PER_TYPE {
        T::deserialize(Tracer(shapes)).unwrap();
    }
}

#[test]
fn the_bytes_of_messages_between_nodes_are_pinned() {
    let (rng, (stack, lines, variant_counts)) = (fastrand::Rng::with_seed(1), Default::default());
    let shapes = RefCell::new(Shapes { rng, stack, lines, variant_counts });
    trace::<(Hello, PeerMessage, Holdings, PinnedHead, ReplyTo, RpcRequest, Reply)>(&shapes);
    // These lie too deep for all of their variants to come up otherwise.
    trace::<(AdminRequest, AdminAnswer, ShardRequest, ShardAnswer, QueryAnswer)>(&shapes);
    trace::<(ShardMessage, FromShard, ToConnection, RequestError, crate::partition::publish::Op)>(
        &shapes,
    );
    let Shapes { lines, variant_counts, .. } = shapes.into_inner();
    for (name, count) in variant_counts {
        let seen = lines.iter().filter(|line| line.0 == name).count();
        assert!(seen >= count, "some variants of {name} never came up; trace it by itself");
    }

    let found: String = lines.iter().map(|(name, _, shape)| format!("{name}{shape}\n")).collect();
    let path = std::path::Path::new("..").join(file!()).with_extension("txt");
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(&path, &found).unwrap();
    }
    assert!(
        std::fs::read_to_string(&path).unwrap() == found,
        "a message has changed. Run this test with UPDATE_GOLDEN=1, and read the diff of {}: once a \
         format is released, its lines stay as they are and new variants go last",
        path.display()
    );
}
