//! The one table of keys: those of config.toml, of the device plugin's file, and of `gpukit set`.
//!
//! The readers of both files, `nvidia-ctk config`, the settings commands, the JSON Schema and the
//! reference page all work from it, so a new key is one entry:
//!
//! ```text
//! /// What it means, for `gpukit settings` and the reference page.
//! CONSTANT = key("its.name.in.the.file", Flag(false))
//!     .setting("its.name.for.gpukit-set")     optional
//!     => field: Type = conversion;            what code reads; the conversion is optional
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use gpukit_model::capability::Capabilities;
use gpukit_model::cdi::{DYNAMIC_DIRECTORY, GPU_KIND};
use gpukit_model::comma_list;
use gpukit_model::inventory::{CSV_DIRECTORY, CsvSettings, DriverSettings};
use gpukit_model::mig_name::ProfileName;
use gpukit_model::platform::Platform;
use gpukit_model::request::{RequestRules, UnprivilegedEnv};
use gpukit_model::version::parse_number;
use serde_json::Value;

use crate::schema::Kind::{
    Any, Choice, Choices, Flag, Integer, List, Namespaces, Numbers, Path, Table, Tables, Text,
};
use crate::schema::{File, Key, KeyValues, key, setting};
use crate::types::{
    DiscoveryStrategy, IdStrategy, ListStrategy, MigStrategy, Mode, OnGpuFailure, Policy,
    ResourceName, Selection,
};

pub const DEFAULT_ANNOTATION_PREFIX: &str = "cdi.k8s.io/";

