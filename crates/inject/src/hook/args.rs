//! The hook's command line, in the dialect of Go's flag package that NVIDIA's specs are written for.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use gpukit_model::memory::MEMORY_HOOK;
use gpukit_model::rootfs::{
    CLAIM_HOOK, CUDA_COMPAT_DIRECTORY, CudaCompat, FaultyGpus, HOOK_COMMAND, Link, RootfsEdits,
};
use gpukit_model::{Problem, Result, Version, parse_bool};
use lexopt::{Arg, Parser, ValueExt};

use crate::log::{Level, Log};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Hook {
    PrepareRootfs,
    Symlinks,
    CudaCompat,
    Ldcache,
    FreezeNodes,
    Profile,
    Chmod,
    LeaveOutFaultyGpus,
    KeepFaultyGpus,
    Claim,
    MemoryLimits,
    Noop,
}

const HOOKS: [(&str, Hook); 12] = [
    (HOOK_COMMAND, Hook::PrepareRootfs),
    ("create-symlinks", Hook::Symlinks),
    ("enable-cuda-compat", Hook::CudaCompat),
    ("update-ldcache", Hook::Ldcache),
    ("disable-device-node-modification", Hook::FreezeNodes),
    ("update-application-profile", Hook::Profile),
    ("chmod", Hook::Chmod),
    (FaultyGpus::LeaveOut.command(), Hook::LeaveOutFaultyGpus),
    (FaultyGpus::Keep.command(), Hook::KeepFaultyGpus),
    (CLAIM_HOOK, Hook::Claim),
    (MEMORY_HOOK, Hook::MemoryLimits),
    ("noop", Hook::Noop),
];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Request {
    Help,
    Version,
    Unknown(Option<OsString>),
    Run(Hook, Box<HookFlags>),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct HookFlags {
    pub edits: RootfsEdits,
    pub state_file: Option<PathBuf>,
    pub mode: Option<u32>,
    pub paths: Vec<PathBuf>,
    pub driver_root: Option<PathBuf>,
    pub gpu_ids: Vec<String>,
}

/// Sets up `log` as it goes, so that even an error here reaches the engine if it can.
pub(super) fn parse(args: Vec<OsString>, log: &mut Log) -> Result<Request> {
    let mut reader = Reader {
        parser: Parser::from_args(args.into_iter().map(with_two_dashes)),
        log,
        debug: variable_is_true(["NVIDIA_CTK_DEBUG", "NVIDIA_CDI_DEBUG"]),
        quiet: variable_is_true(["NVIDIA_CTK_QUIET", "NVIDIA_CDI_QUIET"]),
        hook: None,
        flags: HookFlags::default(),
        compat_directory: None,
        cuda_version: None,
    };
    reader.set_level();
    let remedy = "correct the hook's arguments in the CDI spec; --help lists them";
    reader
        .read()
        .map_err(|error| Problem::invalid(error, remedy))
}

/// Go reads `-link` as `--link`.
fn with_two_dashes(arg: OsString) -> OsString {
    match arg.as_encoded_bytes() {
        [b'-', first, _, ..] if first.is_ascii_alphabetic() => {
            [OsString::from("-"), arg].into_iter().collect()
        }
        _ => arg,
    }
}

fn variable_is_true(names: [&str; 2]) -> bool {
    let value = names.iter().find_map(|name| std::env::var(name).ok());
    value.as_deref().and_then(parse_bool) == Some(true)
}

type Parsed<T> = Result<T, lexopt::Error>;

struct Reader<'a> {
    parser: Parser,
    log: &'a mut Log,
    debug: bool,
    quiet: bool,
    hook: Option<Hook>,
    flags: HookFlags,
    compat_directory: Option<PathBuf>,
    cuda_version: Option<Version>,
}

