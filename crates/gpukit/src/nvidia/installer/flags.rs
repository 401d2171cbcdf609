//! The installer's flags and variables. A flag beats a variable, and the first variable that is set
//! beats the others.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command};
use gpukit_config::location::DEFAULT_INSTALL_DIRECTORY;
use gpukit_config::{Key, keys};
use gpukit_discover::roots::OPERATOR_ROOT;
use gpukit_kube::nri;
use gpukit_model::cdi::{DYNAMIC_DIRECTORY, MANAGEMENT_KIND};
use gpukit_model::version::TOOLKIT_VERSION;
use gpukit_model::{Problem, Result, comma_list};

use crate::nvidia::switch;

#[derive(Clone, Copy)]
pub(super) struct Flag {
    /// A name of one letter is the short form.
    names: &'static [&'static str],
    /// Separated by spaces.
    variables: &'static str,
    /// `true` or `false` for a switch.
    default: &'static str,
    /// Empty hides it.
    help: &'static str,
}

macro_rules! flags {
    ($($constant:ident = $names:expr, $variables:literal, $default:expr, $help:literal;)*) => {
        $(pub(super) const $constant: Flag =
            Flag { names: &$names, variables: $variables, default: $default, help: $help };)*
        const ALL: &[Flag] = &[$($constant),*];
    };
}