/// Defines a constant for each entry, [`KEYS`], and a struct for each section. A field in
/// parentheses is computed from several keys, by the function that it names.
macro_rules! table {
    ($(
        $(#[$about:meta])*
        struct $name:ident in $file:ident ($($group:ident: $group_type:ty = $gather:expr),*) {$(
            $(#[doc = $meaning:literal])+
            $constant:ident = $key:expr $(=> $field:ident: $type:ty $(= $convert:expr)?)?;
        )*}
    )*) => {
        pub const KEYS: &[Key] = &[$($($constant,)*)*];
        $(
            $($(#[doc = $meaning])+ pub const $constant: Key = Key {
                file: File::$file,
                meaning: concat!($($meaning),+).trim_ascii(),
                ..$key
            };)*

            $(#[$about])*
            #[derive(Debug, Clone, PartialEq, Eq)]
            pub struct $name {
                $(pub $group: $group_type,)*
                $($(pub $field: $type,)?)*
            }

            impl $name {
                /// `values` must have passed [`Key::check`].
                pub fn new(values: &KeyValues) -> Self {
                    Self {
                        $($group: $gather(values),)*
                        $($($field: $(($convert))?($constant.read(values)),)?)*
                    }
                }
            }

            impl Default for $name {
                fn default() -> Self {
                    Self::new(&KeyValues::new())
                }
            }
        )*
    };
}

table! {
    /// The values of config.toml. Its keys are NVIDIA's, and ours are in the table `[gpukit]`.
    struct Config in Toml (requests: RequestRules = request_rules, driver: DriverSettings = driver) {
        /// A container may ask for GPUs with mounts under /var/run/nvidia-container-devices.
        ACCEPT_VOLUME_MOUNTS = key("accept-nvidia-visible-devices-as-volume-mounts", Flag(false))
            .setting("nvidia-container-runtime.visible-devices-as-volume-mounts").setting_default("true");
        /// An unprivileged container may ask for GPUs with NVIDIA_VISIBLE_DEVICES. While this is
        /// unset it may, except that a pod gets only what it was allocated.
        ACCEPT_UNPRIVILEGED_ENV = key("accept-nvidia-visible-devices-envvar-when-unprivileged", Flag(true))
            .setting("nvidia-container-runtime.visible-devices-envvar-when-unprivileged").setting_default("false");
        /// Do not check an image's NVIDIA_REQUIRE_ variables.
        DISABLE_REQUIRE = key("disable-require", Flag(false)).in_default_file()
            .setting("nvidia-container-runtime.disable-require") => disable_require: bool;
        /// The capabilities that NVIDIA_DRIVER_CAPABILITIES may name.
        SUPPORTED_CAPABILITIES =
            key("supported-driver-capabilities", Text("compat32,compute,display,graphics,ngx,utility,video"))
            .rule(is_capabilities, "\"all\" or a part of \"compat32,compute,display,graphics,ngx,utility,video\"")
            .in_default_file()
            .setting("nvidia-container-runtime.supported-driver-capabilities") => supported_capabilities: Capabilities = capabilities;
        /// Variables by which Docker Swarm names a container's GPUs, separated by commas.
        SWARM_RESOURCE = key("swarm-resource", Text("")).example("DOCKER_RESOURCE_GPU")
            .setting("nvidia-container-runtime.swarm-resource");

        /// The file that the prestart hook and nvidia-container-cli log to.
        CLI_DEBUG = key("nvidia-container-cli.debug", Text("")).example("/var/log/nvidia-container-toolkit.log")
            .setting("nvidia-container-runtime.hook-debug")
            => cli_debug_file: Option<PathBuf> = log_file;
        /// No effect.
        CLI_ENVIRONMENT = key("nvidia-container-cli.environment", List(&[])).in_default_file();
        /// No effect.
        CLI_LDCACHE = key("nvidia-container-cli.ldcache", Text("")).example("/etc/ld.so.cache");
        /// No effect.
        CLI_LDCONFIG = key("nvidia-container-cli.ldconfig", Text("@/sbin/ldconfig")).in_default_file();
        /// Load the driver's kernel modules if they are missing.
        LOAD_KMODS = key("nvidia-container-cli.load-kmods", Flag(true)).in_default_file()
            .setting("nvidia-container-runtime.load-kmods");
        /// The prestart hook and nvidia-container-cli leave the device cgroup alone.
        NO_CGROUPS = key("nvidia-container-cli.no-cgroups", Flag(false))
            .setting("nvidia-container-runtime.no-cgroups") => no_cgroups: bool;
        /// No effect.
        CLI_NO_PIVOT = key("nvidia-container-cli.no-pivot", Flag(false));
        /// No effect.
        CLI_PATH = key("nvidia-container-cli.path", Text("")).example("/usr/bin/nvidia-container-cli");
        /// The directory that the driver is installed under. Setting it stops the search for one.
        ROOT = key("nvidia-container-cli.root", Path("")).example("/run/nvidia/driver")
            .setting("nvidia-container-runtime.driver-root");
        /// No effect.
        CLI_USER = key("nvidia-container-cli.user", Text("")).example("root:video");

        /// The file that the runtime logs to.
        DEBUG = key("nvidia-container-runtime.debug", Text("/dev/null"))
            .example("/var/log/nvidia-container-runtime.log")
            .setting("nvidia-container-runtime.debug") => debug_file: Option<PathBuf> = log_file;
        /// How much the runtime logs.
        LOG_LEVEL = key("nvidia-container-runtime.log-level", Text("info")).in_default_file()
            .setting("nvidia-container-runtime.log-level")
            .setting_kind(Choice(&["error", "warn", "warning", "info", "debug", "trace"])) => log_level: String;
        /// How GPUs are injected: from the driver as found (auto, jit-cdi), from CDI specs on disk
        /// (cdi), filtered by NVIDIA_DRIVER_CAPABILITIES (legacy), or by Jetson's CSV files even where
        /// no Jetson is detected (csv).
        MODE = key("nvidia-container-runtime.mode", Choice(Mode::WORDS)).in_default_file()
            .setting("nvidia-container-runtime.mode") => mode: Mode;
        /// The low-level runtimes. The first that is installed is used.
        RUNTIMES = key("nvidia-container-runtime.runtimes", List(&["runc", "crun"])).in_default_file()
            .rule(names_a_runtime, "name a runtime, as in [\"runc\"]")
            .setting("nvidia-container-runtime.runtimes") => runtimes: Vec<String> = non_empty;
        /// The prefixes of the annotations that name CDI devices.
        ANNOTATION_PREFIXES =
            key("nvidia-container-runtime.modes.cdi.annotation-prefixes", List(&[DEFAULT_ANNOTATION_PREFIX]))
            .in_default_file()
            .setting("nvidia-container-runtime.cdi-annotation-prefixes");
        /// The CDI kind of a plain id, in the mode cdi.
        DEFAULT_KIND = key("nvidia-container-runtime.modes.cdi.default-kind", Text(GPU_KIND)).in_default_file()
            .setting("nvidia-container-runtime.cdi-default-kind")
            => default_kind: String;
        /// The directories of CDI specs. A later one outranks an earlier one.
        SPEC_DIRS = key("nvidia-container-runtime.modes.cdi.spec-dirs", List(&["/etc/cdi", DYNAMIC_DIRECTORY]))
            .in_default_file()
            .setting("nvidia-container-runtime.cdi-spec-dirs") => spec_dirs: Vec<PathBuf>;
        /// On Jetson Orin, where an image keeps its forward-compatible `libcuda`, if not in
        /// `/usr/local/cuda/compat_orin`.
        CSV_COMPAT_ROOT = key("nvidia-container-runtime.modes.csv.compat-container-root", Text(""));
        /// On Jetson, the directory of the CSV files that list the driver.
        CSV_MOUNT_SPEC_PATH = key(
            "nvidia-container-runtime.modes.csv.mount-spec-path",
            Text(CSV_DIRECTORY),
        ).in_default_file();
        /// The steps of the hook to leave out, on all but the legacy routes.
        DISABLED_HOOKS = key("nvidia-container-runtime.modes.jit-cdi.nvcdi-disable-hooks", List(&[]))
            .setting("nvidia-container-runtime.disable-hooks") => disabled_hooks: Vec<String>;
        /// NVIDIA's feature flags for CDI specs, on all but the legacy routes.
        FEATURE_FLAGS = key("nvidia-container-runtime.modes.jit-cdi.nvcdi-feature-flags", List(&[]))
            .setting("nvidia-container-runtime.feature-flags") => feature_flags: Vec<String>;
        /// The value disabled switches CUDA forward compatibility off on the legacy routes.
        LEGACY_CUDA_COMPAT_MODE = key("nvidia-container-runtime.modes.legacy.cuda-compat-mode", Text("ldconfig"))
            .in_default_file()
            .setting("nvidia-container-runtime.legacy-cuda-compat-mode")
            => legacy_cuda_compat: bool = |mode: String| mode != "disabled";

        /// No effect.
        HOOK_PATH = key("nvidia-container-runtime-hook.path", Text("nvidia-container-runtime-hook"))
            .in_default_file();
        /// The prestart hook serves requests whatever the mode is.
        SKIP_MODE_DETECTION = key("nvidia-container-runtime-hook.skip-mode-detection", Flag(false))
            .in_default_file()
            .setting("nvidia-container-runtime.skip-mode-detection") => skip_mode_detection: bool;
        /// No effect.
        CTK_PATH = key("nvidia-ctk.path", Text("nvidia-ctk")).in_default_file();

        /// No effect.
        ALLOW_COMPAT_FROM_CONTAINER = key("features.allow-cuda-compat-libs-from-container", Flag(false));
        /// No effect.
        ALLOW_CONTAINER_LDCONFIG = key("features.allow-ldconfig-from-container", Flag(false));
        /// No effect.
        ALLOW_UNKNOWN_OCI_FIELDS = key("features.allow-unknown-oci-spec-fields", Flag(false));
        /// Switch CUDA forward compatibility off on the legacy routes.
        DISABLE_LEGACY_COMPAT_HOOK = key("features.disable-cuda-compat-lib-hook", Flag(false))
            .setting("nvidia-container-runtime.disable-cuda-compat-lib-hook") => legacy_compat_hook: bool = negated;
        /// Do not create the device nodes of IMEX channels.
        DISABLE_IMEX_CREATION = key("features.disable-imex-channel-creation", Flag(false))
            .setting("nvidia-container-runtime.disable-imex-channel-creation")
            => create_imex_channels: bool = negated;
        /// Ignore containers' requests for IMEX channels.
        IGNORE_IMEX_REQUESTS = key("features.ignore-imex-channel-requests", Flag(false))
            .setting("nvidia-container-runtime.ignore-imex-channel-requests");
        /// Do not add the groups that own the device nodes to a container's process.
        NO_ADDITIONAL_GIDS = key("features.no-additional-gids-for-device-nodes", Flag(false))
            .setting("nvidia-container-runtime.no-additional-gids-for-device-nodes") => additional_gids: bool = negated;

        /// Use an image's CUDA forward-compatibility libraries when they are newer than the driver.
        CUDA_COMPAT = key("gpukit.cuda-compat", Flag(true)).setting("nvidia-container-runtime.cuda-compat")
            => cuda_compat: bool;
        /// The directory that holds the driver's dev directory. It is searched for unless this is set.
        DEV_ROOT = key("gpukit.dev-root", Path(""));
        /// How long NVML may take. Eight GPUs without persistence mode can need over 20 seconds.
        DISCOVERY_TIMEOUT = key("gpukit.discovery-timeout-seconds", Integer { default: 30, least: 1, most: 3600 })
            .setting("nvidia-container-runtime.discovery-timeout-seconds");
        /// The driver root belongs to a driver container. /run/nvidia/driver and the roots in
        /// driver-ready always do.
        DRIVER_CONTAINER = key("gpukit.driver-container", Flag(false));
        /// Refuse a container that asks for a GPU that another container or a process holds.
        EXCLUSIVE_GPUS = key("gpukit.exclusive-gpus", Flag(false))
            .setting("nvidia-container-runtime.exclusive-gpus") => exclusive_gpus: bool;
        /// What to do when a container requests a GPU and the driver or the config is broken.
        ON_GPU_FAILURE = key("gpukit.on-gpu-failure", Choice(OnGpuFailure::WORDS))
            .setting("nvidia-container-runtime.on-gpu-failure") => on_gpu_failure: OnGpuFailure;
    }

    /// The values of the device plugin's file. Its keys are those of NVIDIA's plugin.
    struct PluginConfig in Plugin (time_slicing: Sharing = time_slicing, mps: Sharing = mps) {
        /// The format of the file.
        VERSION = key("version", Text("v1")).rule(|version| version == "v1" || version == "", "v1");
        /// Which resources MIG devices are offered as.
        MIG_STRATEGY = key("flags.migStrategy", Choice(MigStrategy::WORDS)) => mig_strategy: MigStrategy;
        /// nvidia-device-plugin exits if there is no driver at its start, instead of waiting for one.
        FAIL_ON_INIT_ERROR = key("flags.failOnInitError", Flag(true)) => fail_on_init_error: bool;
        /// The driver root on the host. It is searched for unless this is set.
        PLUGIN_DRIVER_ROOT = key("flags.nvidiaDriverRoot", Path("")) => driver_root: Option<PathBuf> = path;
        /// The directory on the host that holds the driver's dev directory.
        PLUGIN_DEV_ROOT = key("flags.nvidiaDevRoot", Path("")) => dev_root: Option<PathBuf> = path;
        /// Give containers GDRCopy.
        GDRCOPY = key("flags.gdrcopyEnabled", Flag(false)) => gdrcopy: bool;
        /// Give containers GPUDirect Storage.
        GDS = key("flags.gdsEnabled", Flag(false)) => gds: bool;
        /// Give containers the InfiniBand devices.
        MOFED = key("flags.mofedEnabled", Flag(false)) => mofed: bool;
        /// No effect, since the platform is detected.
        DISCOVERY_STRATEGY = key("flags.deviceDiscoveryStrategy", Choice(DiscoveryStrategy::WORDS));
        /// The host's directory that the pods of nvidia-device-plugin and mps-control-daemon have at
        /// /mps. Unless it is set there, MPS uses /run/nvidia/mps.
        MPS_ROOT = key("flags.mpsRoot", Text("")) => mps_root: Option<PathBuf> = path;
        /// gpu-feature-discovery writes a NodeFeature object instead of a file.
        NODE_FEATURE_API = key("flags.useNodeFeatureAPI", Any) => use_node_feature_api: Value;
        /// The other options of gpu-feature-discovery.
        GFD = key("flags.gfd", Any) => gfd: Value;

        /// gpukit's own: `gpukit agent` offers GPUs by dynamic resource allocation.
        DRA = key("dra.enabled", Flag(false)) => dra: bool;
        /// The GPUs that DRA offers instead of the device plugin: all, which is the default, a
        /// count, or a list of indices and UUIDs.
        DRA_DEVICES = key("dra.devices", Any)
            .rule(|devices| Selection::read_gpus(devices).is_some(), "all, a count, or a list of the UUIDs and indices of whole GPUs")
            => dra_devices: Selection = |devices| Selection::read(&devices).unwrap_or(Selection::All);

        /// Tell the kubelet the device nodes of a pod's GPUs, so that they outlive a cgroup update.
        PASS_DEVICE_SPECS = key("flags.plugin.passDeviceSpecs", Flag(false))
            .setting("kubelet-device-plugins.nvidia.pass-device-specs").setting_default("true")
            => pass_device_specs: bool;
        /// How the plugin tells the runtime which GPUs a pod was given.
        LIST_STRATEGY = key("flags.plugin.deviceListStrategy", Choices(ListStrategy::WORDS))
            .setting("kubelet-device-plugins.nvidia.device-list-strategy").setting_default("volume-mounts")
            .setting_kind(Choices(&["envvar", "volume-mounts", "cdi-cri"])) => list_strategies: Vec<ListStrategy>;
        /// How GPUs are named in that list.
        ID_STRATEGY = key("flags.plugin.deviceIDStrategy", Choice(IdStrategy::WORDS))
            .setting("kubelet-device-plugins.nvidia.device-id-strategy").setting_default("index")
            .setting_kind(Choice(&["index", "uuid"])) => id_strategy: IdStrategy;
        /// Where the plugin's container has the driver root.
        CONTAINER_DRIVER_ROOT = key("flags.plugin.containerDriverRoot", Path("/driver-root"))
            => container_driver_root: PathBuf = |root| path(root).unwrap_or("/".into());
        /// The program on the host that CDI specs name as their hook.
        PLUGIN_HOOK_PATH = key("flags.plugin.nvidiaCTKPath", Path("")) => hook_path: Option<PathBuf> = path;
        /// The prefix of the annotations of the list strategy cdi-annotations.
        PLUGIN_ANNOTATION_PREFIX = key("flags.plugin.cdiAnnotationPrefix", Text(DEFAULT_ANNOTATION_PREFIX))
            => annotation_prefix: String = annotation_prefix;
        /// Whether shares are spread over the GPUs, or packed onto few.
        ALLOCATION_POLICY = key("flags.plugin.sharedDevicesAllocationPolicy", Choice(Policy::WORDS))
            => policy: Policy;

        /// The IMEX channels that every container gets.
        IMEX_CHANNELS = key("imex.channelIDs", Numbers) => imex_channels: Vec<u32>;
        /// Offer no GPU while one of those channels is missing.
        IMEX_REQUIRED = key("imex.required", Flag(false)) => imex_required: bool;
        /// No effect, but a warning.
        RESOURCES = key("resources", Any);

        /// The resources whose devices are shared.
        SHARES = key("sharing.timeSlicing.resources", Tables);
        /// Offer shares as nvidia.com/gpu.shared instead of nvidia.com/gpu.
        RENAME_BY_DEFAULT = key("sharing.timeSlicing.renameByDefault", Flag(false))
            .setting("kubelet-device-plugins.nvidia.time-slicing.rename-by-default").setting_default("true");
        /// Refuse a container that asks for several shares, which would buy it no more time.
        FAIL_GREATER_THAN_ONE = key("sharing.timeSlicing.failRequestsGreaterThanOne", Flag(false))
            .setting("kubelet-device-plugins.nvidia.time-slicing.fail-requests-greater-than-one")
            .setting_default("true");
        /// gpukit's own: the driver holds each container to its shares' part of a GPU's memory. It
        /// needs driver 615, cgroup v2 and a CDI list strategy.
        LIMIT_MEMORY = key("sharing.timeSlicing.limitMemory", Flag(false))
            .setting("kubelet-device-plugins.nvidia.time-slicing.limit-memory") => limit_memory: bool;

        /// The resources whose devices are shared by MPS, which outranks time-slicing.
        MPS_SHARES = key("sharing.mps.resources", Tables);
        /// Offer MPS shares as nvidia.com/gpu.shared instead of nvidia.com/gpu.
        MPS_RENAME_BY_DEFAULT = key("sharing.mps.renameByDefault", Flag(false))
            .setting("kubelet-device-plugins.nvidia.mps.rename-by-default").setting_default("true");
        /// Refuse a container that asks for several MPS shares. Without it, only a container's own
        /// variables hold it to its shares.
        MPS_FAIL_GREATER_THAN_ONE = key("sharing.mps.failRequestsGreaterThanOne", Flag(true));
        /// gpukit's own: one MPS server admits all users. Without it, a pod waits until those of
        /// other users have ended.
        MPS_MULTI_USER = key("sharing.mps.multiUser", Flag(true))
            .setting("kubelet-device-plugins.nvidia.mps.multi-user") => mps_multi_user: bool;
    }

    /// Some devices of a resource, each to be offered several times.
    struct Share in Plugin () {
        /// The resource. Each item must name one.
        SHARE_NAME = key("sharing.timeSlicing.resources[].name", Text(GPU_KIND))
            .rule(is_resource_name, ResourceName::FORM)
            => name: ResourceName = |name: String| name.parse().unwrap_or(ResourceName::gpu());
        /// How many shares each GPU is offered as.
        REPLICAS =
            key("sharing.timeSlicing.resources[].replicas", Integer { default: 2, least: 2, most: 2_147_483_647 })
            .setting("kubelet-device-plugins.nvidia.time-slicing.replicas").setting_default("2") => replicas: u32;
        /// The resource that the shares are offered as.
        SHARE_RENAME = key("sharing.timeSlicing.resources[].rename", Text(""))
            .rule(|name| name == "" || is_resource_name(name), ResourceName::FORM)
            => rename: Option<ResourceName> = |name: String| name.parse().ok();
        /// The devices that are shared: all, which is the default, a count, or a list of ids.
        SHARE_DEVICES = key("sharing.timeSlicing.resources[].devices", Any)
            .rule(|devices| Selection::read(devices).is_some(), Selection::FORM)
            => devices: Selection = |devices| Selection::read(&devices).unwrap_or(Selection::All);
    }

    /// The same for MPS.
    struct MpsShare in Plugin () {
        /// The resource. Each item must name one.
        MPS_SHARE_NAME = key("sharing.mps.resources[].name", Text(GPU_KIND))
            .rule(is_resource_name, ResourceName::FORM)
            => name: ResourceName = |name: String| name.parse().unwrap_or(ResourceName::gpu());
        /// How many MPS shares each GPU is offered as. Each has that part of its memory and threads.
        MPS_REPLICAS = key("sharing.mps.resources[].replicas", Integer { default: 2, least: 2, most: 48 })
            .setting("kubelet-device-plugins.nvidia.mps.replicas").setting_default("2") => replicas: u32;
        /// The resource that the shares are offered as.
        MPS_SHARE_RENAME = key("sharing.mps.resources[].rename", Text(""))
            .rule(|name| name == "" || is_resource_name(name), ResourceName::FORM)
            => rename: Option<ResourceName> = |name: String| name.parse().ok();
        /// The devices that are shared: all, which is the default, a count, or a list of ids.
        MPS_SHARE_DEVICES = key("sharing.mps.resources[].devices", Any)
            .rule(|devices| Selection::read(devices).is_some(), Selection::FORM)
            => devices: Selection = |devices| Selection::read(&devices).unwrap_or(Selection::All);
    }

    /// The settings that go into no config file.
    struct AgentConfig in Settings () {
        /// Offer the node's GPUs to the kubelet, by the plugin's systemd unit or else by `gpukit
        /// agent`. Pods that are running keep theirs.
        PLUGIN_ENABLED = setting("kubelet-device-plugins.nvidia.enabled", Flag(false)).setting_default("true");
        /// Whether pods share GPUs. Neither way isolates faults.
        SHARING_STRATEGY =
            setting("kubelet-device-plugins.nvidia.device-sharing-strategy", Choice(&["none", "time-slicing", "mps"]))
            .setting_default("none");
        /// mig partitions every GPU that can be, and offers the instances as nvidia.com/gpu. none
        /// turns MIG off. While this is unset, MIG is left alone.
        PARTITIONING =
            setting("kubelet-device-plugins.nvidia.device-partitioning-strategy", Choice(&["none", "mig"]));
        /// For a model such as "h100.80gb", a MIG profile or a number of instances. The default is 1.
        MIG_PROFILES = setting("kubelet-device-plugins.nvidia.mig.profile", Table)
            .rule(is_mig_profiles, "a profile such as 1g.10gb, or 1, 2, 3, 4 or 7, for a model such as \"h100.80gb\"")
            => mig_profiles: BTreeMap<String, String>;
        /// The XIDs that make no GPU unhealthy, or all for no health checks.
        DISABLED_HEALTH_CHECKS = setting("kubelet-device-plugins.nvidia.disable-health-checks", Text(""))
            .rule(is_xid_list, "all, or distinct XIDs joined by commas, as in 13,31")
            => disabled_health_checks: String;

        /// `gpukit agent` offers all GPUs by dynamic resource allocation, and none by its device
        /// plugin.
        DRA_DRIVER = setting("kubelet-dra-drivers.nvidia.enabled", Flag(false)) => dra_driver: bool;

        /// `gpukit agent` serves /metrics on this TCP address, without authentication. :PORT is
        /// every address of the node.
        METRICS_ADDRESS = setting("metrics.address", Text(""))
            .rule(is_listen_address, "an IP address and a port, as in 127.0.0.1:9400, or :9400")
            => metrics_address: String;

        /// `gpukit agent` gives containers the CDI devices that their pod's nvidia.cdi.k8s.io
        /// annotations name.
        NRI = setting("nri-plugin.enabled", Flag(false)) => nri: bool;
        /// Only pods here, and in the management namespaces, may ask for devices by annotation. The
        /// name * lets any pod ask, and so bypass the scheduler.
        NRI_NAMESPACES = setting("nri-plugin.allowed-namespaces", Namespaces) => nri_namespaces: Vec<String>;
        /// Pods here may ask for any device by annotation, also for management.nvidia.com/gpu.
        NRI_MANAGEMENT = setting("nri-plugin.management-namespaces", Namespaces)
            => nri_management_namespaces: Vec<String>;
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Sharing {
    pub rename_by_default: bool,
    pub fail_requests_greater_than_one: bool,
    pub shares: Vec<Share>,
}

/// The keys of one file, in the table's order.
pub fn of(file: File) -> impl Iterator<Item = Key> + Clone {
    KEYS.iter().copied().filter(move |key| key.file == file)
}

pub fn find(file: File, name: &str) -> Option<Key> {
    of(file).find(|key| key.name == name)
}

fn request_rules(values: &KeyValues) -> RequestRules {
    let unprivileged_env = values.get(ACCEPT_UNPRIVILEGED_ENV.name);
    let swarm_variables: String = SWARM_RESOURCE.read(values);
    RequestRules {
        unprivileged_env: UnprivilegedEnv::from_key(unprivileged_env.and_then(Value::as_bool)),
        accept_volume_mounts: ACCEPT_VOLUME_MOUNTS.read(values),
        annotation_prefixes: ANNOTATION_PREFIXES.read(values),
        swarm_variables: comma_list(&swarm_variables).map(str::to_owned).collect(),
        ignore_imex: IGNORE_IMEX_REQUESTS.read(values),
    }
}

fn driver(values: &KeyValues) -> DriverSettings {
    DriverSettings {
        root: path(ROOT.read(values)),
        dev_root: path(DEV_ROOT.read(values)),
        driver_container: DRIVER_CONTAINER.read(values),
        load_modules: LOAD_KMODS.read(values),
        timeout: Duration::from_secs(DISCOVERY_TIMEOUT.read(values)),
        platform: (MODE.read::<Mode>(values) == Mode::Csv).then_some(Platform::Tegra),
        csv: CsvSettings {
            directory: path(CSV_MOUNT_SPEC_PATH.read(values)).unwrap_or(CSV_DIRECTORY.into()),
            every_file: false,
            compat_directory: path(CSV_COMPAT_ROOT.read(values)),
        },
    }
}

fn mps(values: &KeyValues) -> Sharing {
    let shares: Vec<KeyValues> = MPS_SHARES.read(values);
    let share = |MpsShare {
                     name,
                     replicas,
                     rename,
                     devices,
                 }| Share {
        name,
        replicas,
        rename,
        devices,
    };
    Sharing {
        rename_by_default: MPS_RENAME_BY_DEFAULT.read(values),
        fail_requests_greater_than_one: MPS_FAIL_GREATER_THAN_ONE.read(values),
        shares: shares.iter().map(MpsShare::new).map(share).collect(),
    }
}

fn time_slicing(values: &KeyValues) -> Sharing {
    let shares: Vec<KeyValues> = SHARES.read(values);
    Sharing {
        rename_by_default: RENAME_BY_DEFAULT.read(values),
        fail_requests_greater_than_one: FAIL_GREATER_THAN_ONE.read(values),
        shares: shares.iter().map(Share::new).collect(),
    }
}

fn negated(flag: bool) -> bool {
    !flag
}

fn path(text: String) -> Option<PathBuf> {
    (!text.is_empty()).then(|| text.into())
}

fn log_file(text: String) -> Option<PathBuf> {
    path(text).filter(|file| file.as_os_str() != "/dev/null")
}

fn non_empty(names: Vec<String>) -> Vec<String> {
    names.into_iter().filter(|name| !name.is_empty()).collect()
}

fn capabilities(list: String) -> Capabilities {
    Capabilities::parse(&list).unwrap_or(Capabilities::NONE)
}

fn annotation_prefix(prefix: String) -> String {
    match prefix.is_empty() {
        true => DEFAULT_ANNOTATION_PREFIX.to_owned(),
        false => prefix,
    }
}

fn names_a_runtime(names: &Value) -> bool {
    (names.as_array()).is_some_and(|names| names.iter().any(|name| name != ""))
}

fn is_capabilities(list: &Value) -> bool {
    (list.as_str()).is_some_and(|list| Capabilities::parse(list).is_ok())
}

fn is_listen_address(address: &Value) -> bool {
    address.as_str().is_some_and(|address| {
        let is_port = |port: &str| port.parse::<u16>().is_ok();
        address.is_empty()
            || address.strip_prefix(':').is_some_and(is_port)
            || address.parse::<SocketAddr>().is_ok()
    })
}

fn is_resource_name(name: &Value) -> bool {
    (name.as_str()).is_some_and(|name| name.parse::<ResourceName>().is_ok())
}

fn is_mig_profiles(table: &Value) -> bool {
    let is_model = |model: &str| {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let parts = model
            .strip_suffix("gb")
            .and_then(|rest| rest.split_once('.'));
        parts.is_some_and(|(chip, gb)| {
            !chip.is_empty() && chip.chars().all(is_plain) && parse_number(gb).is_some()
        })
    };
    let is_choice = |text: &str| {
        ["1", "2", "3", "4", "7"].contains(&text)
            || text
                .parse::<ProfileName>()
                .is_ok_and(|it| it.compute == it.slices)
    };
    (table.as_object().into_iter().flatten())
        .all(|(model, choice)| is_model(model) && choice.as_str().is_some_and(is_choice))
}

fn is_xid_list(list: &Value) -> bool {
    let items = list.as_str().unwrap_or_default().split(',');
    let xids = items
        .clone()
        .filter_map(parse_number)
        .filter(|xid| *xid > 0);
    list == "all" || list == "" || BTreeSet::from_iter(xids).len() == items.count()
}
