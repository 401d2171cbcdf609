//! `nvidia-container-cli list`.

use std::path::PathBuf;

use gpukit_grant::cache;
use gpukit_model::Result;
use gpukit_model::inventory::FileKind;

use super::{Global, Selection};
use crate::{driver, output};

/// With no flag, or only --imex-channel, everything is listed but MIG's rights.
#[derive(Default, PartialEq, clap::Args)]
#[command(args_override_self = true)]
pub(super) struct Command {
    #[command(flatten)]
    selection: Selection,
    /// List the libraries
    #[arg(short, long)]
    libraries: bool,
    /// List the programs
    #[arg(short, long)]
    binaries: bool,
    /// List the sockets and pipes
    #[arg(short, long)]
    ipcs: bool,
    /// List the firmware
    #[arg(short, long)]
    firmwares: bool,
}

impl Command {
    pub(super) fn run(mut self, global: &Global) -> Result<()> {
        let mut bare = Self::default();
        (bare.selection.imex_channel).clone_from(&self.selection.imex_channel);
        if self == bare {
            self.selection.device.push("all".to_owned());
            self.selection.compat32 = true;
            (self.libraries, self.binaries, self.ipcs, self.firmwares) = (true, true, true, true);
        }
        let selection = &self.selection;
        let driver = driver::inventory_of(cache::load(&global.settings))?.driver;
        let roots = driver.roots.clone().as_seen_here();
        let edits = selection.plan(&selection.request(global)?, global)?.edits;
        let files = |is_wanted: bool, kinds: &[FileKind]| -> Vec<PathBuf> {
            let files = driver.files.iter();
            let files = files.filter(|file| is_wanted && kinds.contains(&file.kind));
            files.map(|file| roots.file_on_host(&file.source)).collect()
        };

        let mut paths = Vec::new();
        for node in &edits.device_nodes {
            let is_control = (driver.control_nodes.iter()).any(|control| control.path == node.path);
            // Callers expect only the nodes of NVIDIA's own modules.
            let is_left_out =
                node.path.starts_with("/dev/dri") || (is_control && selection.device.is_empty());
            if !is_left_out && !paths.iter().any(|path| path == node.source()) {
                paths.push(node.source().to_owned());
            }
        }
        paths.extend(files(self.binaries, &[FileKind::Program]));
        paths.extend(files(
            self.libraries,
            &[
                FileKind::Library,
                FileKind::PlatformLibrary,
                FileKind::LibraryDirectory,
                FileKind::Directory,
            ],
        ));
        paths.extend(files(
            self.libraries && selection.compat32,
            &[FileKind::Library32],
        ));
        let sockets = edits
            .mounts
            .iter()
            .filter(|mount| self.ipcs && !mount.has_option("ro"));
        paths.extend(sockets.map(|mount| mount.host_path.clone()));
        paths.extend(files(self.firmwares, &[FileKind::Firmware]));
        let lines = paths.iter().map(|path| format!("{}\n", path.display()));
        output::print(lines.collect::<String>())
    }
}
