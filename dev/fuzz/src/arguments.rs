//! The command lines of the shim and the hook.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::hook_args::{self, Hook, Request};
use crate::log::Log;
use crate::runc_args::Call;
use crate::{Target, accepted, texts};

pub(crate) const TARGETS: &[Target] = &[
    Target {
        name: "runc_arguments",
        check: runc,
        seeds: || {
            texts(&[
                "--root\0/r\0--log=/l\0--log-format\0json\0--systemd-cgroup\0create\0--bundle\0/b\0id",
                "-debug\0--unknown\0value\0run\0--pid-file\0-b\0-b=/b\0--\0id",
            ])
        },
    },
    Target {
        name: "hook_arguments",
        check: hook,
        seeds: || {
            texts(&[
                "prepare-rootfs\0--link=a::/b\0-folder\0/c\0--host-driver-version=570.1\0--update-application-profile",
                "-d\0enable-cuda-compat\0--host-cuda-version=12.8\0--cuda-compat-container-root=/c",
                "chmod\0--mode=755\0--path\0/a,/b\0--quiet=t",
            ])
        },
    },
];

fn words(input: &[u8]) -> Vec<OsString> {
    let words = input.split(|byte| *byte == 0);
    words.map(|word| OsStr::from_bytes(word).into()).collect()
}

/// Only `create` and `run` have a bundle, which is the one named, and no flag's value is taken for
/// a command.
fn runc(input: &[u8]) -> bool {
    let words = words(input);
    let call = Call::parse(&words);
    let after = |first: &[&str]| {
        let first = first.iter().map(OsString::from);
        Call::parse(&first.chain(words.clone()).collect::<Vec<_>>())
    };
    for command in ["exec", "delete", "kill", "start", "state"] {
        assert_eq!(after(&["--debug", command]).bundle, None);
    }
    assert_eq!(after(&["--root=create"]), call);
    let named = after(&["create", "--bundle", "run", "--"]).bundle;
    assert_eq!(named, Some("run".into()));
    let Some(bundle) = call.bundle else {
        return false;
    };
    assert!(words.iter().any(|word| word == "create" || word == "run"));
    let bundle = bundle.as_os_str().as_bytes();
    assert!(bundle == b"." || words.iter().any(|word| word.as_bytes().ends_with(bundle)));
    true
}

/// No mode has a set-id bit, and the edits survive being written as our own hook's arguments.
fn hook(input: &[u8]) -> bool {
    let mut words = words(input);
    // A warning would be written to that file.
    words.retain(|word| !word.to_string_lossy().contains("log"));
    let parse = |words| accepted(hook_args::parse(words, &mut Log::default()));
    let Some(Request::Run(_, options)) = parse(words) else {
        return false;
    };
    assert!(options.mode.is_none_or(|mode| mode <= 0o777));
    let written = options.edits.hook_args().into_iter().skip(1);
    let Some(Request::Run(Hook::PrepareRootfs, again)) = parse(written.map(Into::into).collect())
    else {
        panic!("{:?} is refused", options.edits.hook_args());
    };
    assert_eq!(again.edits, options.edits);
    true
}
