//! apt and dnf in a clean root, our packages for them, and stand-ins for NVIDIA's.

use std::path::Path;

use gpukit_dist::{Arch, Package, VERSION, licences};
use gpukit_e2e::*;

use crate::common::CONFIG;
use crate::install_fixture::DAEMON_JSON;

pub(crate) const REFRESH_ENV: &str = "/etc/nvidia-container-toolkit/nvidia-cdi-refresh.env";
/// The stand-in for NVIDIA's runtime makes this file when it runs.
pub(crate) const NVIDIAS_RAN: &str = "/run/nvidias-ran";
pub(crate) const NEXT_VERSION: &str = "99.0.0";
const REPOSITORY: &str = "/srv/repository";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Manager {
    Apt,
    Dnf,
}

/// A package of a name and version, with what it needs and the files that it holds.
#[derive(Default)]
struct StandIn {
    name: &'static str,
    version: &'static str,
    /// Each is a name, an operator and a version.
    needs: Vec<[&'static str; 3]>,
    programs: Vec<&'static str>,
    configs: Vec<(&'static str, &'static str)>,
    has_units: bool,
    /// It makes /usr/bin/nvidia-container-toolkit by script, and later deletes it.
    makes_link: bool,
}

const UNITS: &str = "nvidia-cdi-refresh.path nvidia-cdi-refresh.service";
const LINK: &str = "/usr/bin/nvidia-container-toolkit";

/// The traits of several of NVIDIA's releases at once: the units of the newer ones, and the config
/// files that the older ones own.
fn nvidias() -> [StandIn; 6] {
    let version = "1.17.8";
    let same = |name| [name, "=", "1.17.8-1"];
    let part = |name| StandIn {
        name,
        version,
        ..StandIn::default()
    };
    [
        part("libnvidia-container1"),
        StandIn {
            needs: vec![same("libnvidia-container1")],
            programs: vec!["nvidia-container-cli"],
            ..part("libnvidia-container-tools")
        },
        StandIn {
            programs: vec!["nvidia-container-runtime", "nvidia-ctk", "nvidia-cdi-hook"],
            configs: vec![(CONFIG, "# as shipped\n"), (REFRESH_ENV, "# as shipped\n")],
            has_units: true,
            ..part("nvidia-container-toolkit-base")
        },
        StandIn {
            needs: vec![
                same("nvidia-container-toolkit-base"),
                same("libnvidia-container-tools"),
            ],
            programs: vec!["nvidia-container-runtime-hook"],
            makes_link: true,
            ..part("nvidia-container-toolkit")
        },
        StandIn {
            version: "2.14.0",
            needs: vec![["nvidia-container-toolkit", ">=", "1.14.0-1"]],
            configs: vec![(DAEMON_JSON, "{}\n")],
            ..part("nvidia-docker2")
        },
        StandIn {
            needs: vec![
                ["nvidia-container-toolkit", ">=", "1.16.2-1"],
                ["libnvidia-container-tools", ">=", "1.10.0"],
            ],
            ..part("site-stack")
        },
    ]
}

impl StandIn {
    /// Returns the root, and the paths of the files that are not configs.
    fn lay_out(&self, units: &str) -> (String, Vec<String>) {
        let (root, mut paths) = (format!("/srv/stand-ins/{}", self.name), Vec::new());
        let mut add = |path: String, text: &str| {
            match path.starts_with("/usr/bin") {
                true => write_program(format!("{root}{path}"), text),
                false => write(format!("{root}{path}"), text),
            }
            paths.push(path);
        };
        add(format!("/usr/share/{}", self.name), "");
        for name in &self.programs {
            let script = format!("#!/bin/sh\n: >{NVIDIAS_RAN}\nexec /usr/local/bin/runc \"$@\"\n");
            add(format!("/usr/bin/{name}"), &script);
        }
        let bodies = [
            "[Path]\nPathChanged=/absent",
            "[Service]\nType=oneshot\nExecStart=true",
        ];
        for (unit, body) in UNITS.split(' ').zip(bodies).filter(|_| self.has_units) {
            add(
                format!("{units}/{unit}"),
                &format!("{body}\n[Install]\nWantedBy=multi-user.target\n"),
            );
        }
        for (path, text) in &self.configs {
            write(format!("{root}{path}"), text);
        }
        (root, paths)
    }

    fn needs(&self, spell: fn([&str; 3]) -> String) -> String {
        let needs: Vec<_> = self.needs.iter().copied().map(spell).collect();
        needs.join(", ")
    }

    fn build_deb(&self) {
        let (root, _) = self.lay_out("/lib/systemd/system");
        let Self { name, version, .. } = self;
        let needs =
            self.needs(|[name, operator, version]| format!("{name} ({operator} {version})"));
        write(
            format!("{root}/DEBIAN/control"),
            format!(
                "Package: {name}\nVersion: {version}-1\nArchitecture: all\nMaintainer: none\n\
                 Depends: {needs}\nDescription: a stand-in\n"
            ),
        );
        let configs = self.configs.iter().map(|(path, _)| format!("{path}\n"));
        write(
            format!("{root}/DEBIAN/conffiles"),
            configs.collect::<String>(),
        );
        let helper = |verb| format!("deb-systemd-helper {verb} {UNITS}");
        let [install, remove, purge] = match (self.has_units, self.makes_link) {
            (true, _) => [
                format!("{}; {}", helper("unmask"), helper("enable")),
                helper("mask"),
                format!("{}; {}", helper("purge"), helper("unmask")),
            ],
            (_, true) => [
                format!("test -e {LINK} || ln -s nvidia-container-runtime-hook {LINK}"),
                String::new(),
                format!("test ! -L {LINK} || rm {LINK}"),
            ],
            _ => Default::default(),
        };
        write_program(
            format!("{root}/DEBIAN/postinst"),
            format!("#!/bin/sh -e\n{install}\n"),
        );
        write_program(
            format!("{root}/DEBIAN/postrm"),
            format!("#!/bin/sh -e\ncase $1 in remove) {remove};; purge) {purge};; esac\n"),
        );
        run("dpkg-deb", &["-Znone", "--build", &root, REPOSITORY]).ok();
    }

