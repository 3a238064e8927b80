//! Values of a fixed size, whose declaration is also their layout on the wire.

use super::field::{FieldReader, Layout};

pub(super) trait Fixed: Sized {
    fn read(r: &mut FieldReader<'_>) -> Layout<Self>;
    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! integers {
    ($($int:ident)*) => {$(
        impl Fixed for $int {
            fn read(r: &mut FieldReader<'_>) -> Layout<Self> {
                r.$int()
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_be_bytes());
            }
        }
    )*};
}
integers!(u16 u32 u64);

/// Declares a struct whose fields travel in their order, with nothing between them.
macro_rules! fixed_struct {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)+
        }

        impl Fixed for $name {
            fn read(r: &mut FieldReader<'_>) -> Layout<Self> {
                Ok(Self { $($field: Fixed::read(r)?,)+ })
            }

            fn write(&self, out: &mut Vec<u8>) {
                $(self.$field.write(out);)+
            }
        }
    };
}
pub(super) use fixed_struct;

/// Declares an enum that travels as one byte, and the text of the fault for any other byte.
macro_rules! byte_enum {
    (
        $(#[$doc:meta])* $name:ident { $($(#[$vdoc:meta])* $variant:ident = $byte:literal,)+ }
        else $unknown:literal
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum $name {
            $($(#[$vdoc])* $variant = $byte,)+
        }

        impl $name {
            /// The variant that this byte stands for on the wire, if any.
            #[inline]
            pub const fn from_u8(byte: u8) -> Option<Self> {
                match byte {
                    $($byte => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl Fixed for $name {
            #[inline]
            fn read(r: &mut FieldReader<'_>) -> Layout<Self> {
                Self::from_u8(r.u8()?).ok_or($unknown)
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.push(*self as u8);
            }
        }
    };
}
pub(super) use byte_enum;
