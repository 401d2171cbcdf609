//! This process's mounts. The table is slow to read on a busy node, so callers avoid it if they
//! can.

use std::io;

use crate::file::{self, MIB};

const MAX_SIZE: u64 = 64 * MIB;

/// Paths keep the kernel's escapes, such as `\040`.
#[derive(Debug, PartialEq, Eq)]
pub struct MountLine {
    pub(crate) id: u64,
    /// `MAJOR:MINOR` of the file system.
    pub(crate) device: String,
    /// The directory of the file system that is mounted.
    pub root: String,
    pub point: String,
    /// What is mounted in it appears in other namespaces too.
    pub(crate) is_shared: bool,
    pub(crate) kind: String,
    pub(crate) options: String,
}

pub fn read() -> io::Result<Vec<MountLine>> {
    let table = file::read_text("/proc/self/mountinfo", MAX_SIZE)?;
    Ok(table.lines().filter_map(parse).collect())
}

pub fn parse(line: &str) -> Option<MountLine> {
    let (mount, file_system) = line.split_once(" - ")?;
    let mount: Vec<_> = mount.split(' ').collect();
    let [id, _parent, device, root, point, _flags, tags @ ..] = &mount[..] else {
        return None;
    };
    let mut file_system = file_system.split(' ');
    Some(MountLine {
        id: id.parse().ok()?,
        device: (*device).to_owned(),
        root: (*root).to_owned(),
        point: (*point).to_owned(),
        is_shared: tags.iter().any(|tag| tag.starts_with("shared:")),
        kind: file_system.next()?.to_owned(),
        options: file_system.nth(1)?.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tag_makes_a_mount_shared() {
        let line = parse("36 35 0:30 /docker/a /cg rw master:1 shared:7 - cgroup  rw,devices");
        let expected = MountLine {
            id: 36,
            device: "0:30".into(),
            root: "/docker/a".into(),
            point: "/cg".into(),
            is_shared: true,
            kind: "cgroup".into(),
            options: "rw,devices".into(),
        };
        assert_eq!(line, Some(expected));
        let line = parse("36 35 0:30 / /a rw master:1 - tmpfs shared:7 rw");
        assert!(!line.unwrap().is_shared);
        assert_eq!(parse("36 35 - tmpfs"), None);
    }
}