    fn build_rpm(&self, extra: &str) {
        let (root, paths) = self.lay_out("/usr/lib/systemd/system");
        let Self { name, version, .. } = self;
        let mut spec = format!(
            "%global __os_install_post %{{nil}}\nName: {name}\nVersion: {version}\nRelease: 1\n\
             Summary: a stand-in\nLicense: none\nAutoReqProv: no\n{extra}\n"
        );
        if !self.needs.is_empty() {
            spec += &format!("Requires: {}\n", self.needs(|need| need.join(" ")));
        }
        spec += "%description\n";
        if self.has_units {
            spec += &format!("%post\nsystemctl enable {UNITS}\n");
            spec += &format!("%preun\nsystemctl disable --now {UNITS}\n");
        }
        if self.makes_link {
            spec += &format!("%posttrans\nln -sf nvidia-container-runtime-hook {LINK}\n");
            spec += &format!("%postun\ntest ! -L {LINK} || rm {LINK}\n");
        }
        spec += &format!("%files\n{}\n", paths.join("\n"));
        spec.extend(
            self.configs
                .iter()
                .map(|(path, _)| format!("%config {path}\n")),
        );
        write("/srv/stand-in.spec", spec);
        let directory = format!("_rpmdir {REPOSITORY}");
        run(
            "rpmbuild",
            &[
                "-bb",
                "--define",
                &directory,
                "--buildroot",
                &root,
                "/srv/stand-in.spec",
            ],
        )
        .ok();
    }
}

impl Manager {
    /// Offers the stand-ins in a repository.
    pub(crate) fn set_up(self) {
        sh(&format!("mkdir -p {REPOSITORY}")).ok();
        if self == Self::Apt {
            nvidias().iter().for_each(StandIn::build_deb);
            sh(&format!(
                r#"cd {REPOSITORY}
                for deb in *.deb; do
                    dpkg-deb --field $deb
                    printf 'Filename: ./%s\nSize: %s\nSHA256: %.64s\n\n' $deb $(stat -c %s $deb) "$(sha256sum $deb)"
                done >Packages
                echo 'deb [trusted=yes] file:{REPOSITORY} ./' >/etc/apt/sources.list
                apt-get update"#
            ))
            .ok();
            return;
        }
        nvidias().iter().for_each(|package| package.build_rpm(""));
        // rpm knows nothing of the Debian system around it.
        let system = StandIn {
            name: "system",
            version: "1",
            ..StandIn::default()
        };
        system.build_rpm("Provides: /bin/sh, glibc = 2.26, libgcc");
        write("/etc/dnf/dnf.conf", "[main]\ngpgcheck=0\nplugins=0\n");
        write(
            "/etc/yum.repos.d/site.repo",
            format!("[site]\nname=site\nbaseurl=file://{REPOSITORY}\n"),
        );
        run("createrepo_c", &[REPOSITORY]).ok();
        self.run("install system");
    }

    /// Builds our package, and returns its path.
    pub(crate) fn pack(self, version: &str) -> String {
        let mut programs = build_product().to_owned();
        if version != VERSION {
            let next = "/srv/next";
            sh(&format!(
                "mkdir {next}; cd '{}'; cp gpukit gpukit-runtime {next}; echo next >>{next}/gpukit-runtime",
                programs.display()
            ))
            .ok();
            programs = next.into();
        }
        let package = Package {
            arch: Arch::HOST,
            version,
            programs: &programs,
            describer: &programs.join("gpukit"),
            licences: licences::LEFT_OUT,
            gzip_level: 1,
        };
        let path = match self {
            Self::Apt => package.deb(Path::new("/srv")),
            Self::Dnf => package.rpm(Path::new("/srv")),
        };
        path.unwrap().display().to_string()
    }

    /// One command of the package manager, which must ask nothing and see no script fail. Returns
    /// all that it printed.
    #[track_caller]
    pub(crate) fn run(self, line: &str) -> String {
        let program = match self {
            Self::Apt => "apt-get -y -o Dpkg::Use-Pty=0",
            Self::Dnf => "dnf -y --releasever=1",
        };
        let said = sh(&format!("{program} {line} 2>&1")).ok();
        println!("$ {program} {line}\n{said}");
        for sign in [
            "scriptlet failed",
            "gpukit: check",
            "error:",
            "Configuration file '",
        ] {
            assert!(!said.contains(sign), "{said}");
        }
        said
    }

    /// The packages of this test that are installed, in order.
    pub(crate) fn installed(self) -> String {
        let list = match self {
            Self::Apt => {
                "dpkg-query -W -f '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p'"
            }
            Self::Dnf => "rpm -qa --queryformat '%{NAME}\n'",
        };
        sh(&format!(
            "{list} | grep -E 'nvidia|gpukit|site-' | sort | xargs"
        ))
        .ok()
    }

    /// Every file of ours is as it was packed.
    #[track_caller]
    pub(crate) fn verify(self) {
        let check = match self {
            Self::Apt => {
                "dpkg --verify gpukit; dpkg -L gpukit | grep '^/[ul]' | xargs ls -dL >/dev/null"
            }
            Self::Dnf => "rpm --verify gpukit",
        };
        assert_eq!(sh(check).ok(), "");
    }
}
