//! Device nodes on the host, and the /dev/char links by which systemd knows them.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use gpukit_linux::{Context, atomic};
use gpukit_model::edits::DeviceNode;
use gpukit_model::inventory::Node;
use gpukit_model::platform::{TEGRA_NODE, WSL2_NODE};
use gpukit_model::version::parse_number;
use gpukit_model::{Problem, Remedy, Result, beneath};
use rustix::fs::{CWD, FileType, Mode, major, makedev, minor, mknodat};

use crate::lookup;

pub const CHAR_LINKS: &str = "/dev/char";

/// Whether a container that has the node at `path` has a GPU.
pub fn is_gpu_node(path: &Path) -> bool {
    gpu_minor(path).is_some()
}

/// The nodes that bring every GPU of their platform.
pub const JOINT_NODES: [&str; 2] = [WSL2_NODE, TEGRA_NODE];

pub fn is_joint_node(path: &Path) -> bool {
    JOINT_NODES.iter().any(|node| path == Path::new(node))
}

/// The inventory's `minor` of the GPUs behind a node such as `/dev/nvidia0`.
pub(crate) fn gpu_minor(path: &Path) -> Option<u32> {
    match is_joint_node(path) {
        true => Some(0),
        false => parse_number(path.to_str()?.strip_prefix("/dev/nvidia")?),
    }
}

/// The character device at `path` beneath `dev_root`, if there is one.
pub fn existing(dev_root: &Path, path: impl Into<PathBuf>) -> io::Result<Option<Node>> {
    let path = path.into();
    let file = lookup::metadata(beneath(dev_root, &path))?;
    let device = file.filter(|file| file.file_type().is_char_device());
    Ok(device.map(|file| Node {
        path,
        major: major(file.rdev()),
        minor: minor(file.rdev()),
        mode: file.mode() & 0o777,
        gid: file.gid(),
    }))
}

/// The character devices in `directory` whose names start with `prefix`.
pub fn matching(dev_root: &Path, directory: &str, prefix: &str) -> io::Result<Vec<Node>> {
    let paths = lookup::list(beneath(dev_root, directory))?;
    let names = paths.iter().filter_map(|path| path.file_name()?.to_str());
    let names = names.filter(|name| name.starts_with(prefix));
    names
        .filter_map(|name| existing(dev_root, Path::new(directory).join(name)).transpose())
        .collect()
}

/// The existing device node, if it has the numbers of `wanted`. Its mode and group are left to the
/// administrator.
pub fn present(dev_root: &Path, wanted: &Node) -> io::Result<Option<Node>> {
    let node = existing(dev_root, &wanted.path)?;
    Ok(node.filter(|node| (node.major, node.minor) == (wanted.major, wanted.minor)))
}

/// Makes the node, or replaces one whose numbers are out of date, and returns it as it then is.
pub fn ensure(dev_root: &Path, wanted: &Node) -> io::Result<Node> {
    if let Some(node) = present(dev_root, wanted)? {
        return Ok(node);
    }
    let path = beneath(dev_root, &wanted.path);
    // Docker leaves an empty directory where it was told to mount a node that did not exist yet.
    let _ = fs::remove_dir(&path);
    atomic::place(&path, |temporary| {
        let number = makedev(wanted.major, wanted.minor);
        let kind = FileType::CharacterDevice;
        mknodat(CWD, temporary, kind, Mode::empty(), number)?;
        chown(temporary, None, Some(wanted.gid))?;
        fs::set_permissions(temporary, Permissions::from_mode(wanted.mode))
    })
    .cannot("make the device node", &path)?;
    Ok(wanted.clone())
}

/// Makes `<directory>/MAJOR:MINOR` lead to `node`, unless it leads somewhere already. Without it, runc
/// before 1.2 cannot tell systemd of the device, and `systemctl daemon-reload` takes it away.
pub fn link_by_number(directory: &Path, major: u32, minor: u32, node: &Path) -> io::Result<()> {
    let link = directory.join(format!("{major}:{minor}"));
    if fs::metadata(&link).is_ok_and(|file| file.rdev() == makedev(major, minor)) {
        return Ok(());
    }
    let target = match node.strip_prefix("/dev") {
        Ok(name) if directory == Path::new(CHAR_LINKS) => Path::new("..").join(name),
        _ => node.to_owned(),
    };
    atomic::symlink(target, link).map(drop)
}

/// Fills in what a CDI spec left out, from the node on the host.
pub fn complete(node: &mut DeviceNode) -> Result<()> {
    node.kind.take_if(|kind| kind.is_empty());
    let numbered = node.major.is_some_and(|major| major != 0);
    if node.kind.as_deref() == Some("p") || (node.kind.is_some() && numbered) {
        // Without a mode, a runtime opens the node to all users.
        if node.file_mode.is_none() {
            let on_host = lookup::metadata(node.source()).map_err(lookup::problem)?;
            node.file_mode = on_host.map(|file| file.mode() & 0o777);
        }
        return Ok(());
    }
    let remedy = "load the device's driver, or generate the CDI spec again";
    let file = fs::metadata(node.source())
        .cannot("use", node.source())
        .remedy(remedy)?;
    let kind = match FileType::from_raw_mode(file.mode()) {
        FileType::CharacterDevice => "c",
        FileType::BlockDevice => "b",
        FileType::Fifo => "p",
        _ => "",
    };
    let differs = (node.kind.as_deref()).is_some_and(|listed| listed.replace('u', "c") != kind);
    if kind.is_empty() || differs {
        let path = node.source().display();
        let cause = format!("{path} is not the kind of device that its spec says");
        return Err(Problem::invalid(cause, remedy));
    }
    node.kind = Some(kind.to_owned());
    if !numbered {
        (node.major, node.minor) = (Some(major(file.rdev())), Some(minor(file.rdev())));
    }
    node.file_mode.get_or_insert(file.mode() & 0o777);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_lacks_only_its_mode_gets_the_hosts() {
        let directory = tempfile::tempdir().unwrap();
        let fifo = directory.path().join("fifo");
        mknodat(CWD, &fifo, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
        let modes = [fifo, directory.path().join("absent")].map(|path| {
            let mut node = DeviceNode {
                path,
                kind: Some("p".into()),
                ..DeviceNode::default()
            };
            complete(&mut node).unwrap();
            node.file_mode
        });
        assert_eq!(modes, [Some(0o600), None]);
    }
}