impl Reader<'_> {
    fn read(mut self) -> Parsed<Request> {
        // A flag that we do not know is an error only for a hook that we know.
        let mut stray = None;
        while let Some(arg) = self.parser.next()? {
            let flag = match arg {
                Arg::Short('h') | Arg::Long("help") => return Ok(Request::Help),
                Arg::Short('v') | Arg::Long("version") => return Ok(Request::Version),
                Arg::Short(letter) => letter.to_string(),
                Arg::Long(flag) => flag.to_owned(),
                Arg::Value(_) if self.hook.is_some() => return Err(arg.unexpected()),
                Arg::Value(name) if name == "help" => return Ok(Request::Help),
                Arg::Value(name) => {
                    match HOOKS.iter().find(|(known, _)| name == *known) {
                        Some((_, hook)) => self.hook = Some(*hook),
                        None => return Ok(Request::Unknown(Some(name))),
                    }
                    continue;
                }
            };
            if !self.common_flag(&flag)? && !self.hook_flag(&flag)? {
                self.parser.optional_value();
                let error = Arg::Long(&flag).unexpected();
                if self.hook.is_some() {
                    return Err(error);
                }
                stray.get_or_insert(error);
            }
        }
        let Some(hook) = self.hook else {
            return Ok(Request::Unknown(None));
        };
        if let Some(error) = stray {
            return Err(error);
        }
        if hook == Hook::Chmod && self.flags.mode.is_none() {
            return Err("chmod needs --mode".into());
        }
        let default = (hook == Hook::CudaCompat).then(|| CUDA_COMPAT_DIRECTORY.into());
        self.flags.edits.cuda_compat =
            self.compat_directory
                .or(default)
                .map(|directory| CudaCompat {
                    directory,
                    host_cuda_version: self.cuda_version,
                });
        Ok(Request::Run(hook, Box::new(self.flags)))
    }

    /// Tells whether the flag is one that every hook has.
    fn common_flag(&mut self, flag: &str) -> Parsed<bool> {
        match flag {
            "d" | "debug" => self.debug = self.switch(flag)?,
            "quiet" => self.quiet = self.switch(flag)?,
            "container-spec" => {
                let file = self.parser.value()?;
                self.flags.state_file = (!file.is_empty() && file != "-").then(|| file.into());
            }
            // A relative path would be opened in the container's root, which is where runc runs us.
            "log" => {
                let file = PathBuf::from(self.parser.value()?);
                self.log.engine_file = file.is_absolute().then_some(file);
            }
            "log-format" => self.log.json = self.parser.value()? == "json",
            _ => return Ok(false),
        }
        self.set_level();
        Ok(true)
    }

    /// Tells whether the flag belongs to the hook that was named.
    fn hook_flag(&mut self, flag: &str) -> Parsed<bool> {
        use Hook::{Chmod, CudaCompat, Ldcache, MemoryLimits, PrepareRootfs, Symlinks};
        let Some(hook) = self.hook else {
            return Ok(false);
        };
        match (flag, hook) {
            ("link", PrepareRootfs | Symlinks) => {
                for link in self.list()? {
                    self.flags.edits.links.push(parse_link(&link)?);
                }
            }
            ("folder", PrepareRootfs | Ldcache) => {
                for directory in self
                    .list()?
                    .iter()
                    .filter(|directory| !directory.is_empty())
                {
                    (self.flags.edits.library_directories).push(parse_directory(directory)?);
                }
            }
            ("ldconfig-path", PrepareRootfs | Ldcache) => drop(self.parser.value()?),
            ("host-driver-version", PrepareRootfs | CudaCompat) => {
                self.flags.edits.driver_version = self.version()?;
            }
            ("host-cuda-version", PrepareRootfs | CudaCompat) => {
                self.cuda_version = self.version()?;
            }
            ("cuda-compat-container-root", PrepareRootfs | CudaCompat) => {
                self.compat_directory = Some(parse_directory(&self.parser.value()?.string()?)?);
            }
            ("disable-device-node-modification", PrepareRootfs) => {
                self.flags.edits.freeze_device_nodes = self.switch(flag)?;
            }
            ("update-application-profile", PrepareRootfs) => {
                self.flags.edits.application_profile = self.switch(flag)?;
            }
            ("driver-root", MemoryLimits) => {
                self.flags.driver_root = Some(self.parser.value()?.into())
            }
            ("gpu-id", MemoryLimits) => {
                let ids = self.list()?;
                self.flags.gpu_ids.extend(ids);
            }
            ("mode", Chmod) => {
                let text = self.parser.value()?.string()?;
                let mode = u32::from_str_radix(&text, 8);
                let mode = mode.map_err(|_| format!("--mode {text:?} is not an octal number"))?;
                // Like NVIDIA's hook, it never makes a file set-user-ID.
                self.flags.mode = Some(mode & 0o777);
            }
            ("path", Chmod) => {
                for path in self.list()? {
                    if path.trim().is_empty() {
                        return Err("--path is empty".into());
                    }
                    self.flags.paths.push(path.into());
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn set_level(&mut self) {
        self.log.level = match (self.quiet, self.debug) {
            (true, _) => Level::Error,
            (false, true) => Level::Debug,
            (false, false) => Level::Info,
        };
    }

    fn switch(&mut self, flag: &str) -> Parsed<bool> {
        let Some(value) = self.parser.optional_value() else {
            return Ok(true);
        };
        let error = || format!("--{flag} is true or false, not {value:?}").into();
        value.to_str().and_then(parse_bool).ok_or_else(error)
    }

    /// NVIDIA's hooks split at commas. Ours does not, so that any path can be given.
    fn list(&mut self) -> Parsed<Vec<String>> {
        let value = self.parser.value()?.string()?;
        if self.hook == Some(Hook::PrepareRootfs) {
            return Ok(vec![value]);
        }
        Ok(value.split(',').map(String::from).collect())
    }

    /// A version that cannot be parsed is only a warning: the container merely gets no cuda-compat.
    fn version(&mut self) -> Parsed<Option<Version>> {
        let text = self.parser.value()?.string()?;
        let version = (!text.is_empty()).then(|| text.parse::<Version>());
        Ok(version.and_then(|version| version.inspect_err(|error| self.log.warn(error)).ok()))
    }
}

fn parse_link(text: &str) -> Parsed<Link> {
    match text.split("::").collect::<Vec<_>>()[..] {
        [target, path] if !target.is_empty() && Path::new(path).file_name().is_some() => Ok(Link {
            path: path.into(),
            target: target.into(),
        }),
        _ => Err(format!("--link {text:?} is not TARGET::LINK").into()),
    }
}

fn parse_directory(text: &str) -> Parsed<PathBuf> {
    if text.contains(['\n', '#', '=']) {
        return Err(format!("ld.so.conf has no way to name the directory {text:?}").into());
    }
    Ok(Path::new("/").join(text).components().collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parsed(args: &[impl AsRef<str>]) -> Result<Request> {
        let args = args.iter().map(|arg| arg.as_ref().into()).collect();
        let mut log = Log {
            level: Level::Error,
            ..Log::default()
        };
        parse(args, &mut log)
    }

    fn edits() -> impl Strategy<Value = RootfsEdits> {
        let path = || "(/[a-z ,-][a-z.]{0,5}){1,3}".prop_map(PathBuf::from);
        let version =
            || prop::option::of("[0-9]{1,3}\\.[0-9]{1,2}".prop_map(|v| v.parse().unwrap()));
        let link = (path(), path()).prop_map(|(path, target)| Link { path, target });
        let compat = (path(), version()).prop_map(|(directory, host_cuda_version)| CudaCompat {
            directory,
            host_cuda_version,
        });
        let lists = (
            prop::collection::vec(link, 0..3),
            prop::collection::vec(path(), 0..3),
        );
        (
            version(),
            lists,
            prop::option::of(compat),
            any::<[bool; 2]>(),
        )
            .prop_map(
                |(driver_version, (links, library_directories), cuda_compat, switches)| {
                    RootfsEdits {
                        driver_version,
                        links,
                        library_directories,
                        cuda_compat,
                        freeze_device_nodes: switches[0],
                        application_profile: switches[1],
                    }
                },
            )
    }

    proptest! {
        #[test]
        fn the_hook_reads_back_the_edits_that_were_planned(edits in edits()) {
            let request = parsed(&edits.hook_args()[1..]).unwrap();
            let flags = Box::new(HookFlags { edits, ..HookFlags::default() });
            prop_assert_eq!(request, Request::Run(Hook::PrepareRootfs, flags));
        }
    }

    #[test]
    fn go_spellings_of_a_flag_are_all_the_same() {
        let plain = parsed(&["update-ldcache", "--folder", "/a", "--folder", "/b"]).unwrap();
        for args in [
            &["update-ldcache", "-folder", "/a", "-folder=/b/"][..],
            &["--debug=false", "update-ldcache", "--folder=/a,/b", "-d"],
            &["update-ldcache", "--ldconfig-path=@/x", "--folder=/a,b"],
        ] {
            assert_eq!(parsed(args).unwrap(), plain, "{args:?}");
        }
    }

    #[test]
    fn bad_arguments_are_named() {
        for (args, cause) in [
            (
                "create-symlinks --link=a",
                r#"--link "a" is not TARGET::LINK"#,
            ),
            ("create-symlinks --link=a::/", "is not TARGET::LINK"),
            ("create-symlinks --folder=/a", "invalid option '--folder'"),
            ("--new noop", "invalid option '--new'"),
            ("update-ldcache --folder", "missing argument"),
            ("update-ldcache --folder=/a\n/b", "has no way to name"),
            ("chmod --path=/a", "chmod needs --mode"),
            ("chmod --mode=9", "is not an octal number"),
            ("noop --quiet=maybe", "is true or false"),
        ] {
            let problem = parsed(&args.split(' ').collect::<Vec<_>>()).unwrap_err();
            assert!(problem.cause.contains(cause), "{args}: {problem}");
        }
    }
}