flags! {
    RUNTIME = ["runtime", "r"], "RUNTIME", "docker", "The engine: containerd, crio or docker";
    INSTALL_DIR = ["toolkit-install-dir", "root"], "TOOLKIT_INSTALL_DIR ROOT", DEFAULT_INSTALL_DIRECTORY,
        "The directory that gets `toolkit`; it must have the same path on the host";
    PID_FILE = ["pid-file"], "TOOLKIT_PID_FILE PID_FILE", "/run/nvidia/toolkit/toolkit.pid",
        "Locked while the installer runs";
    NO_DAEMON = ["no-daemon", "n"], "NO_DAEMON", "false", "Exit after the install";
    CLEANUP_ON_EXIT = ["cleanup-on-exit"], "CLEANUP_ON_EXIT", "false",
        "Revert the engine's config, and restart it, when the daemon is told to stop";
    CHECK_READY = ["check-ready"], "", "false",
        "Install nothing; succeed if the daemon with this pid file runs and all is in place";
    DEBUG = ["debug"], "TOOLKIT_DEBUG", "false", "Also report the daemon's checks that find nothing";
    IGNORE_ERRORS = ["ignore-errors"], "", "false", "";

    DRIVER_ROOT = ["driver-root", "nvidia-driver-root"], "NVIDIA_DRIVER_ROOT DRIVER_ROOT",
        OPERATOR_ROOT, "The driver root, on the host";
    DRIVER_ROOT_HERE = ["driver-root-ctr-path"], "DRIVER_ROOT_CTR_PATH", "",
        "The driver root, as the installer sees it";
    DEV_ROOT = ["dev-root"], "NVIDIA_DEV_ROOT DEV_ROOT", "", "The directory that holds the driver's `dev`, on the host";
    DEV_ROOT_HERE = ["dev-root-ctr-path"], "DEV_ROOT_CTR_PATH", "", "That directory, as the installer sees it";

    CDI_ENABLED = ["cdi-enabled", "enable-cdi"], "CDI_ENABLED ENABLE_CDI", "false",
        "Write the CDI spec for management containers";
    CDI_OUTPUT_DIR = ["cdi-output-dir"], "CDI_OUTPUT_DIR", DYNAMIC_DIRECTORY, "Where; empty turns CDI off";
    CDI_KIND = ["cdi-kind"], "CDI_KIND", MANAGEMENT_KIND, "The spec's kind";
    CREATE_DEVICE_NODES = ["create-device-nodes"], "CREATE_DEVICE_NODES", "control",
        "With CDI: control makes the missing device nodes, and none does not";

    NO_RUNTIME_CONFIG = ["no-runtime-config"], "NO_RUNTIME_CONFIG", "false",
        "Do not read, edit, restart or revert any engine";
    CONFIG = ["config"], "RUNTIME_CONFIG CONTAINERD_CONFIG DOCKER_CONFIG", "", "The engine's config file";
    DROP_IN = ["drop-in-config"], "RUNTIME_DROP_IN_CONFIG", "", "Its drop-in; empty edits the file itself";
    DROP_IN_ON_HOST = ["drop-in-config-host-path"], "RUNTIME_DROP_IN_CONFIG_HOST_PATH", "",
        "The drop-in's path on the host";
    SOCKET = ["socket"], "RUNTIME_SOCKET CONTAINERD_SOCKET DOCKER_SOCKET", "", "The engine's socket";
    CONFIG_SOURCES = ["config-source", "config-sources"], "RUNTIME_CONFIG_SOURCES RUNTIME_CONFIG_SOURCE",
        "command,file", "Where to learn the default handler's options: command, file or file=PATH";
    EXECUTABLE_PATH = ["executable-path"], "RUNTIME_EXECUTABLE_PATH", "", "The engine's program, on the host";
    HOST_ROOT = ["host-root"], "HOST_ROOT_MOUNT", "",
        "Where the host's / is mounted; by default /host, or / if there is no such directory";
    RESTART_MODE = ["restart-mode"], "RUNTIME_RESTART_MODE", "",
        "signal, systemd or none; by default systemd for CRI-O and otherwise signal, unless that would stop containers";
    RESTART = ["restart"], "", "false", "Restart the engine even if that stops containers, as an explicit --restart-mode does";
    RESTART_TIMEOUT = ["restart-timeout"], "RUNTIME_RESTART_TIMEOUT", "120",
        "Seconds that the engine may take to come back, before its old config is restored";
    RUNTIME_NAME = ["runtime-name", "nvidia-runtime-name", "runtime-class"],
        "NVIDIA_RUNTIME_NAME CONTAINERD_RUNTIME_CLASS DOCKER_RUNTIME_NAME", "nvidia", "The handler's name";
    SET_AS_DEFAULT = ["set-as-default"],
        "NVIDIA_RUNTIME_SET_AS_DEFAULT CONTAINERD_SET_AS_DEFAULT DOCKER_SET_AS_DEFAULT", "true",
        "Make it the engine's default";
    CDI_IN_RUNTIME = ["enable-cdi-in-runtime"], "RUNTIME_ENABLE_CDI", "false",
        "Turn on CDI in the engine; --cdi-enabled implies it";
    RUNTIME_TYPE = ["runtime-type"], "CONTAINERD_RUNTIME_TYPE", "",
        "containerd: the shim of a handler that inherits none";
    LEGACY_CONFIG = ["use-legacy-config"], "CONTAINERD_USE_LEGACY_CONFIG", "false",
        "containerd: start a config at version 1";
    HANDLER_ANNOTATIONS = ["nvidia-container-runtime-modes.cdi.annotation-prefixes"],
        "NVIDIA_CONTAINER_RUNTIME_MODES_CDI_ANNOTATION_PREFIXES", "",
        "containerd: the annotations to pass to the runtime";
    CRIO_MODE = ["config-mode"], "CRIO_CONFIG_MODE", "config", "CRI-O: config, or hook to write a hook file instead";
    HOOKS_DIR = ["hooks-dir"], "CRIO_HOOKS_DIR", "/usr/share/containers/oci/hooks.d", "The hook file's directory";
    HOOK_FILENAME = ["hook-filename"], "CRIO_HOOK_FILENAME", "oci-nvidia-hook.json", "The hook file's name";

    ON_GPU_FAILURE = ["on-gpu-failure"], "ON_GPU_FAILURE", "",
        "refuse, or start-without-gpu: what to do when a container requests a GPU and the driver or config is broken";
    MODE = [keys::MODE.name, "nvidia-container-runtime-mode"], "NVIDIA_CONTAINER_RUNTIME_MODE", "",
        "Sets that key of config.toml";
    LOG_LEVEL = [keys::LOG_LEVEL.name, "nvidia-container-runtime-debug-log-level"],
        "NVIDIA_CONTAINER_RUNTIME_LOG_LEVEL", "", "Sets that key";
    LOG_FILE = [keys::DEBUG.name, "nvidia-container-runtime-debug"], "NVIDIA_CONTAINER_RUNTIME_DEBUG", "",
        "Sets that key";
    RUNTIMES = [keys::RUNTIMES.name], "NVIDIA_CONTAINER_RUNTIME_RUNTIMES", "",
        "Sets that key; by default the engine's own runtime comes first";
    DEFAULT_KIND = [keys::DEFAULT_KIND.name],
        "NVIDIA_CONTAINER_RUNTIME_MODES_CDI_DEFAULT_KIND", "", "Sets that key";
    ANNOTATION_PREFIXES = [keys::ANNOTATION_PREFIXES.name],
        "NVIDIA_CONTAINER_RUNTIME_MODES_CDI_ANNOTATION_PREFIXES", "", "Sets that key";
    SKIP_MODE_DETECTION = [keys::SKIP_MODE_DETECTION.name],
        "NVIDIA_CONTAINER_RUNTIME_HOOK_SKIP_MODE_DETECTION", "true", "Sets that key";
    CLI_LOG_FILE = [keys::CLI_DEBUG.name, "nvidia-container-cli-debug"], "NVIDIA_CONTAINER_CLI_DEBUG", "",
        "Sets that key";
    ACCEPT_ENV = [keys::ACCEPT_UNPRIVILEGED_ENV.name],
        "ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED", "false", "Sets that key, which is otherwise left unset";
    ACCEPT_MOUNTS = [keys::ACCEPT_VOLUME_MOUNTS.name],
        "ACCEPT_NVIDIA_VISIBLE_DEVICES_AS_VOLUME_MOUNTS", "false", "Sets that key";
    FEATURES = ["opt-in-features"], "NVIDIA_CONTAINER_TOOLKIT_OPT_IN_FEATURES", "",
        "Turns these keys of [features] on";

    NRI = ["enable-nri-plugin", "p"], "ENABLE_NRI_PLUGIN", "false",
        "Give pods the CDI devices that their annotations name, and leave the engine's config alone";
    NRI_SOCKET = ["nri-socket"], "NRI_SOCKET", nri::DEFAULT_SOCKET, "The engine's NRI socket";
    NRI_INDEX = ["nri-plugin-index"], "NRI_PLUGIN_INDEX", "10",
        "The plugin's place among the engine's plugins, from 0 to 99";
    NRI_NAMESPACE = ["nri-namespace"], "NRI_NAMESPACE", "",
        "Pods in this namespace may have management devices; required with NRI";
    NRI_MANAGEMENT = ["nri-management-cdi-device-namespaces"], "NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES",
        "", "So may pods in these";
    NRI_ALLOWED = ["nri-allowed-namespaces"], "NRI_ALLOWED_NAMESPACES", "",
        "Only pods in these namespaces, and in those above, may ask for devices by annotation; * means all";

    // Accepted for the sake of existing manifests. The source is always the running program.
    SOURCE_ROOT = ["toolkit-source-root"], "", "", "";
    PACKAGE_TYPE = ["toolkit-package-type"], "", "", "";
    CONFIG_OVERRIDE = ["runtime-config-override"], "", "", "";
}

