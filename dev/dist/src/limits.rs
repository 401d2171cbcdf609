//! What the executables must be, to run on every node that a package is offered for.

use std::io;
use std::path::Path;

use elf::ElfBytes;
use elf::abi::{DT_NEEDED, DT_RPATH, DT_RUNPATH, EM_AARCH64, EM_X86_64, PT_INTERP};
use elf::endian::AnyEndian;
use gpukit_model::version::Version;

use crate::tools::read;
use crate::{Arch, PROGRAMS};

/// That of Amazon Linux 2.
pub const GLIBC: &str = "2.26";
/// Every container's start pays for it.
pub const RUNTIME_SIZE: usize = 5_000_000;

#[derive(Debug, Clone, PartialEq)]
pub struct Program {
    pub size: usize,
    pub arch: Option<Arch>,
    pub is_static: bool,
    /// The newest version of glibc that it names.
    pub glibc: Option<Version>,
    has_search_path: bool,
}

impl Program {
    pub fn read(path: &Path) -> io::Result<Self> {
        Self::parse(&read(path)?).map_err(|error| {
            io::Error::other(format!("{} is not an executable: {error}", path.display()))
        })
    }

    fn parse(bytes: &[u8]) -> Result<Self, elf::ParseError> {
        let file = ElfBytes::<AnyEndian>::minimal_parse(bytes)?;
        let tags: Vec<_> = (file
            .dynamic()?
            .into_iter()
            .flatten()
            .map(|entry| entry.d_tag))
        .collect();
        let mut segments = file.segments().into_iter().flatten();
        let mut glibc = None;
        if let Some((symbols, _)) = file.dynamic_symbol_table()?
            && let Some(versions) = file.symbol_version_table()?
        {
            for index in 0..symbols.len() {
                let name = versions.get_requirement(index)?.map(|needed| needed.name);
                glibc = glibc.max(name.and_then(|name| name.strip_prefix("GLIBC_")?.parse().ok()));
            }
        }
        Ok(Self {
            size: bytes.len(),
            arch: match file.ehdr.e_machine {
                EM_X86_64 => Some(Arch::Amd64),
                EM_AARCH64 => Some(Arch::Arm64),
                _ => None,
            },
            is_static: !tags.contains(&DT_NEEDED) && !segments.any(|one| one.p_type == PT_INTERP),
            glibc,
            has_search_path: tags.contains(&DT_RPATH) || tags.contains(&DT_RUNPATH),
        })
    }
}

/// `gpukit` and `gpukit-runtime`, which must be for `arch`.
pub fn read_both(directory: &Path, arch: Arch) -> io::Result<[Program; 2]> {
    let [gpukit, runtime] = PROGRAMS.map(|(name, _)| {
        let path = directory.join(name);
        Some(Program::read(&path)?)
            .filter(|program| program.arch == Some(arch))
            .ok_or_else(|| {
                let (path, arch) = (path.display(), arch.name());
                io::Error::other(format!(
                    "{path} is not for {arch}; name its architecture with --arch"
                ))
            })
    });
    Ok([gpukit?, runtime?])
}

/// Each way in which they are unfit for a release.
pub fn breaches([gpukit, runtime]: &[Program; 2]) -> Vec<String> {
    let too_new =
        (gpukit.glibc.as_ref()).filter(|needed| Some(*needed) > GLIBC.parse().ok().as_ref());
    let size = runtime.size;
    let breaches = [
        too_new.map(|needed| format!("gpukit needs glibc {needed}, and may need {GLIBC} at most")),
        (gpukit.is_static).then(|| "gpukit is static, so it cannot load NVML".to_owned()),
        (gpukit.has_search_path || runtime.has_search_path).then(|| {
            "a program would look for libraries in a directory of this machine".to_owned()
        }),
        (!runtime.is_static).then(|| "gpukit-runtime is not static".to_owned()),
        (size >= RUNTIME_SIZE).then(|| {
            format!("gpukit-runtime has {size} bytes, and must stay under {RUNTIME_SIZE}")
        }),
    ];
    breaches.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_readelf_does() {
        let path = std::env::current_exe().unwrap();
        let script = r#"readelf -V "$0" | grep -o 'GLIBC_[0-9.]*[0-9]' | sort -V | tail -n 1"#;
        let mut readelf = std::process::Command::new("sh");
        let newest = crate::tools::run_for_text(readelf.args(["-c", script]).arg(&path)).unwrap();
        let program = Program::read(&path).unwrap();
        assert_eq!(format!("GLIBC_{}\n", program.glibc.unwrap()), newest);
        assert_eq!((program.arch, program.is_static), (Some(Arch::HOST), false));
        assert!(Program::read("/sbin/ldconfig".as_ref()).unwrap().is_static);
    }

    #[test]
    fn each_limit_holds_at_its_edge() {
        let count = |glibc: &str, size, is_static, has_search_path| {
            let runtime = Program {
                size,
                arch: None,
                is_static,
                glibc: None,
                has_search_path,
            };
            let gpukit = Program {
                is_static: false,
                glibc: glibc.parse().ok(),
                ..runtime.clone()
            };
            breaches(&[gpukit, runtime]).len()
        };
        assert_eq!(count("2.26", 4_999_999, true, false), 0);
        assert_eq!(count("2.3.4", 1, true, false), 0);
        assert_eq!(count("2.27", 1, true, false), 1);
        assert_eq!(count("2.17", 5_000_000, true, false), 1);
        assert_eq!(count("2.17", 1, false, false), 1);
        assert_eq!(count("2.17", 1, true, true), 1);
    }
}
