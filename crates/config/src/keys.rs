//! Every key of config.toml, with its type and default.

use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key {
    /// With its tables, joined by dots.
    pub name: &'static str,
    pub kind: Kind,
}

/// A key's type, holding its default.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Flag(bool),
    Text(&'static str),
    /// An absolute path, or by default empty.
    Path,
    /// One of these words; the first is the default.
    Choice(&'static [&'static str]),
    List(&'static [&'static str]),
    /// From 1 to [`MAX_SECONDS`].
    Seconds(u32),
}

impl Kind {
    pub fn default_value(self) -> Value {
        match self {
            Self::Flag(flag) => json!(flag),
            Self::Text(text) => json!(text),
            Self::Path => json!(""),
            Self::Choice(words) => json!(words.first()),
            Self::List(items) => json!(items),
            Self::Seconds(seconds) => json!(seconds),
        }
    }
}

pub(crate) const MAX_SECONDS: u32 = 3600;

macro_rules! keys {
    ($($constant:ident = $name:literal: $kind:expr;)*) => {
        $(pub const $constant: Key = Key { name: $name, kind: $kind };)*
        pub const KEYS: &[Key] = &[$($constant),*];
    };
}

use Kind::{Choice, Flag, List, Path, Seconds, Text};

keys! {
    ACCEPT_VOLUME_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts": Flag(false);
    ACCEPT_UNPRIVILEGED_ENV = "accept-nvidia-visible-devices-envvar-when-unprivileged": Flag(true);
    DISABLE_REQUIRE = "disable-require": Flag(false);
    SUPPORTED_CAPABILITIES = "supported-driver-capabilities":
        Text("compat32,compute,display,graphics,ngx,utility,video");
    SWARM_RESOURCE = "swarm-resource": Text("");

    CLI_DEBUG = "nvidia-container-cli.debug": Text("");
    CLI_ENVIRONMENT = "nvidia-container-cli.environment": List(&[]);
    CLI_LDCACHE = "nvidia-container-cli.ldcache": Text("");
    CLI_LDCONFIG = "nvidia-container-cli.ldconfig": Text("@/sbin/ldconfig");
    LOAD_KMODS = "nvidia-container-cli.load-kmods": Flag(true);
    NO_CGROUPS = "nvidia-container-cli.no-cgroups": Flag(false);
    CLI_NO_PIVOT = "nvidia-container-cli.no-pivot": Flag(false);
    CLI_PATH = "nvidia-container-cli.path": Text("");
    ROOT = "nvidia-container-cli.root": Path;
    CLI_USER = "nvidia-container-cli.user": Text("");

    DEBUG = "nvidia-container-runtime.debug": Text("/dev/null");
    LOG_LEVEL = "nvidia-container-runtime.log-level": Text("info");
    MODE = "nvidia-container-runtime.mode": Choice(&["auto", "jit-cdi", "cdi", "legacy", "csv"]);
    RUNTIMES = "nvidia-container-runtime.runtimes": List(&["runc", "crun"]);
    ANNOTATION_PREFIXES = "nvidia-container-runtime.modes.cdi.annotation-prefixes":
        List(&["cdi.k8s.io/"]);
    DEFAULT_KIND = "nvidia-container-runtime.modes.cdi.default-kind": Text("nvidia.com/gpu");
    SPEC_DIRS = "nvidia-container-runtime.modes.cdi.spec-dirs": List(&["/etc/cdi", gpukit_model::cdi::DYNAMIC_DIRECTORY]);
    CSV_COMPAT_ROOT = "nvidia-container-runtime.modes.csv.compat-container-root": Text("");
    CSV_MOUNT_SPEC_PATH = "nvidia-container-runtime.modes.csv.mount-spec-path":
        Text("/etc/nvidia-container-runtime/host-files-for-container.d");
    DISABLED_HOOKS = "nvidia-container-runtime.modes.jit-cdi.nvcdi-disable-hooks": List(&[]);
    FEATURE_FLAGS = "nvidia-container-runtime.modes.jit-cdi.nvcdi-feature-flags": List(&[]);
    LEGACY_CUDA_COMPAT_MODE = "nvidia-container-runtime.modes.legacy.cuda-compat-mode":
        Text("ldconfig");

    HOOK_PATH = "nvidia-container-runtime-hook.path": Text("nvidia-container-runtime-hook");
    SKIP_MODE_DETECTION = "nvidia-container-runtime-hook.skip-mode-detection": Flag(false);
    CTK_PATH = "nvidia-ctk.path": Text("nvidia-ctk");

    ALLOW_COMPAT_FROM_CONTAINER = "features.allow-cuda-compat-libs-from-container": Flag(false);
    ALLOW_CONTAINER_LDCONFIG = "features.allow-ldconfig-from-container": Flag(false);
    ALLOW_UNKNOWN_OCI_FIELDS = "features.allow-unknown-oci-spec-fields": Flag(false);
    DISABLE_LEGACY_COMPAT_HOOK = "features.disable-cuda-compat-lib-hook": Flag(false);
    DISABLE_IMEX_CREATION = "features.disable-imex-channel-creation": Flag(false);
    IGNORE_IMEX_REQUESTS = "features.ignore-imex-channel-requests": Flag(false);
    NO_ADDITIONAL_GIDS = "features.no-additional-gids-for-device-nodes": Flag(false);

    CUDA_COMPAT = "gpukit.cuda-compat": Flag(true);
    DEV_ROOT = "gpukit.dev-root": Path;
    DISCOVERY_TIMEOUT = "gpukit.discovery-timeout-seconds": Seconds(30);
    DRIVER_CONTAINER = "gpukit.driver-container": Flag(false);
    ON_GPU_FAILURE = "gpukit.on-gpu-failure": Choice(&["refuse", "start-without-gpu"]);
}
