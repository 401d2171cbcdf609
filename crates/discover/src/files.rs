//! Lists the files of a driver that has been located.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use gpukit_model::Version;
use gpukit_model::capability::Capabilities;
use gpukit_model::inventory::{DriverFile, FileKind};
use gpukit_model::rootfs::Link;
use gpukit_node::fingerprint::Fingerprint;

use crate::roots::Located;
use crate::search::{self, Search};
use crate::tree::{Directory, Tree, library_kind};
use crate::{catalog, layout};

struct Collector<'a> {
    tree: Tree<'a>,
    version: &'a Version,
    files: Vec<DriverFile>,
}

pub(crate) fn collect(
    located: &Located,
    search: &Search,
    fingerprint: &mut Fingerprint,
) -> io::Result<Vec<DriverFile>> {
    let tree = Tree {
        root: &located.root,
        fingerprint,
    };
    let mut collector = Collector {
        tree,
        version: &located.version,
        files: Vec::new(),
    };
    let library_directories: Vec<_> = located.directories.iter().map(|f| f.path.clone()).collect();
    let prefixes = layout::prefixes(&library_directories);
    for directory in &located.directories {
        collector.libraries(directory)?;
        if let Some(vdpau) = collector.tree.directory(&directory.path.join("vdpau"))? {
            collector.libraries(&vdpau)?;
        }
    }
    collector.xorg_modules(&layout::xorg_directories(&library_directories))?;
    let on_path = search::inside(located.root.path(), &search.program_directories);
    collector.programs(&layout::program_directories(&prefixes, &on_path))?;
    collector.firmware(&prefixes)?;
    match &search::inside(located.root.path(), &search.config_directories)[..] {
        [] => collector.configs(&layout::config_directories(&prefixes), &library_directories)?,
        given => collector.configs(given, &[])?,
    }
    Ok(collector.files)
}

