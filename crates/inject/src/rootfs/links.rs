//! The links that the driver's files have on the host.

use std::io;
use std::path::Path;

use gpukit_linux::confined::{Directory, split};
use gpukit_model::rootfs::Link;

use super::container::Container;

pub(crate) struct Attempt<'a> {
    pub link: &'a Link,
    pub has_failed: bool,
}

/// Makes each link, in place of whatever the image has there.
pub(crate) fn make<'a>(
    container: &Container<'_>,
    links: impl IntoIterator<Item = &'a Link>,
) -> Vec<Attempt<'a>> {
    let mut open: Option<(&Path, Directory)> = None;
    let mut make = |link: &'a Link| -> io::Result<()> {
        let (parent, name) = split(&link.path)?;
        let directory = match &mut open {
            Some((path, directory)) if *path == parent => directory,
            other => {
                let directory = container.writer.make_directory(parent)?;
                &mut other.insert((parent, directory)).1
            }
        };
        directory.link(name, link.target.as_os_str())
    };
    let mut errors = Vec::new();
    let attempt = |link| Attempt {
        link,
        has_failed: make(link).map_err(|error| errors.push(error)).is_err(),
    };
    let made: Vec<_> = links.into_iter().map(attempt).collect();
    let missing = errors.len();
    if let Some(first) = errors.into_iter().next() {
        container.warn_if_failed(
            Err(first),
            &format!("{missing} of {} links are missing", made.len()),
            "if a program opens them by path, keep that directory writable and mount nothing over it",
        );
    }
    made
}

/// Our CDI specs list the DRM links of all their GPUs, of which the container may have only some.
pub(super) fn is_for_another_gpu(container: &Container<'_>, link: &Link) -> bool {
    let node = Path::new("/dev/dri").join(link.target.file_name().unwrap_or_default());
    link.path.starts_with("/dev/dri/by-path") && container.root.find(node).is_err()
}
