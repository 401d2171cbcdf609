//! Each job of the installer, cut short at each point. `docs/reliability.md` quotes the counts.

use std::cell::RefCell;
use std::path::Path;
use std::process::Command;

use gpukit_e2e::*;

use crate::install_fixture::*;

/// A file system of its own, with all that a job changes.
const DISK: &str = "/srv/disk";
const DIRECTORY: &str = "/srv/disk/nvidia";
const INSTALLED: &str = "/srv/disk/nvidia/toolkit";
const MAIN: &str = "/srv/disk/containerd/config.toml";
const DROP_IN: &str = "/srv/disk/containerd/conf.d/99-nvidia.toml";
const CRI: &str = "io.containerd.cri.v1.runtime";

const SITE: &str = "# The site's own.
version = 3
[plugins.'io.containerd.cri.v1.runtime'.containerd]
default_runtime_name = 'site'   # not runc
[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.site]
runtime_type = 'io.containerd.runc.v2'
options.BinaryName = '/usr/local/bin/runc'
";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Job {
    FirstInstall,
    Upgrade,
    Takeover,
    Rollback,
    Uninstall,
}

fn install(release: &str) -> Command {
    let line = format!(
        "RUNTIME=containerd ROOT={DIRECTORY} nvidia-ctk-installer -n --restart-mode=none \
         --config={MAIN} --drop-in-config={DROP_IN}"
    );
    command(release, &line)
}

impl Job {
    const ALL: [Self; 5] = [
        Self::FirstInstall,
        Self::Upgrade,
        Self::Takeover,
        Self::Rollback,
        Self::Uninstall,
    ];

    fn command(self) -> Command {
        match self {
            Self::FirstInstall | Self::Takeover => install("new"),
            // With an edit of the engine's config, too.
            Self::Upgrade => {
                let mut command = install("new");
                command.arg("--enable-cdi-in-runtime");
                command
            }
            Self::Rollback => command("new", &format!("gpukit rollback --root={DIRECTORY}")),
            Self::Uninstall => command("new", &format!("gpukit uninstall --root={DIRECTORY}")),
        }
    }

    /// The node as it is before the job.
    fn prepare(self) -> Snapshot {
        sh(&format!("rm -rf {DISK}/*")).ok();
        write(MAIN, SITE);
        let earlier: &[&str] = match self {
            Self::FirstInstall | Self::Takeover => &[],
            // The oldest generation has to go.
            Self::Upgrade => &["new", "old"],
            Self::Rollback => &["old", "new"],
            Self::Uninstall => &["new"],
        };
        for release in earlier {
            Outcome::of(&mut install(release)).ok();
        }
        if self == Self::Takeover {
            lay_out_nvidias_toolkit(INSTALLED);
            write(
                MAIN,
                format!("imports = ['/srv/disk/containerd/conf.d/*.toml']\n{SITE}"),
            );
            let handler = format!(
                "[plugins.'{CRI}'.containerd.runtimes.nvidia]\nruntime_type = 'io.containerd.runc.v2'\n\
                 options.BinaryName = '{INSTALLED}/nvidia-container-runtime'\n"
            );
            write(DROP_IN, SITE.replace("'site'", "'nvidia'") + &handler);
        }
        Snapshot::of(DISK)
    }

    #[track_caller]
    fn assert_done(self) {
        if self == Self::Uninstall {
            assert_eq!(read(MAIN), SITE);
            assert!(
                !Path::new(DROP_IN).exists()
                    && std::fs::read_dir(DIRECTORY).into_iter().flatten().count() == 0
            );
            return;
        }
        let release = if self == Self::Rollback { "old" } else { "new" };
        assert_eq!(release_in(INSTALLED), Some(release));
        assert_eq!(
            default_runtime(),
            format!("{INSTALLED}/nvidia-container-runtime")
        );
        let runtimes =
            &toml(format!("{INSTALLED}/{CONFIG}"))["nvidia-container-runtime"]["runtimes"];
        assert_eq!(runtimes[0], "/usr/local/bin/runc");
        let status = call("new", &format!("gpukit status --json --root={DIRECTORY}")).json();
        let has_previous = status["toolkits"][0]["previous"].is_object();
        assert_eq!(has_previous, self == Self::Upgrade, "{status:#}");
    }

    fn assert_rerun_converges(self) {
        let was_done = self == Self::Rollback && release_in(INSTALLED) == Some("old");
        let rerun = Outcome::of(&mut self.command());
        if was_done {
            rerun.fails(&["no earlier generation"]);
        } else {
            rerun.ok();
        }
        self.assert_done();
    }
}

