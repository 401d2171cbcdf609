//! Gives the tree's nodes the types that serde asks for.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};

use super::Error;
use super::tree::{Node, Value, respelled};

impl<'de> Deserializer<'de> for &Node<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let result = match &self.value {
            Value::Plain(_) if self.is_null() => visitor.visit_unit(),
            Value::Plain(text) => visit_plain(text, visitor),
            Value::Text(text) => visitor.visit_str(text),
            Value::List(items) => {
                visitor.visit_seq(SeqDeserializer::new(items.iter().map(|item| &**item)))
            }
            Value::Map(pairs) => {
                let pairs = pairs.iter().map(|(key, value)| (&**key, &**value));
                visitor.visit_map(MapDeserializer::new(pairs))
            }
        };
        result.map_err(|error| error.at(self.line))
    }

    /// Where text is wanted, `name: 0` is text, and null is empty text.
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self
            .text()
            .map(|text| if self.is_null() { "" } else { text })
        {
            Some(text) => (visitor.visit_str(text)).map_err(|error: Error| error.at(self.line)),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.is_null() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    /// serde would also take a list of the fields' values, which no engine does.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match &self.value {
            Value::Map(pairs) => {
                let pairs = respelled(pairs, fields);
                let pairs = pairs.iter().map(|(key, value)| (&**key, &**value));
                (visitor.visit_map(MapDeserializer::new(pairs)))
                    .map_err(|error| error.at(self.line))
            }
            _ => Err(Error::new("expected keys with values", self.line)),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map enum ignored_any
    }
}

impl IntoDeserializer<'_, Error> for &Node<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn visit_plain<'de, V: Visitor<'de>>(text: &str, visitor: V) -> Result<V::Value, Error> {
    if let Some(truth) = boolean(text) {
        visitor.visit_bool(truth)
    } else if let Some(number) = integer(text) {
        visitor.visit_i64(number)
    } else if let Some(number) = text.parse().ok().filter(|number: &f64| number.is_finite()) {
        visitor.visit_f64(number)
    } else {
        visitor.visit_str(text)
    }
}

fn boolean(text: &str) -> Option<bool> {
    match text {
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            Some(true)
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            Some(false)
        }
        _ => None,
    }
}

/// A leading zero means octal, as in `fileMode: 0666`.
fn integer(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        [b'1'..=b'9', ..] => (10, unsigned),
        _ => return None,
    };
    let digits = Some(digits.replace('_', "")).filter(|digits| !digits.starts_with('+'))?;
    let size = i128::from(u64::from_str_radix(&digits, radix).ok()?);
    i64::try_from(if text.starts_with('-') { -size } else { size }).ok()
}
