//! Lets a key name a field whatever its case, as it does for the engines, which are written in Go.

use serde::de::value::StrDeserializer;
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

/// Wraps a deserializer, and in turn each visitor, seed and access that serde passes through it.
pub(crate) struct IgnoreCase<T> {
    inner: T,
    /// The fields of the struct that is being read, if one is.
    fields: &'static [&'static str],
}

pub(crate) fn ignore_case<T>(inner: T) -> IgnoreCase<T> {
    IgnoreCase { inner, fields: &[] }
}

macro_rules! forward {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            self.inner.$method(visitor)
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for IgnoreCase<D> {
    type Error = D::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        inner: V,
    ) -> Result<V::Value, D::Error> {
        (self.inner).deserialize_struct(name, fields, IgnoreCase { inner, fields })
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_seq(ignore_case(visitor))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_option(ignore_case(visitor))
    }

    // A spec has no struct inside a map, and no types but these.
    forward!(deserialize_any deserialize_bool deserialize_u32 deserialize_i64 deserialize_string);
    forward!(deserialize_map);
    serde::forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 u64 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct enum identifier ignored_any
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for IgnoreCase<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.expecting(f)
    }

    fn visit_none<E: de::Error>(self) -> Result<V::Value, E> {
        self.inner.visit_none()
    }

    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(ignore_case(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(ignore_case(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, inner: A) -> Result<V::Value, A::Error> {
        let fields = self.fields;
        self.inner.visit_map(IgnoreCase { inner, fields })
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for IgnoreCase<S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(ignore_case(value))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for IgnoreCase<A> {
    type Error = A::Error;

    fn next_element_seed<S>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error>
    where
        S: DeserializeSeed<'de>,
    {
        self.inner.next_element_seed(ignore_case(seed))
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for IgnoreCase<A> {
    type Error = A::Error;

    fn next_key_seed<S>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error>
    where
        S: DeserializeSeed<'de>,
    {
        self.inner.next_key_seed(Key(seed, self.fields))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(ignore_case(seed))
    }
}

/// Reads a key, and passes it on as the struct spells that field.
struct Key<S>(S, &'static [&'static str]);

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Key<S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, key: D) -> Result<S::Value, D::Error> {
        let (Self(seed, fields), key) = (self, String::deserialize(key)?);
        let field = fields.iter().find(|field| field.eq_ignore_ascii_case(&key));
        seed.deserialize(StrDeserializer::new(field.copied().unwrap_or(&key)))
    }
}
