//! Switches as Go programs take them: `--dry-run`, `--dry-run=true`, `--dry-run=0`.

use std::ffi::OsString;

use clap::{Arg, ArgAction};

/// For `#[command(mut_args = switch::with_value)]`: lets each switch take a value after a `=`.
pub(crate) fn with_value(flag: Arg) -> Arg {
    match flag.get_action() {
        ArgAction::SetTrue => valued(flag),
        _ => flag,
    }
}

pub(crate) fn valued(flag: Arg) -> Arg {
    flag.num_args(0..=1)
        .require_equals(true)
        .value_name("BOOL")
        .value_parser(parse)
}

/// A variable that is set but empty counts as false.
pub(crate) fn parse(text: &str) -> Result<bool, &'static str> {
    let empty = text.is_empty().then_some(false);
    gpukit_model::parse_bool(text)
        .or(empty)
        .ok_or("give true or false")
}

/// Our arguments, with `-name` made `--name`, since Go takes either.
pub(crate) fn go_arguments() -> impl Iterator<Item = OsString> {
    std::env::args_os().map(|argument| match argument.as_encoded_bytes() {
        [b'-', first, second, ..] if first.is_ascii_lowercase() && second.is_ascii_lowercase() => {
            [OsString::from("-"), argument].into_iter().collect()
        }
        _ => argument,
    })
}
