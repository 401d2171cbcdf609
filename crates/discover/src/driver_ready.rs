//! The file in which the GPU Operator says where it found the driver.

use std::io;
use std::path::{Component, Path, PathBuf};

use gpukit_linux::Root;
use gpukit_linux::file::{self, KIB};
use gpukit_linux::host::Host;

use crate::tree::hint;

pub(crate) const PATH: &str = "/run/nvidia/validations/driver-ready";
const MAX_SIZE: u64 = 64 * KIB;

/// Paths on the host.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct DriverReady {
    /// Without `/`. The last line comes first, since that is the one a shell would keep.
    pub roots: Vec<PathBuf>,
    pub dev_root: Option<PathBuf>,
}

impl DriverReady {
    /// A file that is absent or makes no sense names nothing.
    pub(crate) fn read(host: &Host) -> io::Result<Self> {
        let bytes = Root::open(&host.view).and_then(|root| root.read(PATH, MAX_SIZE));
        let bytes = hint(bytes)?.unwrap_or_default();
        Ok(Self::parse(bytes))
    }

    pub fn parse(bytes: impl AsRef<[u8]>) -> Self {
        let text = file::decode(bytes.as_ref());
        let settings: Vec<_> = text.lines().rev().filter_map(assignment).collect();
        let paths = |wanted| {
            let values = settings.iter().filter(move |(name, _)| *name == wanted);
            values
                .map(|(_, value)| PathBuf::from(value))
                .filter(|path| path.is_absolute())
        };
        let names_a_directory =
            |path: &Path| path.components().any(|c| matches!(c, Component::Normal(_)));
        Self {
            roots: paths("NVIDIA_DRIVER_ROOT")
                .filter(|path| names_a_directory(path))
                .collect(),
            dev_root: paths("NVIDIA_DEV_ROOT").next(),
        }
    }
}

fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let name = name.trim().trim_start_matches("export ").trim();
    let value = value.trim();
    let value = match value.chars().next()? {
        quote @ ('"' | '\'') => value[1..].split_once(quote)?.0,
        _ => value.split(" #").next()?.split("\t#").next()?,
    };
    Some((name, value.trim()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn values_that_name_no_root_are_skipped() {
        for value in ["", "/", "//.", "/..", "driver", "'/unclosed", "\0\0"] {
            let ready = DriverReady::parse(format!("NVIDIA_DRIVER_ROOT={value}\n"));
            assert_eq!(ready, DriverReady::default(), "{value:?}");
        }
        let text = "#NVIDIA_DRIVER_ROOT=/a\nNVIDIA_DRIVER_ROOT=/b\nNVIDIA_DRIVER_ROOT=/c\nNVIDIA_DEV_ROOT=/";
        let expected = DriverReady {
            roots: vec!["/c".into(), "/b".into()],
            dev_root: Some("/".into()),
        };
        assert_eq!(DriverReady::parse(text), expected);
    }

    proptest! {
        #[test]
        fn a_root_is_found_however_its_line_is_written(
            root in "(/[a-z0-9_-]{1,6}){1,3}",
            before in "\u{feff}?(\\PC{0,12}\r?\n)?[ \t]{0,2}(export )?",
            equals in " ?= ?",
            quote in "['\"]?",
            after in "( #\\PC{0,8})? ?(\r?\n)?",
        ) {
            let text = format!("{before}NVIDIA_DRIVER_ROOT{equals}{quote}{root}{quote}{after}");
            prop_assert_eq!(DriverReady::parse(text).roots, [PathBuf::from(root)]);
        }
    }
}
