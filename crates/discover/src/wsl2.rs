//! The inventory of a WSL2 distribution, whose driver is Windows' own.
//!
//! Windows keeps each driver in a directory of its own, a store, whose name changes with every
//! update. The libraries in `/usr/lib/wsl/lib` are small loaders that ask Windows for the store in
//! use. A container gets both directories whole, so no mount names a store, and even a CDI spec
//! stays right after an update.

use std::path::{Path, PathBuf};
use std::time::Instant;

use gpukit_grant::cache::Discovery;
use gpukit_model::inventory::{Driver, FileKind};
use gpukit_model::platform::{Platform, WSL2_NODE};
use gpukit_model::rootfs::Link;
use gpukit_model::{Result, beneath};
use gpukit_node::devices;
use gpukit_node::fingerprint::{Aspect, Fingerprint};
use gpukit_node::lookup::problem;
use gpukit_node::platform::WSL2_CUDA;
use gpukit_nvml::{DriverLibrary, ListDriverStores, ReadDriverVersion, Worker};

use crate::joint::{self, unavailable};
use crate::nodes::Nodes;
use crate::platform::Place;
use crate::search::Search;
use crate::tree::Tree;

const LIBRARIES: &str = "/usr/lib/wsl/lib";
const STORES: &str = "/usr/lib/wsl/drivers";
pub(crate) const DXCORE: &str = "/usr/lib/wsl/lib/libdxcore.so";
const SMI: &str = "/usr/lib/wsl/lib/nvidia-smi";
/// Only NVIDIA's stores have these.
const CUDA: &str = "libcuda.so.1.1";
const NVML: &str = "libnvidia-ml.so.1";
const RESTART: &str = "run `wsl --shutdown` in Windows, and start the distribution again";

/// The store of the NVIDIA driver that Windows uses now.
#[derive(Debug)]
pub struct Store {
    pub(crate) place: Place,
    /// Beneath the root.
    pub(crate) directory: PathBuf,
    has_smi: bool,
}

impl Store {
    pub(crate) fn locate(
        search: &Search,
        place: Place,
        fingerprint: &mut Fingerprint,
    ) -> Result<Self> {
        // A rollback returns to a store that is there already, and the times of these directories
        // need not follow Windows. But each driver brings its own copies of these files.
        for path in [WSL2_CUDA, SMI, &format!("{LIBRARIES}/{NVML}")] {
            fingerprint.watch(Aspect::Identity, beneath(&place.roots.root, path));
        }
        let mut tree = Tree {
            root: &place.root,
            fingerprint,
        };
        tree.watch(Path::new(STORES));
        let mut has = |path: &Path| tree.file(path).map(|it| it.is_some()).map_err(problem);
        let node = devices::existing(&place.roots.dev_root, WSL2_NODE).map_err(problem)?;
        if node.is_none() || !has(DXCORE.as_ref())? {
            return Err(unavailable(
                format!(
                    "Windows gives this distribution no GPU: {WSL2_NODE} or {DXCORE} is missing"
                ),
                "use WSL 2 and not WSL 1, remove gpuSupport=false from .wslconfig, and run `wsl --update`",
            ));
        }
        // An older driver's store may still be there, so only Windows can tell which one counts.
        let dxcore = DriverLibrary::beneath(&place.roots.root, DXCORE.as_ref(), &[]);
        let deadline = Instant::now() + search.settings.timeout;
        let stores = Worker::start(&dxcore)?.ask(ListDriverStores, deadline)?;
        for directory in stores {
            if !has(&directory.join(CUDA))? {
                continue;
            }
            if !has(WSL2_CUDA.as_ref())? {
                let cause = format!("Windows has an NVIDIA driver, but {WSL2_CUDA} is missing");
                return Err(unavailable(cause, RESTART));
            }
            let has_smi = has(SMI.as_ref())?;
            return Ok(Self {
                place,
                directory,
                has_smi,
            });
        }
        Err(unavailable(
            "Windows has no NVIDIA GPU with a driver for WSL2",
            "install NVIDIA's driver in Windows, and none in the distribution",
        ))
    }

    fn loader_path(&self) -> [PathBuf; 2] {
        [self.directory.clone(), LIBRARIES.into()]
    }

    /// The store's own, since the loader would look for the store outside a pod's view of the host.
    pub(crate) fn nvml(&self) -> DriverLibrary {
        let root = &self.place.roots.root;
        DriverLibrary::beneath(root, &self.directory.join(NVML), &self.loader_path())
    }

    pub(crate) fn describe(
        &self,
        search: &Search,
        mut fingerprint: Fingerprint,
        worker: &mut Worker,
    ) -> Result<Discovery> {
        let (place, deadline) = (&self.place, Instant::now() + search.settings.timeout);
        let mut nodes = Nodes::new(&place.roots, &place.host, search.prepare).map_err(problem)?;
        let node = nodes.foreign(WSL2_NODE.into()).map_err(problem)?;
        let node = node.ok_or_else(|| unavailable(format!("{WSL2_NODE} is gone"), RESTART))?;
        let version = worker
            .ask(ReadDriverVersion, deadline)
            .map_err(|mut problem| {
                if problem != gpukit_nvml::hung() {
                    RESTART.clone_into(&mut problem.remedy);
                }
                problem
            })?;
        let (cuda_version, gpus) = joint::ask_nvml(worker, deadline, RESTART)?;

        let mut libraries = joint::file(FileKind::LibraryDirectory, LIBRARIES.into());
        libraries.links.extend(self.has_smi.then(|| Link {
            path: "/usr/bin/nvidia-smi".into(),
            target: SMI.into(),
        }));
        let driver = Driver {
            cuda_version,
            files: vec![libraries, joint::file(FileKind::Directory, STORES.into())],
            nvml: Some(self.directory.join(NVML)),
            loader_path: self.loader_path().into(),
            ..joint::driver(Platform::Wsl2, place, version)
        };
        Ok(Discovery {
            inventory: joint::inventory(driver, gpus, &node, &[]),
            warnings: nodes.finish(&mut fingerprint),
            fingerprint,
        })
    }
}
