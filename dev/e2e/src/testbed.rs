//! The scripts in `testbed/`, and the cache that they fill.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use crate::{Outcome, repository};

/// Something that `testbed/get` fetches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// The distribution's runc and busybox. Every sandbox has it.
    Base,
    /// containerd 1.6, Docker 20.10 and runc 1.1.5.
    Bookworm,
    /// containerd 1.7 and Docker 26.
    Trixie,
    /// The newest containerd and Docker.
    Forky,
    Crun,
    /// The crun of Debian forky, at `usr/bin/crun` in its directory.
    NewCrun,
    /// podman and runc 1.4.
    Conda,
    /// Docker Compose, at `usr/bin/docker-compose` in its directory.
    Compose,
    /// Apptainer, at `bin/apptainer` in its directory.
    Apptainer,
    /// Kubernetes, etcd and helm.
    Kubernetes,
    Musl,
    /// NVIDIA's driver 535.
    Driver,
    /// The MPS programs of NVIDIA's driver 550.
    Mps,
    /// NVIDIA's assembler of PTX.
    Ptxas,
    /// Prometheus and promtool.
    Prometheus,
    /// strace, newuidmap, systemd and D-Bus.
    Tools,
    /// rpmbuild.
    Rpm,
    /// A minimal Debian system with systemd, apt, rpm and dnf.
    Clean,
    /// Both executables of the last release, built from the repository's history.
    Released,
    /// The files of Debian's that a release holds, in `amd64` and `arm64`, and their `sources`.
    Shipped,
    /// Rust and linkers for both architectures.
    Cross,
    /// qemu-user.
    Qemu,
}

/// The commit of the last release, from which the tests upgrade.
const RELEASED_COMMIT: &str = "7be370f98ee1f6bdbe0cfeace57d4206be7c2a44";

/// Names the parts that a sandbox asked for.
pub(crate) const PARTS_VARIABLE: &str = "GPUKIT_E2E_PARTS";

pub(crate) fn script(name: &str) -> PathBuf {
    repository().join("testbed").join(name)
}

/// The directory that `testbed/get` fills.
pub fn cache() -> PathBuf {
    let default = || {
        env::home_dir()
            .unwrap_or_default()
            .join(".cache/gpukit-testbed")
    };
    env::var_os("TESTBED_CACHE").map_or_else(default, PathBuf::from)
}

impl Part {
    /// All but those that only a release needs.
    pub const FOR_TESTS: [Self; 20] = [
        Self::Base,
        Self::Bookworm,
        Self::Trixie,
        Self::Forky,
        Self::Crun,
        Self::NewCrun,
        Self::Conda,
        Self::Compose,
        Self::Apptainer,
        Self::Kubernetes,
        Self::Musl,
        Self::Driver,
        Self::Mps,
        Self::Ptxas,
        Self::Prometheus,
        Self::Tools,
        Self::Rpm,
        Self::Clean,
        Self::Shipped,
        Self::Released,
    ];

    pub fn name(self) -> String {
        match self {
            Self::Released => format!("released-{RELEASED_COMMIT}"),
            _ => format!("{self:?}").to_lowercase(),
        }
    }

    /// Fetches the part unless it is there. The error says why it cannot be had.
    pub fn get(self) -> Result<(), String> {
        let outcome = Outcome::of(Command::new(script("get")).arg(self.name()));
        if outcome.succeeded() {
            Ok(())
        } else {
            Err(format!(
                "`testbed/get {}` failed: {}",
                self.name(),
                outcome.stderr.trim()
            ))
        }
    }

    /// The part's directory. The sandbox must have asked for it, or the test would pass only where
    /// the cache happens to hold it.
    #[track_caller]
    pub fn directory(self) -> PathBuf {
        let asked = env::var(PARTS_VARIABLE).unwrap_or_default();
        assert!(
            asked.split(' ').any(|name| name == self.name()),
            "add .needs(Part::{self:?}) to the sandbox"
        );
        cache().join(self.name())
    }
}
