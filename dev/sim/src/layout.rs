//! Where each system keeps the driver.

use std::env::consts::ARCH;
use std::str::FromStr;

use crate::TRIPLET;
use crate::tree::Tree;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// Ubuntu.
    Multiarch,
    /// RHEL. A Debian image's loader does not search this directory, so it tests the linker cache.
    Lib64,
    /// Arch.
    UsrLib,
    /// `nvidia/current`, reached by absolute links through `/etc/alternatives`.
    Debian,
    Gke,
    Bottlerocket,
    Talos,
    Flatcar,
    NixOs,
}

const FLATCAR_KERNEL: &str = "6.6.65-flatcar";
pub(crate) const GKE_FIRMWARE: &str = "/home/kubernetes/bin/nvidia/firmware";

fn bottlerocket_root() -> String {
    format!("/{ARCH}-bottlerocket-linux-gnu/sys-root")
}

fn nix_store(name: &str) -> String {
    format!("/nix/store/0c1d2f3g4h5i6j7k8l9m0n1p2q3r4s5v-{name}")
}

impl Layout {
    pub const ALL: [Self; 9] = [
        Self::Multiarch,
        Self::Lib64,
        Self::UsrLib,
        Self::Debian,
        Self::Gke,
        Self::Bottlerocket,
        Self::Talos,
        Self::Flatcar,
        Self::NixOs,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The directory that holds the libraries themselves, with no link in its path.
    pub fn library_directory(self, version: &str) -> String {
        match self {
            Self::Multiarch => format!("/usr/lib/{TRIPLET}"),
            Self::Lib64 => "/usr/lib64".into(),
            Self::UsrLib => "/usr/lib".into(),
            Self::Debian => format!("/usr/lib/{TRIPLET}/nvidia/current"),
            Self::Gke => "/home/kubernetes/bin/nvidia/lib64".into(),
            Self::Bottlerocket => bottlerocket_root() + "/usr/lib/nvidia/tesla",
            Self::Talos => "/usr/local/glibc/usr/lib".into(),
            Self::Flatcar => format!("/opt/nvidia/{version}/{FLATCAR_KERNEL}/usr/lib64"),
            Self::NixOs => nix_store(&format!("nvidia-x11-{version}/lib")),
        }
    }

    /// The directory of the 32-bit libraries, on systems that have them.
    pub(crate) fn compat32_directory(self) -> Option<&'static str> {
        match self {
            Self::Multiarch => Some("/usr/lib/i386-linux-gnu"),
            Self::Lib64 => Some("/usr/lib"),
            Self::UsrLib => Some("/usr/lib32"),
            Self::Debian => Some("/usr/lib/i386-linux-gnu/nvidia/current"),
            _ => None,
        }
    }

    /// The directory that holds the programs themselves.
    pub(crate) fn program_directory(self, version: &str) -> String {
        match self {
            Self::Multiarch | Self::Lib64 | Self::UsrLib => "/usr/bin".into(),
            Self::Debian => "/usr/lib/nvidia/current".into(),
            Self::Gke => "/home/kubernetes/bin/nvidia/bin".into(),
            Self::Bottlerocket => bottlerocket_root() + "/usr/libexec/nvidia/tesla/bin",
            Self::Talos => "/usr/local/bin".into(),
            Self::Flatcar => "/opt/bin".into(),
            Self::NixOs => nix_store(&format!("nvidia-x11-{version}-bin/bin")),
        }
    }

    /// The directory that the system names in `ld.so.conf`.
    pub(crate) fn configured_directory(self) -> Option<&'static str> {
        match self {
            Self::Bottlerocket => Some("/usr/lib/nvidia/tesla"),
            Self::Flatcar => Some("/opt/nvidia/current/usr/lib64"),
            _ => None,
        }
    }

    /// Adds the links by which the system reaches the named entries of its two directories.
    pub(crate) fn add_links(
        self,
        tree: &mut Tree,
        version: &str,
        libraries: &[String],
        programs: &[String],
    ) {
        let (library_directory, program_directory) = (
            self.library_directory(version),
            self.program_directory(version),
        );
        let mut link_through = |public: String, middle: String, real: String| {
            tree.link(public, &middle);
            tree.link(middle, real);
        };
        match self {
            Self::Debian => {
                for name in libraries
                    .iter()
                    .filter(|name| !name.ends_with(version) && !name.contains('/'))
                {
                    let alternative = format!("/etc/alternatives/nvidia--{name}-{TRIPLET}");
                    let plugins = match name.as_str() {
                        "libvdpau_nvidia.so.1" => "vdpau/",
                        "nvidia-drm_gbm.so" => "gbm/",
                        _ => "",
                    };
                    link_through(
                        format!("/usr/lib/{TRIPLET}/{plugins}{name}"),
                        alternative,
                        format!("{library_directory}/{name}"),
                    );
                }
                for name in programs {
                    let alternative = format!("/etc/alternatives/nvidia--{name}");
                    link_through(
                        format!("/usr/bin/{name}"),
                        alternative,
                        format!("{program_directory}/{name}"),
                    );
                }
            }
            Self::Bottlerocket => {
                for directory in ["/usr/lib/nvidia", "/usr/libexec/nvidia"] {
                    tree.link(directory, bottlerocket_root() + directory);
                }
            }
            Self::Flatcar => {
                tree.link("/opt/nvidia/current", format!("{version}/{FLATCAR_KERNEL}"))
            }
            Self::NixOs => {
                let (graphics, system) = (nix_store("graphics-drivers"), nix_store("nixos-system"));
                tree.link("/run/opengl-driver", &graphics);
                tree.link("/run/current-system", &system);
                for name in libraries {
                    tree.link(
                        format!("{graphics}/lib/{name}"),
                        format!("{library_directory}/{name}"),
                    );
                }
                for name in programs {
                    tree.link(
                        format!("{system}/sw/bin/{name}"),
                        format!("{program_directory}/{name}"),
                    );
                }
            }
            _ => {}
        }
        if let Some(directory) = self.configured_directory() {
            tree.file("/etc/ld.so.conf.d/nvidia.conf", format!("{directory}\n"));
        }
    }
}

impl FromStr for Layout {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|layout| layout.name() == name);
        found.ok_or_else(|| format!("the layouts are {}", Self::ALL.map(Self::name).join(", ")))
    }
}
