//! Says which fields of a type are stored, in which order and as what.
//!
//! No stored type derives its encoding. A layout names every field and variant with its type, so a
//! change to the type in memory fails to compile until someone decides what it means for the bytes.
//! The encoding is postcard, which goes by position.

use serde::de::DeserializeOwned;

/// Encodes a value at the end of `out`.
pub fn encode(value: &impl serde::Serialize, out: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, out).expect("plain data always encodes")
}

/// Decodes all of `bytes`. Any that are left over are a field that this release does not know.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::take_from_bytes(bytes).ok().filter(|(_, rest)| rest.is_empty()).map(|(all, _)| all)
}

/// Gives a type its stored layout.
///
/// A struct's fields after `skip` live only in memory, and so do an enum's variants. Each other
/// variant has its number. A number after `old` is only read: its function turns the fields that an
/// earlier format stored under it into today's value. A struct's field that is given `as` another
/// type is converted to that and back. The method after `then` fills in the skipped fields of a
/// struct that has been read.
#[macro_export]
macro_rules! layout {
    (@type $type:ty) => { $type };
    (@type $type:ty, $form:ty) => { $form };
    (@put $field:ident) => { $field };
    (@put $field:ident, $form:ty) => { &<$form>::from($field.clone()) };
    (@take $field:ident) => { $field };
    (@take $field:ident, $form:ty) => { $field.into() };
    (struct $name:ident($inner:ty)) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                <$inner as serde::Serialize>::serialize(&self.0, out)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                <$inner as serde::Deserialize>::deserialize(input).map(Self)
            }
        }
    };
    (struct $name:ident { $($field:ident: $type:ty $(as $form:ty)?),+ $(,)? } $(skip { $($skipped:ident),+ $(,)? })? $(then $derive:ident)?) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                use serde::ser::SerializeStruct;
                let Self { $($field,)+ $($($skipped: _),+)? } = self;
                let count = [$(stringify!($field)),+].len();
                let mut out = out.serialize_struct(stringify!($name), count)?;
                $(out.serialize_field::<$crate::layout!(@type $type $(, $form)?)>(
                    stringify!($field),
                    $crate::layout!(@put $field $(, $form)?),
                )?;)+
                out.end()
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                #[derive(serde::Deserialize)]
                struct Stored { $($field: $crate::layout!(@type $type $(, $form)?)),+ }

                let Stored { $($field),+ } = Stored::deserialize(input)?;
                $(let $field: $type = $crate::layout!(@take $field $(, $form)?);)+
                let value = $name { $($field,)+ $($($skipped: Default::default()),+)? };
                $(let mut value = value; value.$derive();)?
                Ok(value)
            }
        }
    };
    (enum $name:ident { $(
        $number:literal => $variant:ident
            $(($($item:ident: $item_type:ty),+))?
            $({ $($field:ident: $field_type:ty),+ })?
            ),+ $(,)? }
        $(skip { $($skipped:ident),+ $(,)? })?
        $(old { $($old_number:literal => $raise:expr),+ $(,)? })?
    ) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                match self {
                    $(Self::$variant $(($($item),+))? $({ $($field),+ })? => {
                        let fields: ($($(&$item_type,)+)? $($(&$field_type,)+)?) =
                            ($($($item,)+)? $($($field,)+)?);
                        serde::Serialize::serialize(&($number as u32, fields), out)
                    })+
                    $($(Self::$skipped { .. } => Err(serde::ser::Error::custom("it has no bytes")),)+)?
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                struct Numbered;

                impl<'de> serde::de::Visitor<'de> for Numbered {
                    type Value = $name;

                    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                        f.write_str(stringify!($name))
                    }

                    fn visit_seq<A>(self, mut input: A) -> Result<$name, A::Error>
                    where
                        A: serde::de::SeqAccess<'de>,
                    {
                        let unknown = || serde::de::Error::custom("an unknown variant");
                        match input.next_element::<u32>()? {
                            $(Some($number) => {
                                let ($($($item,)+)? $($($field,)+)?) = input
                                    .next_element::<($($($item_type,)+)? $($($field_type,)+)?)>()?
                                    .ok_or_else(unknown)?;
                                Ok($name::$variant $(($($item),+))? $({ $($field),+ })?)
                            })+
                            $($(Some($old_number) => {
                                input.next_element()?.map($raise).ok_or_else(unknown)
                            })+)?
                            _ => Err(unknown()),
                        }
                    }
                }

                input.deserialize_tuple(2, Numbered)
            }
        }
    };
}
