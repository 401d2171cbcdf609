//! Users' text inside our messages: as a word of a shell command, or in a list of bounded length.

use std::ffi::OsStr;
use std::fmt::Display;

/// One word of a command that an administrator may paste. The name of a flag stays outside the
/// quotes.
pub fn quoted(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    let value = (word.strip_prefix("--")).and_then(|flag| Some(flag.split_once('=')?.1));
    let (name, value) = word.split_at(word.len() - value.unwrap_or(&word).len());
    // A backtick would seem to end the command, and a line end would break the message. Both are
    // written as escapes, in the `$'…'` form of bash, zsh and busybox.
    let needs_escape = |letter: char| letter.is_control() || letter == '`';
    if !value.contains(needs_escape) {
        // Only a NUL cannot be quoted, and that is a control character.
        return format!("{name}{}", shlex::try_quote(value).unwrap_or_default());
    }
    let escaped = value.bytes().map(|byte| match byte {
        b'/' | b'.' | b'-' | b'_' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    });
    format!("{name}$'{}'", String::from_iter(escaped))
}

/// `text` with each control character written as an escape, so that it cannot steer a terminal.
pub fn printable(text: &str) -> String {
    let shown = |letter: char| match letter.is_control() {
        true => letter.escape_default().to_string(),
        false => letter.to_string(),
    };
    text.chars().map(shown).collect()
}

/// Joins the first `most` items with commas, and counts the rest.
pub fn abridged(items: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown = Vec::from_iter(items.by_ref().take(most).map(|item| item.to_string())).join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn a_shell_reads_a_quoted_word_as_it_was(word in "(--output=)?[ -~é\n\t]{0,20}") {
            let script = format!("printf %s {}", quoted(&word));
            prop_assert!(!script.contains(['`', '\n']));
            let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
            prop_assert_eq!(output.stdout, word.as_bytes());
        }
    }
}
