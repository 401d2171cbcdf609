//! Starts a daemon, through a hidden subcommand of `gpukit` that becomes it.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpukit_linux::file::{self, optional};
use gpukit_linux::process::{Proc, ProcessId};
use gpukit_linux::{Context, atomic, detach, program};
use gpukit_model::inventory::{Driver, FileKind};
use gpukit_model::problem::REPORT_BUG;
use gpukit_model::{Problem, Remedy, Result};
use rustix::fs::{XattrFlags, setxattr};
use serde::{Deserialize, Serialize};

use crate::control::{LOG, PROGRAM};
use crate::daemon::{Daemon, PIPE_VARIABLE};
use crate::root::{AS_ROOT, Place};
use crate::spec::Spec;

/// The subcommand of `gpukit` that calls [`launch`].
pub const LAUNCH_COMMAND: &str = "become-mps-daemon";
const CGROUP: &str = "gpukit-mps";

/// All paths are as the daemon sees them.
#[derive(Serialize, Deserialize)]
struct Launch {
    joins_host: bool,
    leaves_cgroups: bool,
    shared_memory: PathBuf,
    program: PathBuf,
    is_multi_user: bool,
    variables: Vec<(String, String)>,
}

impl Daemon {
    /// The new process does nothing until `record` has succeeded, so none runs unrecorded.
    pub(crate) fn spawn(
        &self,
        spec: &Spec,
        driver: &Driver,
        record: impl FnOnce(ProcessId) -> Result<()>,
    ) -> Result<()> {
        let launch = serde_json::to_vec(&self.describe(spec, driver)?).remedy(REPORT_BUG)?;
        let log = self.make_directories(driver).remedy(AS_ROOT)?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("gpukit")
            .arg(LAUNCH_COMMAND)
            .current_dir("/")
            .stdin(Stdio::piped());
        command.stdout(log.try_clone().remedy(AS_ROOT)?).stderr(log);
        let mut child = command.spawn().remedy("raise the limit on processes")?;
        let (input, process) = (child.stdin.take(), Proc::here().process(child.id()));
        // Without this a daemon that ends would stay a zombie for as long as we run.
        let reaper = std::thread::Builder::new().name("mps-reaper".into());
        reaper
            .spawn(move || child.wait())
            .remedy("raise the limit on processes")?;
        let (mut input, process) = input
            .zip(process.remedy("mount /proc")?)
            .ok_or_else(|| Problem::new("its MPS daemon has ended at once", self.see_log()))?;
        record(process.id)?;
        input.write_all(&launch).remedy(self.see_log())
    }

    fn describe(&self, spec: &Spec, driver: &Driver) -> Result<Launch> {
        let on_host = |name| {
            driver
                .program(name)
                .map(|file| driver.roots.file_on_host(&file.source))
        };
        let server = on_host("nvidia-cuda-mps-server")?;
        let directories = [server.parent().unwrap_or(&server).to_string_lossy()].into_iter();
        let path = Vec::from_iter(directories.chain(program::SYSTEM_DIRECTORIES.map(Into::into)));
        let own = |part| {
            self.beneath(self.root.inside(), part)
                .to_string_lossy()
                .into_owned()
        };
        let uuids = Vec::from_iter(spec.devices.iter().map(|device| &*device.uuid));
        let variables = [
            ("PATH", path.join(":")),
            ("LD_LIBRARY_PATH", own("lib")),
            (
                PIPE_VARIABLE,
                self.pipes(self.root.inside()).display().to_string(),
            ),
            ("CUDA_MPS_LOG_DIRECTORY", own("log")),
            ("CUDA_VISIBLE_DEVICES", uuids.join(",")),
        ];
        // A client that waits for a restart may come before the commands that set the limits.
        let variables = variables.into_iter().chain(spec.variables());
        Ok(Launch {
            joins_host: self.root.place == Place::HostFromPod,
            leaves_cgroups: !self.root.is_in_pod(),
            shared_memory: self.shared_memory(self.root.inside()),
            program: on_host(PROGRAM)?,
            is_multi_user: spec.is_multi_user,
            variables: variables
                .map(|(name, value)| (name.to_owned(), value))
                .collect(),
        })
    }

    /// Containers have the pipes' directory mounted, so that is emptied and not replaced. Returns the log.
    fn make_directories(&self, driver: &Driver) -> io::Result<File> {
        atomic::create_directories(self.path("log"))?;
        for directory in [self.pipe(""), self.path("admin"), self.path("lib")] {
            atomic::create_directories(&directory)?;
            for path in file::list(&directory)? {
                optional(fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)))
                    .cannot("remove", &path)?;
            }
        }
        open_to_containers(&self.pipe(""), 0o755)?;
        // A driver container's directory of libraries has another C library than the host's.
        for library in driver
            .files
            .iter()
            .filter(|file| file.kind == FileKind::Library)
        {
            let paths = library
                .links
                .iter()
                .map(|link| &link.path)
                .chain([&library.path]);
            for name in paths.filter_map(|path| path.file_name()) {
                atomic::symlink(
                    driver.roots.file_on_host(&library.source),
                    self.path("lib").join(name),
                )?;
            }
        }
        let log = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(self.path(LOG));
        log.cannot("write", self.path(LOG))
    }
}

fn open_to_containers(directory: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(directory, Permissions::from_mode(mode)).cannot("change", directory)?;
    if Path::new("/sys/fs/selinux/enforce").exists() {
        let label = b"system_u:object_r:container_file_t:s0";
        setxattr(directory, "security.selinux", label, XattrFlags::empty())
            .cannot("label", directory)?;
    }
    Ok(())
}

/// Reads what to become from standard input, and returns only on failure.
pub fn launch() -> Result<()> {
    let launch: Launch =
        serde_json::from_reader(io::stdin()).remedy("leave this command to the agent")?;
    let become_it = || {
        rustix::process::setsid()?;
        if launch.joins_host {
            detach::join_first_process()?;
        }
        if launch.leaves_cgroups {
            detach::leave_cgroups(CGROUP)?;
            detach::mount_shared_memory(
                launch
                    .shared_memory
                    .parent()
                    .unwrap_or(&launch.shared_memory),
            )?;
        }
        atomic::create_directories(&launch.shared_memory)?;
        open_to_containers(&launch.shared_memory, 0o1777)?;
        detach::bind_for_ourselves(&launch.shared_memory, "/dev/shm".as_ref())?;
        let mut command = Command::new(&launch.program);
        command
            .arg("-f")
            .args(launch.is_multi_user.then_some("-M"))
            .stdin(Stdio::null());
        Err(command.env_clear().envs(launch.variables.clone()).exec())
            .cannot("run", &launch.program)
    };
    let ended: io::Result<()> = become_it();
    // The keeper reports the log's last line.
    ended
        .or_else(|error| writeln!(io::stdout(), "{error}"))
        .remedy(REPORT_BUG)
}
