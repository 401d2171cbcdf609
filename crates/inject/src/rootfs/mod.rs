//! The work inside a container's root. docs/hook.md has the rules that it keeps.
//!
//! A step that fails warns and the container starts: most programs need few of these steps, and
//! none of them grants or withholds a device. Only a read that fails by the host's fault stops it.

pub(crate) mod compat;
mod container;
pub(crate) mod devices;
mod driver;
mod image_layout;
pub(crate) mod links;
mod listing;
pub(crate) mod loader;
mod loader_config;
mod scan;
mod search;

use gpukit_model::Result;
use gpukit_model::rootfs::{Link, RootfsEdits};

pub(crate) use self::container::Container;
pub(crate) use self::driver::Driver;

/// Call it in the container's mount namespace, after the driver's files are mounted and before
/// the root is switched.
pub(crate) fn apply(container: &Container<'_>, edits: &RootfsEdits) -> Result<()> {
    let is_needed = |link: &&Link| !links::is_for_another_gpu(container, link);
    let links = links::make(container, edits.links.iter().filter(is_needed));
    if edits.freeze_device_nodes {
        devices::freeze_nodes(container);
    }
    if edits.application_profile {
        devices::write_profile(container);
    }
    // Last, since this is the step in which an image can exhaust the budget.
    if !edits.library_directories.is_empty() {
        let version = edits.driver_version.as_ref();
        let compat = edits.cuda_compat.as_ref().filter(|compat| {
            // Older compat packages lack the ELF note that gives their CUDA version, and would be
            // refused for that. So the CUDA version counts only where the driver's is not given.
            let cuda = (compat.host_cuda_version.as_ref()).filter(|_| version.is_none());
            compat::is_better(container, &compat.directory, version, cuda)
        });
        let driver = Driver {
            directories: &edits.library_directories,
            version,
            compat_directory: compat.map(|compat| compat.directory.as_path()),
            links: &links,
        };
        loader::update(container, &driver);
    }
    container.check_reads()
}