impl Collector<'_> {
    fn libraries(&mut self, directory: &Directory) -> io::Result<()> {
        for name in &directory.names {
            let Some((stem, version)) = name.split_once(".so.") else {
                continue;
            };
            let is_platform = catalog::PLATFORM_LIBRARIES.contains(&stem) && version.contains('.');
            let is_drivers = version == self.version.as_str() || stem == "libnvidia-nvvm70";
            if (is_drivers || is_platform)
                && let Some(entry) = self.tree.file(&directory.path.join(name))?
                && let Some((kind, soname)) = library_kind(&entry)?
            {
                let kind = match kind {
                    FileKind::Library if is_platform => FileKind::PlatformLibrary,
                    FileKind::Library if stem == "libglxserver_nvidia" => FileKind::XorgModule,
                    kind => kind,
                };
                self.add_library(directory, name, entry.path, kind, soname);
            }
        }
        Ok(())
    }

    fn add_library(
        &mut self,
        directory: &Directory,
        name: &str,
        source: PathBuf,
        kind: FileKind,
        soname: Option<String>,
    ) {
        // One copy of each: a CUDA compat directory can hold the driver's own version a second time.
        if self
            .files
            .iter()
            .any(|file| file.kind == kind && file.path.ends_with(name))
        {
            return;
        }
        let path = if source.ends_with(name) {
            source.clone()
        } else {
            directory.path.join(name)
        };
        let path = layout::clear_of_volumes(path);
        let stem = name.split(".so").next().unwrap_or(name);
        let links = library_links(
            directory,
            name,
            stem,
            soname.filter(|soname| !soname.contains('/')),
        );
        let links = links.into_iter().map(|(link, target)| Link {
            path: path.with_file_name(link),
            target: target.into(),
        });
        let (links, capabilities) = (links.collect(), catalog::library_capabilities(stem));
        self.push(DriverFile {
            kind,
            source,
            path,
            capabilities,
            links,
        });
    }

    fn xorg_modules(&mut self, directories: &[PathBuf]) -> io::Result<()> {
        if let Some((path, source)) = self.first(directories, "nvidia_drv.so")? {
            let path = layout::clear_of_volumes(path);
            self.add(FileKind::XorgModule, source, path, Capabilities::RENDERING);
        }
        let name = format!("libglxserver_nvidia.so.{}", self.version);
        if let Some((path, source)) = self.first(directories, &name)?
            && let Some(parent) = path.parent()
            && let Some(directory) = self.tree.directory(parent)?
        {
            self.add_library(&directory, &name, source, FileKind::XorgModule, None);
        }
        Ok(())
    }

    fn programs(&mut self, directories: &[PathBuf]) -> io::Result<()> {
        for (name, capabilities) in catalog::PROGRAMS {
            let Some((found, source)) = self.first(directories, name)? else {
                continue;
            };
            let on_path = |directory: &&str| Path::new(directory).join(name) == found;
            let directory = layout::STANDARD_PROGRAM_DIRECTORIES
                .into_iter()
                .find(on_path);
            let path = Path::new(directory.unwrap_or("/usr/bin")).join(name);
            // Where the program is a wrapper script, it calls a hidden file beside it.
            let hidden = format!(".{name}");
            let wrapped = self.tree.file(&found.with_file_name(&hidden))?;
            self.add(FileKind::Program, source, path.clone(), capabilities);
            if let Some(entry) = wrapped {
                self.add(
                    FileKind::Program,
                    entry.path,
                    path.with_file_name(hidden),
                    capabilities,
                );
            }
        }
        Ok(())
    }

    fn firmware(&mut self, prefixes: &[&Path]) -> io::Result<()> {
        let own = format!("nvidia/{}", self.version);
        let usual = layout::firmware_directories()?
            .into_iter()
            .map(|directory| match layout::is_where_volumes_go(&directory) {
                true => (directory, "/lib/firmware".into()),
                false => (directory.clone(), directory),
            });
        let moved = prefixes
            .iter()
            .map(|prefix| (prefix.join("firmware"), "/lib/firmware".into()));
        for (on_host, in_container) in usual.chain(moved) {
            let Some(directory) = self.tree.directory(&on_host.join(&own))? else {
                continue;
            };
            for name in directory
                .names
                .iter()
                .filter(|n| n.starts_with("gsp") && n.ends_with(".bin"))
            {
                if let Some(entry) = self.tree.file(&directory.path.join(name))? {
                    let path = in_container.join(&own).join(name);
                    self.add(
                        FileKind::Firmware,
                        entry.path,
                        path,
                        Capabilities::WHOLE_DRIVER,
                    );
                }
            }
        }
        Ok(())
    }

    fn configs(
        &mut self,
        directories: &[PathBuf],
        library_directories: &[PathBuf],
    ) -> io::Result<()> {
        for (destination, name, capabilities) in catalog::configs() {
            let mut found = self.first(directories, &name)?;
            if found.is_none() && name == "nvidia/nvoptix.bin" {
                found = self.first(library_directories, "nvoptix.bin")?;
            }
            if let Some((_, source)) = found {
                self.add(
                    FileKind::Config,
                    source,
                    Path::new(destination).join(name),
                    capabilities,
                );
            }
        }
        Ok(())
    }

    /// The first path at which `name` is found, and the file that it resolves to.
    fn first(
        &mut self,
        directories: &[PathBuf],
        name: &str,
    ) -> io::Result<Option<(PathBuf, PathBuf)>> {
        for path in directories.iter().map(|directory| directory.join(name)) {
            if let Some(entry) = self.tree.file(&path)? {
                return Ok(Some((path, entry.path)));
            }
        }
        Ok(None)
    }

    fn add(&mut self, kind: FileKind, source: PathBuf, path: PathBuf, capabilities: Capabilities) {
        self.push(DriverFile {
            kind,
            source,
            path,
            capabilities,
            links: Vec::new(),
        });
    }

    fn push(&mut self, new: DriverFile) {
        // One config may be wanted at two paths; any other file is mounted once.
        let repeats = |file: &DriverFile| {
            file.path == new.path || (file.source == new.source && new.kind != FileKind::Config)
        };
        if !self.files.iter().any(repeats) {
            self.files.push(new);
        }
    }
}

/// Names and targets, relative to the library's directory.
fn library_links(
    directory: &Directory,
    name: &str,
    stem: &str,
    soname: Option<String>,
) -> BTreeMap<String, String> {
    let plain = format!("{stem}.so");
    let by_major = || {
        let is_major = |listed: &&String| {
            let major = listed
                .strip_prefix(&plain)
                .and_then(|rest| rest.strip_prefix('.'));
            major.is_some_and(|major| !major.contains('.'))
        };
        directory.names.iter().find(is_major).cloned()
    };
    let soname = soname.or_else(by_major).unwrap_or_else(|| name.to_owned());
    let mut links = BTreeMap::from([(soname.clone(), name.to_owned())]);
    if directory.names.contains(&plain) && soname != plain {
        links.insert(plain, soname);
    }
    if let Some((link, target)) = catalog::extra_link(stem) {
        links.insert(link.to_owned(), target.unwrap_or(name).to_owned());
    }
    links.remove(name);
    links
}