/// The flags that each set one key of config.toml.
pub(super) const CONFIG_KEYS: [(Flag, Key); 11] = [
    (ACCEPT_ENV, keys::ACCEPT_UNPRIVILEGED_ENV),
    (ACCEPT_MOUNTS, keys::ACCEPT_VOLUME_MOUNTS),
    (ANNOTATION_PREFIXES, keys::ANNOTATION_PREFIXES),
    (CLI_LOG_FILE, keys::CLI_DEBUG),
    (DEFAULT_KIND, keys::DEFAULT_KIND),
    (LOG_FILE, keys::DEBUG),
    (LOG_LEVEL, keys::LOG_LEVEL),
    (MODE, keys::MODE),
    (ON_GPU_FAILURE, keys::ON_GPU_FAILURE),
    (RUNTIMES, keys::RUNTIMES),
    (SKIP_MODE_DETECTION, keys::SKIP_MODE_DETECTION),
];

pub(super) struct Flags(ArgMatches);

impl Flag {
    fn name(self) -> &'static str {
        self.names[0]
    }

    fn arg(self) -> Arg {
        let mut help = self.help.to_owned();
        for (label, text) in [("default", self.default), ("env", self.variables)] {
            if !text.is_empty() && text != "false" {
                help += &format!(" [{label}: {}]", text.replace(' ', ", "));
            }
        }
        let mut arg = Arg::new(self.name()).long(self.name()).help(help);
        arg = arg
            .action(ArgAction::Append)
            .value_name("VALUE")
            .hide(self.help.is_empty());
        for &name in &self.names[1..] {
            arg = match name.parse::<char>() {
                Ok(letter) => arg.short(letter),
                Err(_) => arg.visible_alias(name),
            };
        }
        if matches!(self.default, "true" | "false") {
            arg = arg.num_args(0..=1).require_equals(true).value_name("BOOL");
            arg = arg.default_missing_value("true");
        }
        arg
    }

    /// The flag, and the variable that may have stood in for it.
    pub(super) fn label(self) -> String {
        match self
            .variables
            .split(' ')
            .find(|name| std::env::var_os(name).is_some())
        {
            Some(variable) => format!("--{} ({variable})", self.name()),
            None => format!("--{}", self.name()),
        }
    }

    pub(super) fn refuse(self, value: &str, remedy: &str) -> Problem {
        Problem::invalid(format!("{} cannot be {value:?}", self.label()), remedy)
    }
}

