//! Root file systems for containers, made from this machine's glibc and a static busybox.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use gpukit_dist::Arch;
use gpukit_dist::image::LIBRARIES as GLIBC_LIBRARIES;
use gpukit_sim::{Library, TRIPLET, must, patched};

use crate::{PROBE, Part, read, run, scratch, symlink, write, write_program};

const GLIBC_LOADER: &str = Arch::HOST.loader();

/// A directory from which bundles and engine images are copied. Each has the probe.
///
/// Paths are those inside the image, but a link on the way is followed as on the host.
pub struct Image {
    root: PathBuf,
    rhel: bool,
}

fn bytes_of(path: impl AsRef<Path>) -> Vec<u8> {
    must(&path, fs::read(&path))
}

impl Image {
    fn empty() -> Self {
        let image = Self {
            root: scratch("image"),
            rhel: false,
        };
        [
            "/dev",
            "/etc",
            "/proc",
            "/sys",
            "/tmp",
            "/usr/bin",
            "/usr/lib",
            "/usr/sbin",
        ]
        .into_iter()
        .fold(image, Self::directory)
    }

    /// Merged `/usr`, glibc in the multiarch directory, `ld.so.conf.d`, a linker cache and a shell.
    pub fn debian() -> Self {
        Self::empty()
            .with_glibc(&format!("/usr/lib/{TRIPLET}"))
            .with_shell()
            .file("/etc/debian_version", "12.0\n")
            .file("/etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n")
            .file("/etc/ld.so.conf.d/libc.conf", "/usr/local/lib\n")
            .file(
                &format!("/etc/ld.so.conf.d/{TRIPLET}.conf"),
                format!("/usr/local/lib/{TRIPLET}\n/lib/{TRIPLET}\n/usr/lib/{TRIPLET}\n"),
            )
            .run_ldconfig()
    }

    /// Like `debian`, but glibc is in `/usr/lib64`, which its loader searches unasked.
    pub fn rhel() -> Self {
        Self {
            rhel: true,
            ..Self::empty()
        }
        .with_glibc("/usr/lib64")
        .with_shell()
        .file(
            "/etc/redhat-release",
            "Red Hat Enterprise Linux release 9.4 (Plow)\n",
        )
        .file("/etc/ld.so.conf", "include ld.so.conf.d/*.conf\n")
        .directory("/etc/ld.so.conf.d")
        .run_ldconfig()
    }

    /// glibc as on Debian, with no shell, no `ld.so.conf` and no cache.
    pub fn distroless() -> Self {
        Self::empty().with_glibc(&format!("/usr/lib/{TRIPLET}"))
    }

    /// Like Alpine: musl, a shell, and no path file. It needs [`Part::Musl`].
    pub fn musl() -> Self {
        let loader = format!("/lib/ld-musl-{ARCH}.so.1");
        Self::empty()
            .program(&loader, bytes_of(Part::Musl.directory().join("loader")))
            .link(
                &format!("/lib/libc.musl-{ARCH}.so.1"),
                &loader["/lib/".len()..],
            )
            .program(PROBE, patched(gpukit_sim::PROBE, GLIBC_LOADER, &loader))
            .file("/etc/alpine-release", "3.20.0\n")
            .with_shell()
    }

    /// One of this machine's glibc programs, with the built-in search path of the image's system.
    fn glibc_program(&self, path: &str) -> Vec<u8> {
        if !self.rhel {
            return bytes_of(path);
        }
        // The lengths of the directories are built in too, so the new names are padded with slashes.
        let debian = [format!("/lib/{TRIPLET}/"), format!("/usr/lib/{TRIPLET}/")];
        let rhel = debian.clone().map(|directory| {
            format!(
                "{:/<1$}",
                directory.replace(&format!("/{TRIPLET}"), "64"),
                directory.len()
            )
        });
        patched(&bytes_of(path), &debian.join("\0"), &rhel.join("\0"))
    }

    fn with_glibc(self, directory: &str) -> Self {
        let mut image = self
            .directory("/usr/lib64")
            .program(PROBE, gpukit_sim::PROBE);
        for name in ["bin", "lib", "lib64", "sbin"] {
            image = image.link(name, &format!("usr/{name}"));
        }
        for name in GLIBC_LIBRARIES {
            image = image.program(
                &format!("{directory}/{name}"),
                bytes_of(format!("/lib/{TRIPLET}/{name}")),
            );
        }
        let loader = image.glibc_program(GLIBC_LOADER);
        image.program(GLIBC_LOADER, loader)
    }

    fn with_shell(self) -> Self {
        let base = Part::Base.directory();
        let image = self.program("/bin/busybox", bytes_of(base.join("busybox")));
        for applet in read(base.join("applets")).lines() {
            must(
                applet,
                std::os::unix::fs::symlink("busybox", image.path("/bin").join(applet)),
            );
        }
        image
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Where a path of the image is on the node.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    pub fn directory(self, path: &str) -> Self {
        must(path, fs::create_dir_all(self.path(path)));
        self
    }

    pub fn file(self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        write(self.path(path), contents);
        self
    }

    pub fn program(self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        write_program(self.path(path), contents);
        self
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        symlink(target, self.path(path));
        self
    }

    /// Removes a file, a link or a whole directory.
    pub fn without(self, path: &str) -> Self {
        must(
            path,
            fs::remove_file(self.path(path)).or_else(|_| fs::remove_dir_all(self.path(path))),
        );
        self
    }

    /// Adds a library and its SONAME link, and leaves the cache as it is.
    pub fn library(self, directory: &str, library: Library) -> Self {
        library.write_into(self.path(directory));
        match library.soname_link() {
            Some(link) => self.link(&format!("{directory}/{link}"), library.file_name()),
            None => self,
        }
    }

    fn ldconfig(&self) -> Vec<u8> {
        // On Ubuntu the first is the program, and the second a script.
        let real = ["/sbin/ldconfig.real", "/sbin/ldconfig"]
            .into_iter()
            .find(|path| Path::new(path).exists());
        self.glibc_program(real.unwrap_or("ldconfig"))
    }

    /// Puts glibc's ldconfig in the image, as `/sbin/ldconfig`.
    pub fn with_ldconfig(self) -> Self {
        let ldconfig = self.ldconfig();
        self.program("/sbin/ldconfig", ldconfig)
    }

    /// Has glibc's ldconfig make the image's links and cache.
    pub fn run_ldconfig(self) -> Self {
        let ldconfig = scratch("ldconfig").join("ldconfig");
        write_program(&ldconfig, self.ldconfig());
        run(ldconfig, &["-r", &self.root.to_string_lossy()]).ok();
        self
    }
}
