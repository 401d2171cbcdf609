//! What the machine's kernel and driver say, without what would identify its GPUs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpukit_linux::file::{self, MIB};
use gpukit_linux::{Context, program};

use crate::Result;
use crate::checks::TIMEOUT;

/// `x` is a hexadecimal digit.
const UUID: &[u8] = b"xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
/// A line `NAME: VALUE` loses its value if the name has one of these.
const IDENTIFYING: [&str; 4] = ["serial", "guid", "pdi", "chassis"];
const PCI_FILES: [&str; 6] = [
    "vendor",
    "device",
    "class",
    "numa_node",
    "local_cpulist",
    "uevent",
];

/// Its files go into the working directory.
pub(crate) struct Record {
    /// Each gets the number of its position, so that the files still agree with each other.
    uuids: Vec<String>,
}

impl Record {
    pub(crate) fn new(directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory).cannot("make", directory)?;
        // The path may be one that is about to be covered.
        std::env::set_current_dir(directory)?;
        Ok(Self { uuids: Vec::new() })
    }

    /// Returns the text as it was stored.
    pub(crate) fn add(&mut self, name: &str, text: &str) -> Result<String> {
        let text = self.anonymous(text);
        fs::write(name, &text).cannot("write", name)?;
        Ok(text)
    }

    /// Adds the kernel's files, the device nodes, and all that `nvidia-smi` learns from NVML.
    pub(crate) fn machine(&mut self) -> Result {
        let is_nvidias = |path: &PathBuf| {
            path.file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with("nvidia"))
        };
        let named = |directory| {
            file::list(directory)
                .unwrap_or_default()
                .into_iter()
                .filter(is_nvidias)
        };
        let mut files = Vec::from_iter(named("/proc/driver").flat_map(beneath));
        files.push("/proc/devices".into());
        files.extend(named("/sys/module").map(|module| module.join("version")));
        let bound = file::list("/sys/bus/pci/drivers/nvidia").unwrap_or_default();
        files.extend(
            bound
                .iter()
                .flat_map(|device| PCI_FILES.map(|name| device.join(name))),
        );
        let texts = files.iter().filter_map(|path| {
            Some(format!(
                "==> {}\n{}\n",
                path.display(),
                file::read_text(path, MIB).ok()?
            ))
        });
        self.add("kernel-files.txt", &String::from_iter(texts))?;

        let nodes = named("/dev").chain(["/dev/dri".into()]).flat_map(beneath);
        let nodes = nodes.filter_map(|path| {
            let node = path.metadata().ok()?;
            let (major, minor) = (
                rustix::fs::major(node.rdev()),
                rustix::fs::minor(node.rdev()),
            );
            Some(format!(
                "{} {major}:{minor} {:o} {}\n",
                path.display(),
                node.mode(),
                node.gid()
            ))
        });
        self.add("device-nodes.txt", &String::from_iter(nodes))?;

        let answers = match program::run(Command::new("nvidia-smi").arg("--query"), TIMEOUT) {
            Ok(answers) => file::decode(&answers).into_owned(),
            Err(error) => error.to_string(),
        };
        self.add("nvidia-smi.txt", &answers).map(drop)
    }

    fn anonymous(&mut self, text: &str) -> String {
        let mut text = String::from_iter(text.split_inclusive('\n').map(without_serial));
        let fits = |(shape, byte): (&u8, &u8)| {
            byte == shape && *byte == b'-' || *shape == b'x' && byte.is_ascii_hexdigit()
        };
        let mut from = 0;
        while let Some(offset) = (text.as_bytes()[from..].windows(UUID.len()))
            .position(|bytes| UUID.iter().zip(bytes).all(fits))
        {
            let place = from + offset..from + offset + UUID.len();
            let uuid = text[place.clone()].to_lowercase();
            let number = self
                .uuids
                .iter()
                .position(|known| *known == uuid)
                .unwrap_or_else(|| {
                    self.uuids.push(uuid);
                    self.uuids.len() - 1
                });
            from = place.end;
            text.replace_range(place, &format!("00000000-0000-0000-0000-{number:012x}"));
        }
        text
    }
}

fn without_serial(line: &str) -> String {
    let is_identifying = |name: &str| {
        IDENTIFYING
            .iter()
            .any(|word| name.to_lowercase().contains(word))
    };
    match line.split_once(':') {
        Some((name, _)) if is_identifying(name) => format!("{name}: (replaced)\n"),
        _ => line.to_owned(),
    }
}

/// `path` itself, or all that is beneath it.
fn beneath(path: PathBuf) -> Vec<PathBuf> {
    match file::list(&path) {
        Ok(paths) if !path.is_symlink() => paths.into_iter().flat_map(beneath).collect(),
        _ => vec![path],
    }
}
