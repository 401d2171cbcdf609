//! Reads the little that we need from a runc command line, which is passed on untouched.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use gpukit_model::parse_bool;

/// Global flags of runc, crun and youki whose value may be the next word.
const GLOBAL_FLAGS_WITH_VALUE: [&str; 8] = [
    "root",
    "r",
    "log",
    "l",
    "log-format",
    "log-level",
    "criu",
    "cgroup-manager",
];
/// The same for `create` and `run`.
const CREATE_FLAGS_WITH_VALUE: [&str; 7] = [
    "bundle",
    "b",
    "console-socket",
    "pidfd-socket",
    "pid-file",
    "preserve-fds",
    "user-log",
];
/// runc's commands. Another runtime may have flags that we do not know, so any other word after a
/// flag is taken as that flag's value.
const COMMANDS: [&str; 19] = [
    "checkpoint",
    "create",
    "delete",
    "events",
    "exec",
    "features",
    "help",
    "init",
    "kill",
    "list",
    "pause",
    "ps",
    "restore",
    "resume",
    "run",
    "spec",
    "start",
    "state",
    "update",
];

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Call {
    /// The bundle of a `create` or `run`. We change nothing for any other command.
    pub(crate) bundle: Option<PathBuf>,
    /// The container's id, for those two commands.
    pub(crate) id: Option<String>,
    pub(crate) log: Option<PathBuf>,
    pub(crate) json_log: bool,
    pub(crate) debug: bool,
    pub(crate) version: bool,
}

impl Call {
    pub(crate) fn parse(args: &[OsString]) -> Self {
        let mut call = Self::default();
        let mut words = args.iter().map(OsString::as_os_str);
        let mut after_flag = false;
        while let Some(word) = words.next() {
            match flag(word, &GLOBAL_FLAGS_WITH_VALUE, &mut words) {
                Some(("log" | "l", value)) => {
                    call.log = value.filter(|v| !v.is_empty()).map(PathBuf::from)
                }
                Some(("log-format", value)) => call.json_log = value.is_some_and(|v| v == "json"),
                Some(("debug", value)) => {
                    call.debug = value.and_then(|v| parse_bool(v.to_str()?)).unwrap_or(true)
                }
                Some(("version" | "v", _)) => call.version = true,
                Some(_) => {}
                None if word == "create" || word == "run" => {
                    let (bundle, id) = bundle_and_id(words).unzip();
                    let id = id.flatten();
                    return Self { bundle, id, ..call };
                }
                None if after_flag && !COMMANDS.iter().any(|command| word == *command) => {}
                None => break,
            }
            after_flag = word.as_bytes().starts_with(b"-") && !word.as_bytes().contains(&b'=');
        }
        call
    }
}

fn bundle_and_id<'a>(
    mut words: impl Iterator<Item = &'a OsStr>,
) -> Option<(PathBuf, Option<String>)> {
    let (mut bundle, mut id) = (OsStr::new(""), None);
    while let Some(word) = words.next().filter(|word| *word != "--") {
        match flag(word, &CREATE_FLAGS_WITH_VALUE, &mut words) {
            Some(("bundle" | "b", Some(value))) => bundle = value,
            Some(("help" | "h", _)) => return None,
            Some(_) => {}
            None => id = Some(word),
        }
    }
    let bundle = if bundle.is_empty() {
        ".".into()
    } else {
        bundle.into()
    };
    let id = words.next().or(id).and_then(OsStr::to_str);
    Some((bundle, id.map(str::to_owned)))
}

/// A flag's name, however many dashes it has, and its value.
fn flag<'a>(
    word: &'a OsStr,
    with_value: &[&str],
    rest: &mut impl Iterator<Item = &'a OsStr>,
) -> Option<(&'a str, Option<&'a OsStr>)> {
    let mut parts = word
        .as_bytes()
        .strip_prefix(b"-")?
        .splitn(2, |byte| *byte == b'=');
    let name = str::from_utf8(parts.next()?)
        .unwrap_or_default()
        .trim_start_matches('-');
    let attached = parts.next().map(OsStr::from_bytes);
    Some((
        name,
        attached.or_else(|| with_value.contains(&name).then(|| rest.next())?),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Call {
        Call::parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn only_the_commands_create_and_run_have_a_bundle() {
        for (line, expected) in [
            ("create id", Some(".")),
            ("run -d -b /a id", Some("/a")),
            ("create ---bundle=/a -bundle /b id", Some("/b")),
            ("create id --bundle /a", Some("/a")),
            ("create --pid-file -b id", Some(".")),
            (
                "--root create --systemd-cgroup create --bundle create id",
                Some("create"),
            ),
            ("--platform kvm create -b=/a id", Some("/a")),
            ("--rootless true run id", Some(".")),
            ("--root create list", None),
            ("delete create", None),
            ("--debug kill run", None),
            ("exec id run", None),
            ("--root=/a wait create", None),
            ("create --help", None),
        ] {
            assert_eq!(parse(line).bundle, expected.map(PathBuf::from), "{line}");
            assert_eq!(
                parse(line).id.as_deref(),
                expected.and(Some("id")),
                "{line}"
            );
        }
    }

    #[test]
    fn flags_of_the_containers_own_command_are_not_ours() {
        let expected = Call {
            log: Some("/log".into()),
            json_log: true,
            ..Call::default()
        };
        assert_eq!(
            parse("--log /log --log-format=json exec id ls --version --log /x"),
            expected
        );
    }
}
