//! Reads YAML into serde types, as the engines' YAML 1.1 readers do.
//!
//! serde-saphyr, which reads our other YAML files, would be a fifth of the executable that every
//! container start runs. So specs use its parser alone, and this thin layer on top.

mod tree;
mod typed;

use std::fmt::{self, Display};

use serde::de::DeserializeOwned;

pub(super) fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    T::deserialize(&*tree::read(text)?)
}

#[derive(Debug)]
pub(super) struct Error {
    cause: String,
    line: Option<usize>,
}

impl Error {
    fn new(cause: impl Display, line: usize) -> Self {
        Self {
            cause: cause.to_string(),
            line: Some(line),
        }
    }

    /// The innermost node is the most exact, so a line that is known stays.
    fn at(mut self, line: usize) -> Self {
        self.line.get_or_insert(line);
        self
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.cause)?;
        (self.line).map_or(Ok(()), |line| write!(formatter, " at line {line}"))
    }
}

impl std::error::Error for Error {}

impl serde::de::Error for Error {
    fn custom<T: Display>(cause: T) -> Self {
        Self {
            cause: cause.to_string(),
            line: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn plain_scalars_have_the_types_of_yaml_1_1() {
        let text = "[0660, 0o17, 0x1F, 0b11, -1_000, +7, 1.5, 1.2.3, 09x, on, No, ~, '0660', !!str 7, .inf]";
        let expected = json!([
            432, 15, 31, 3, -1000, 7, 1.5, "1.2.3", "09x", true, false, null, "0660", "7", ".inf"
        ]);
        assert_eq!(parse::<Value>(text).unwrap(), expected);
        let as_text: Vec<String> = parse("[0660, on, 1.10]").unwrap();
        assert_eq!(as_text, ["0660", "on", "1.10"]);
    }

    #[test]
    fn aliases_and_merges_are_followed() {
        let text = "a: &a {x: 1, y: 2}\nb: &b {x: 3, z: 4}\nc:\n  y: 5\n  <<: [*a, *b]\nd: *a\n";
        let value: Value = parse(text).unwrap();
        assert_eq!(value["c"], json!({"x": 1, "y": 5, "z": 4}));
        assert_eq!(value["d"], value["a"]);
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        let doubling = |level| format!("- &n{} [*n{level}, *n{level}]\n", level + 1);
        let doubling = (0..40).map(doubling).collect::<String>();
        let deepening = |level| format!("- &n{} [*n{level}]\n", level + 1);
        let deepening = (0..80).map(deepening).collect::<String>();
        for (text, expected) in [
            ("a: 1\nb: 2\na: 3\n", "the key \"a\" is repeated at line 3"),
            ("a: 1\n[b]: 2\n", "a key must be text at line 2"),
            ("a: 1\n<<: 2\n", "only mappings can be merged at line 2"),
            (
                "a:\n  &x [*x]\n",
                "an alias is inside its own anchor at line 2",
            ),
            ("a: 1\nb: 'open\n", "at line 2"),
            (&format!("- &n0 x\n{doubling}"), "aliases make it too large"),
            (&format!("- &n0 x\n{deepening}"), "nested more than 64 deep"),
        ] {
            let error = parse::<Value>(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
        let error = parse::<Vec<u32>>("- 1\n- '2'\n").unwrap_err().to_string();
        assert_eq!(error, "invalid type: string \"2\", expected u32 at line 2");
    }

    fn values() -> impl Strategy<Value = Value> {
        let scalar = prop_oneof![
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            "[ -~\n\té]{0,12}|0[0-9xob_.]{1,3}|on|n|null|~|<<".prop_map(Value::from),
            Just(Value::Null),
        ];
        scalar.prop_recursive(3, 24, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::btree_map("[a-z0-9:# ]{0,4}", inner, 0..4)
                    .prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #[test]
        fn what_our_writer_writes_reads_back(value in values()) {
            let text = serde_saphyr::to_string(&value).unwrap();
            prop_assert_eq!(parse::<Value>(&text).unwrap(), value, "{}", text);
        }
    }
}
