//! A YAML document as a tree, with its aliases and merge keys resolved.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use granit_parser::{Event, Options, Parser, ScalarStyle, StrInput};

use super::Error;

const MAX_DEPTH: usize = 64;
/// Of a document with its aliases spelled out, in about the bytes that it takes in memory.
const MAX_WEIGHT: usize = 256 << 20;
const NODE_WEIGHT: usize = 64;

pub(super) struct Node<'a> {
    pub line: usize,
    pub value: Value<'a>,
    /// The levels of the node and what it holds, and their weight.
    depth: usize,
    weight: usize,
}

pub(super) enum Value<'a> {
    /// Unquoted, so that it may be a number, a boolean or null.
    Plain(Cow<'a, str>),
    Text(Cow<'a, str>),
    List(Vec<Rc<Node<'a>>>),
    Map(Vec<Pair<'a>>),
}

pub(super) type Pair<'a> = (Rc<Node<'a>>, Rc<Node<'a>>);

impl Node<'_> {
    pub(super) fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Plain(text) | Value::Text(text) => Some(text),
            Value::List(_) | Value::Map(_) => None,
        }
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(&self.value, Value::Plain(text) if ["", "~", "null", "Null", "NULL"].contains(&&**text))
    }
}

/// Engines read the first document, and never look at what follows it.
pub(super) fn read(text: &str) -> Result<Rc<Node<'_>>, Error> {
    // Another crate may turn on the parser's comments, and it refuses long runs of those.
    let mut options = Options::default();
    options.set_emit_comments(false);
    let mut reader = Reader {
        parser: Parser::new_from_str_with_options(text, options),
        anchors: BTreeMap::new(),
        weight: 0,
    };
    (reader.node()?).ok_or_else(|| Error::new("there is no document", 1))
}

/// Spells each key as the field that it names. Engines ignore the case of its letters.
pub(super) fn respelled<'a>(pairs: &[Pair<'a>], fields: &[&'static str]) -> Vec<Pair<'a>> {
    let mut pairs = pairs.to_vec();
    for (key, _) in &mut pairs {
        let text = key.text().unwrap_or_default();
        if !fields.contains(&text)
            && let Some(field) = fields.iter().find(|field| field.eq_ignore_ascii_case(text))
        {
            let value = Value::Text(Cow::Borrowed(field));
            *key = Rc::new(Node { value, ..**key });
        }
    }
    pairs
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, Rc<Node<'a>>>,
    /// Of all that has been read.
    weight: usize,
}

impl<'a> Reader<'a> {
    /// `None` at the end of a collection or of the text. The parser limits the recursion.
    fn node(&mut self) -> Result<Option<Rc<Node<'a>>>, Error> {
        while let Some(event) = self.parser.next_event() {
            let (event, span) =
                event.map_err(|error| Error::new(error.info(), error.marker().line()))?;
            let (line, weight_before) = (span.start.line(), self.weight);
            let (value, below, anchor) = match event {
                Event::Scalar {
                    value,
                    style,
                    anchor_id,
                    tag,
                    ..
                } => {
                    self.weight += value.len();
                    let is_text = tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                    let is_plain = matches!(style, ScalarStyle::Plain { .. }) && !is_text;
                    let kind = if is_plain { Value::Plain } else { Value::Text };
                    (kind(value), 0, anchor_id)
                }
                Event::SequenceStart { anchor_id, .. } => {
                    let (items, depth) = self.items()?;
                    (Value::List(items), depth, anchor_id)
                }
                Event::MappingStart { anchor_id, .. } => {
                    let (items, depth) = self.items()?;
                    (Value::Map(pairs(&items)?), depth, anchor_id)
                }
                Event::Alias { anchor_id, .. } => {
                    let node = (self.anchors.get(&anchor_id).cloned())
                        .ok_or_else(|| Error::new("an alias is inside its own anchor", line))?;
                    self.grow(node.weight, line)?;
                    return Ok(Some(node));
                }
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => break,
                _ => continue,
            };
            self.grow(NODE_WEIGHT, line)?;
            if below == MAX_DEPTH {
                let cause = format!("it is nested more than {MAX_DEPTH} deep");
                return Err(Error::new(cause, line));
            }
            let node = Rc::new(Node {
                line,
                value,
                depth: below + 1,
                weight: self.weight - weight_before,
            });
            if anchor != 0 {
                self.anchors.insert(anchor, node.clone());
            }
            return Ok(Some(node));
        }
        Ok(None)
    }

    /// The rest of a collection, and the depth of its deepest item.
    fn items(&mut self) -> Result<(Vec<Rc<Node<'a>>>, usize), Error> {
        let (mut items, mut depth) = (Vec::new(), 0);
        while let Some(item) = self.node()? {
            depth = depth.max(item.depth);
            items.push(item);
        }
        Ok((items, depth))
    }

    fn grow(&mut self, weight: usize, line: usize) -> Result<(), Error> {
        self.weight += weight;
        if self.weight > MAX_WEIGHT {
            return Err(Error::new("its values or aliases make it too large", line));
        }
        Ok(())
    }
}

/// A mapping's own keys beat those that it merges with `<<`, and earlier merges beat later ones.
fn pairs<'a>(items: &[Rc<Node<'a>>]) -> Result<Vec<Pair<'a>>, Error> {
    let (mut pairs, mut merged, mut keys) = (Vec::new(), Vec::new(), BTreeSet::new());
    for [key, value] in items.as_chunks().0 {
        match (&key.value, &value.value) {
            (Value::List(_) | Value::Map(_), _) => {
                return Err(Error::new("a key must be text", key.line));
            }
            (Value::Plain(name), Value::List(sources)) if name == "<<" => merged.extend(sources),
            (Value::Plain(name), _) if name == "<<" => merged.push(value),
            _ if keys.insert(key.text()) => pairs.push((key.clone(), value.clone())),
            (Value::Plain(name) | Value::Text(name), _) => {
                let cause = format!("the key {name:?} is repeated");
                return Err(Error::new(cause, key.line));
            }
        }
    }
    for source in merged {
        let Value::Map(more) = &source.value else {
            return Err(Error::new("only mappings can be merged", source.line));
        };
        let new = more.iter().filter(|(key, _)| keys.insert(key.text()));
        pairs.extend(new.cloned());
    }
    Ok(pairs)
}
