//! A container made of this executable and the libraries that it runs on.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use gpukit_linux::{Context, elf, program};
use gpukit_model::request::RequestRules;
use gpukit_model::request::{MOUNT_REQUEST_DIRECTORY, VISIBLE_DEVICES};
use gpukit_node::kernel;
use serde_json::{Value, json};

/// Followed by the id of the process, this names both the directory and the container.
const PREFIX: &str = "gpukit-smoke-";
const PARENT: &str = "/run";
const PROGRAM: &str = "/smoke/gpukit";
/// Only these are found by a variable. The driver must be found as in any image.
const LIBRARIES: &str = "/smoke/lib";
/// The driver's libraries need these, whether or not this executable does.
const BESIDE_LIBC: [&str; 4] = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"];
const DELETE_TIMEOUT: Duration = Duration::from_secs(10);

/// The container and its directory are removed when this is dropped.
pub(super) struct Bundle<'a> {
    runtime: &'a Path,
    id: String,
}

impl<'a> Bundle<'a> {
    /// Also clears away what a run that was killed has left.
    pub(super) fn new(runtime: &'a Path) -> io::Result<Self> {
        let own = std::process::id().to_string();
        for path in kernel::list(PARENT)? {
            let id = path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned();
            let is_left = |pid: &str| {
                pid == own || (pid.parse::<u32>().is_ok() && !Path::new("/proc").join(pid).exists())
            };
            if id.strip_prefix(PREFIX).is_some_and(is_left) {
                drop(Self { runtime, id });
            }
        }
        let id = format!("{PREFIX}{own}");
        let directory = Path::new(PARENT).join(&id);
        DirBuilder::new()
            .mode(0o700)
            .create(&directory)
            .cannot("make", &directory)?;
        Ok(Self { runtime, id })
    }

    fn directory(&self) -> PathBuf {
        Path::new(PARENT).join(&self.id)
    }

    /// The runtime keeps its state in the directory too, so that nothing is left elsewhere.
    fn command(&self) -> Command {
        let mut command = Command::new(self.runtime);
        command.arg("--root").arg(self.directory().join("state"));
        command
    }

    /// Runs this executable with `arguments`, in a container that asks for `device`.
    pub(super) fn run(
        &self,
        device: &str,
        rules: &RequestRules,
        arguments: &[&str],
        timeout: Duration,
    ) -> io::Result<Output> {
        let directory = self.directory();
        let (etc, file) = (directory.join("rootfs/etc"), directory.join("config.json"));
        fs::create_dir_all(&etc).cannot("make", &etc)?;
        let config = config(device, rules, arguments, &own_files()?);
        fs::write(&file, config.to_string()).cannot("write", &file)?;
        program::output(
            self.command()
                .args(["run", "--bundle"])
                .arg(directory)
                .arg(&self.id),
            timeout,
        )
    }
}

impl Drop for Bundle<'_> {
    fn drop(&mut self) {
        // A container that ended by itself is gone already, and then this fails.
        let _ = program::output(
            self.command().args(["delete", "--force", &self.id]),
            DELETE_TIMEOUT,
        );
        let _ = fs::remove_dir_all(self.directory());
    }
}

/// The host's files, by their path in the container.
fn own_files() -> io::Result<BTreeMap<PathBuf, PathBuf>> {
    let (own, running) = (program::this_one()?, "/proc/self/exe");
    let loader = File::open(running)
        .and_then(|file| elf::interpreter(&file))
        .cannot("read", running)?;
    let mut files = BTreeMap::from([(PROGRAM.into(), own)]);
    files.extend(loader.map(|loader| (loader.clone(), loader)));

    let maps = kernel::read("/proc/self/maps")?.unwrap_or_default();
    let mapped = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]));
    for path in mapped.map(Path::new) {
        let library = File::open(path).and_then(|file| elf::Library::read(&file));
        let Some(name) = library.ok().and_then(|library| library.soname) else {
            continue;
        };
        if name.starts_with("libc.so") {
            let siblings = BESIDE_LIBC
                .map(|name| (Path::new(LIBRARIES).join(name), path.with_file_name(name)));
            files.extend(siblings.into_iter().filter(|(_, source)| source.exists()));
        }
        files.insert(Path::new(LIBRARIES).join(name), path.to_owned());
    }
    Ok(files)
}

fn config(
    device: &str,
    rules: &RequestRules,
    arguments: &[&str],
    files: &BTreeMap<PathBuf, PathBuf>,
) -> Value {
    let bind = |destination: &Path, source: &Path| {
        let (destination, source) = (destination.to_string_lossy(), source.to_string_lossy());
        json!({"destination": destination, "type": "bind", "source": source, "options": ["bind", "ro"]})
    };
    let mut mounts = vec![
        json!({"destination": "/proc", "type": "proc", "source": "proc"}),
        json!({"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "mode=755"]}),
        json!({"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["nosuid", "noexec", "nodev", "ro"]}),
    ];
    mounts.extend(
        files
            .iter()
            .map(|(destination, source)| bind(destination, source)),
    );

    // The request is made in a way that the administrator's rules accept, and with the least privilege.
    let capabilities = ["CAP_MKNOD"];
    let mut bounding = capabilities.to_vec();
    let mut env = vec![
        format!("LD_LIBRARY_PATH={LIBRARIES}"),
        "NVIDIA_DRIVER_CAPABILITIES=compute,utility".to_owned(),
    ];
    if rules.unprivileged_env.is_ignored() && rules.accept_volume_mounts && !device.contains('/') {
        mounts.push(bind(
            &Path::new(MOUNT_REQUEST_DIRECTORY).join(device),
            Path::new("/dev/null"),
        ));
    } else {
        env.push(format!("{VISIBLE_DEVICES}={device}"));
        bounding.extend(
            rules
                .unprivileged_env
                .is_ignored()
                .then_some("CAP_SYS_ADMIN"),
        );
    }
    let namespaces = ["pid", "network", "ipc", "uts", "mount"].map(|kind| json!({"type": kind}));
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": ([&[PROGRAM], arguments].concat()),
            "env": env,
            "cwd": "/",
            "noNewPrivileges": true,
            "capabilities": {"bounding": bounding, "effective": capabilities, "permitted": capabilities},
        },
        "mounts": mounts,
        "linux": {
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
            "namespaces": namespaces,
        },
    })
}