pub(crate) fn command() -> Command {
    Command::new("nvidia-ctk-installer")
        .about("Installs the toolkit on a node, and keeps it in repair (gpukit)")
        .version(TOOLKIT_VERSION)
        .next_line_help(true)
        .args(ALL.iter().map(|flag| flag.arg()))
}

impl Flags {
    pub(super) fn parse(arguments: impl Iterator<Item = OsString>) -> Self {
        Self(command().get_matches_from(arguments))
    }

    /// Each value that the user gave, even an empty one.
    fn given(&self, flag: Flag) -> Option<Vec<String>> {
        let variable = || flag.variables.split_whitespace().find_map(std::env::var_os);
        match self.0.get_many::<String>(flag.name()) {
            Some(values) => Some(values.cloned().collect()),
            None => Some(vec![variable()?.to_string_lossy().into_owned()]),
        }
    }

    pub(super) fn is_given(&self, flag: Flag) -> bool {
        self.given(flag).is_some()
    }

    /// Empty only if it has no default, or if `flag` was given as empty.
    pub(super) fn exact(&self, flag: Flag) -> String {
        let last = self.given(flag).and_then(|mut values| values.pop());
        last.unwrap_or_else(|| flag.default.to_owned())
    }

    /// Charts set a variable to nothing when they mean its default.
    pub(super) fn text(&self, flag: Flag) -> String {
        let text = Some(self.exact(flag)).filter(|text| !text.is_empty());
        text.unwrap_or_else(|| flag.default.to_owned())
    }

    pub(super) fn optional(&self, flag: Flag) -> Option<String> {
        Some(self.text(flag)).filter(|text| !text.is_empty())
    }

    pub(super) fn switch(&self, flag: Flag) -> Result<bool> {
        let text = self.exact(flag);
        switch::parse(&text).map_err(|remedy| flag.refuse(&text, remedy))
    }

    pub(super) fn list(&self, flag: Flag) -> Vec<String> {
        let lists = self
            .given(flag)
            .unwrap_or_else(|| vec![flag.default.to_owned()]);
        let items = lists.iter().flat_map(|list| comma_list(list));
        items.map(str::to_owned).collect()
    }

    /// Absolute, and without a final slash.
    pub(super) fn path(&self, flag: Flag) -> Option<PathBuf> {
        let path = std::path::absolute(self.optional(flag)?).ok()?;
        Some(path.components().collect())
    }
}