/// The program that containerd would run an ordinary container with.
fn default_runtime() -> String {
    let mut files = vec![toml(MAIN)];
    if files[0]["imports"].is_array() && Path::new(DROP_IN).exists() {
        files.insert(0, toml(DROP_IN));
    }
    let last_word = |pointer: &str| {
        let pointer = format!("/plugins/{CRI}/containerd/{pointer}");
        let value = files
            .iter()
            .find_map(|file| file.pointer(&pointer)?.as_str());
        value
            .unwrap_or_else(|| panic!("containerd would not find {pointer}"))
            .to_owned()
    };
    last_word(&format!(
        "runtimes/{}/options/BinaryName",
        last_word("default_runtime_name")
    ))
}

struct Bench(RefCell<Option<Bundle>>);

impl Bench {
    fn new() -> Self {
        unpack_releases();
        sh(&format!("mkdir -p {DISK}; mount -t tmpfs tmpfs {DISK}")).ok();
        Self(RefCell::new(Some(Bundle::new(&Image::distroless()))))
    }

    fn assert_not_stranded(&self) {
        let text = read(MAIN);
        let lost = SITE.lines().find(|line| !text.contains(line));
        assert_eq!(lost, None, "{text}");
        let runtime = default_runtime();
        if runtime.starts_with(INSTALLED) {
            assert!(read(format!("{INSTALLED}/{CONFIG}")).contains("runtimes = "));
        }
        let bundle = self.0.take().unwrap();
        self.0.replace(Some(run_through(bundle, &runtime)));
    }
}

fn survives_kills_and_power_cuts(job: Job) {
    sandboxed(Sandbox::plain(), || {
        let (bench, before) = (Bench::new(), job.prepare());
        let start = || {
            before.restore();
            job.command()
        };
        let kills = at_each_call(Signal::SIGKILL, start, |_, outcome| {
            assert_eq!(outcome.code, None);
            bench.assert_not_stranded();
            job.assert_rerun_converges();
        });
        let cuts = after_each_power_cut(DISK, &mut start(), |had_succeeded| {
            bench.assert_not_stranded();
            if had_succeeded {
                job.assert_done();
            }
            job.assert_rerun_converges();
        });
        println!("{job:?}: {kills} kills, {cuts} states after a power cut");
        assert!(kills >= 4 && cuts >= 2);
    });
}

#[test]
fn a_first_install_survives_kills_and_power_cuts() {
    survives_kills_and_power_cuts(Job::FirstInstall);
}

#[test]
fn an_upgrade_survives_kills_and_power_cuts() {
    survives_kills_and_power_cuts(Job::Upgrade);
}

#[test]
fn a_takeover_survives_kills_and_power_cuts() {
    survives_kills_and_power_cuts(Job::Takeover);
}

#[test]
fn a_rollback_survives_kills_and_power_cuts() {
    survives_kills_and_power_cuts(Job::Rollback);
}

#[test]
fn an_uninstall_survives_kills_and_power_cuts() {
    survives_kills_and_power_cuts(Job::Uninstall);
}

#[test]
fn no_job_exits_0_half_done_on_sigterm_a_full_disk_or_a_read_only_one() {
    sandboxed(Sandbox::plain(), || {
        let bench = Bench::new();
        let remount =
            |options: &str| run("mount", &["-o", &format!("remount,{options}"), DISK]).ok();
        let (mut signals, mut full_disks) = (0, 0);
        for job in Job::ALL {
            let before = job.prepare();
            let check = |outcome: &Outcome| {
                bench.assert_not_stranded();
                if outcome.succeeded() {
                    job.assert_done();
                }
            };
            // Before each rename, which is where a job's state changes.
            for nth in 1.. {
                before.restore();
                let mut renames = 0;
                let outcome = traced(&mut job.command(), |call| {
                    renames += usize::from(call.name == "rename");
                    (call.name == "rename" && renames == nth).then_some(Signal::SIGTERM)
                });
                if renames < nth {
                    break;
                }
                signals += 1;
                check(&outcome);
                job.assert_rerun_converges();
            }

            // The disk fills just before each file is made.
            for nth in 1.. {
                before.restore();
                let mut opens = 0;
                let outcome = traced(&mut job.command(), |call| {
                    opens += usize::from(call.name == "open");
                    if call.name == "open" && opens == nth {
                        let disk = rustix::fs::statvfs(DISK).unwrap();
                        remount(&format!("nr_blocks={}", disk.f_blocks - disk.f_bfree));
                    }
                    None
                });
                remount("size=1g");
                if opens < nth {
                    break;
                }
                check(&outcome);
                if !outcome.succeeded() {
                    full_disks += 1;
                    outcome.fails(&["No space left", "To fix"]);
                }
                job.assert_rerun_converges();
            }

            before.restore();
            remount("ro");
            Outcome::of(&mut job.command()).fails(&["Read-only file system", "To fix"]);
            bench.assert_not_stranded();
            remount("rw");
            assert_eq!(Snapshot::of(DISK), before);
            job.assert_rerun_converges();
        }
        println!("{signals} signals, {full_disks} full disks");
        assert!(signals >= 20 && full_disks >= 20);
    });
}
