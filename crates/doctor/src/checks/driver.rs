//! The GPUs on the bus, the kernel modules, and the libraries that go with them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use gpukit_discover::Installation;
use gpukit_discover::roots::{self, Verdict};
use gpukit_linux::{elf, program};
use gpukit_model::beneath;
use gpukit_model::inventory::{Driver, FileKind};
use gpukit_model::text::quoted;
use gpukit_node::kernel::{self, Majors, PCI_DEVICES};
use gpukit_node::lookup;

use super::{Findings, or_ok};
use crate::facts::{Facts, unreadable};
use crate::report::{Finding, counted, listed};

const MODPROBE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn pci(facts: &Facts) -> Findings {
    facts.require_ordinary()?;
    let name = |path: &Path| {
        path.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let mut by_driver = BTreeMap::<Option<String>, Vec<String>>::new();
    for device in gpukit_node::pci::gpus().map_err(unreadable)? {
        let driver = device.join("driver").read_link().ok();
        let driver = driver.map(|link| name(&link));
        by_driver.entry(driver).or_default().push(name(&device));
    }
    let total = by_driver.values().map(Vec::len).sum();
    if total == 0 {
        return Err(
            if lookup::list(kernel::PROC_GPUS)
                .map_err(unreadable)?
                .is_empty()
            {
                let remedy = "see `lspci -d 10de:`; a virtual machine needs a GPU passed through";
                Finding::fail("no NVIDIA GPU is on the PCI bus", remedy)
            } else {
                Finding::skip(format!(
                    "the driver has GPUs that {PCI_DEVICES} does not show"
                ))
            },
        );
    }

    let mut usable = by_driver.remove(&Some("nvidia".into())).is_some();
    // Until the module is loaded, a GPU has no driver.
    usable |= kernel::module_version().map_err(unreadable)?.is_none()
        && by_driver.remove(&None).is_some();
    let others = by_driver.into_iter().map(|(driver, addresses)| {
        let addresses = listed(addresses);
        let Some(driver) = driver else {
            let detail = format!("the driver has not taken {addresses}");
            return Finding::fault(
                !usable,
                detail,
                "see `sudo dmesg | grep NVRM` for its reason",
            );
        };
        let detail = format!("{driver} holds {addresses}");
        match &*driver {
            "nouveau" | "nova" | "NovaCore" => Finding::fault(
                !usable,
                detail,
                format!(
                    "add `blacklist {driver}` to /etc/modprobe.d, rebuild the initramfs and reboot"
                ),
            ),
            // Set aside for virtual machines.
            _ if usable => Finding::ok(detail),
            _ => Finding::fail(
                detail,
                format!("unbind a GPU from {driver}, and let nvidia take it"),
            ),
        }
    });
    let count = Finding::ok(format!("{} on the bus", counted(total, "NVIDIA GPU")));
    Ok([count].into_iter().chain(others).collect())
}

pub(super) fn modules(facts: &Facts) -> Findings {
    facts.require_ordinary()?;
    // Only displays need nvidia-modeset.
    let missing = if kernel::module_version().map_err(unreadable)?.is_none() {
        "nvidia"
    } else if Majors::read()
        .map_err(unreadable)?
        .get("nvidia-uvm")
        .is_none()
    {
        "nvidia-uvm"
    } else {
        return Ok(vec![Finding::ok("nvidia and nvidia-uvm are loaded")]);
    };
    let detail = format!("{missing} is not loaded");
    let search = &facts.driver().search;
    let load = format!("run `sudo modprobe {missing}`");
    if !search.settings.load_modules {
        return Err(Finding::fail(
            format!("{detail}, and load-kmods is off"),
            load,
        ));
    }
    let Some(host) = roots::would_load_from(search).map_err(unreadable)? else {
        let remedy = "install the driver; with the GPU Operator, read its driver pod's log";
        return Err(Finding::fail(
            format!("{detail}, and the host has no driver to load it from"),
            remedy,
        ));
    };
    if host.program("modprobe").is_none() {
        return Err(Finding::fail(
            format!("{detail}, and there is no modprobe"),
            "install kmod",
        ));
    }
    let tried = program::run(
        host.command("modprobe").args(["--dry-run", missing]),
        MODPROBE_TIMEOUT,
    );
    Err(match tried {
        Ok(_) => Finding::warn(
            format!("{detail}; the next GPU container will try to load it"),
            facts.setup().refresh(),
        ),
        Err(error) => {
            let remedy =
                "install the driver's modules for this kernel, as with `sudo dkms autoinstall`";
            Finding::fail(format!("{detail}, and cannot be: {error}"), remedy)
        }
    })
}

pub(super) fn version(facts: &Facts) -> Findings {
    let driver = facts.driver();
    let problem = match &driver.located {
        Ok(Installation::Linux(located)) => {
            let (version, root) = (&located.version, located.roots.root.display());
            let detail = format!("the module and the libraries in {root} are both {version}");
            return Ok(vec![Finding::ok(detail)]);
        }
        Ok(other) => {
            return Ok(vec![Finding::ok(format!(
                "{} with {other}",
                facts.platform()
            ))]);
        }
        Err(problem) => problem,
    };
    let mismatch = driver
        .attempts
        .iter()
        .find_map(|attempt| match &attempt.verdict {
            Verdict::Mismatch { libraries, module } => Some((&attempt.root, libraries, module)),
            _ => None,
        });
    Err(match mismatch {
        Some((root, libraries, Some(module))) => Finding::fail(
            format!(
                "the module is {module}, but the libraries in {} are {}",
                root.display(),
                listed(libraries)
            ),
            &problem.remedy,
        ),
        Some((_, libraries, None)) => Finding::skip(format!(
            "the libraries are {}, and no module is loaded",
            listed(libraries)
        )),
        None if !facts.platform().is_ordinary() => Finding::skip("there is no usable driver"),
        None => Finding::skip("there are no libraries to compare the module with"),
    })
}

pub(super) fn libraries(facts: &Facts) -> Findings {
    let driver = facts.driver();
    let mut verdicts = driver.attempts.iter().map(|attempt| &attempt.verdict);
    let installation = match &driver.located {
        Err(problem) if !verdicts.any(|verdict| matches!(verdict, Verdict::Mismatch { .. })) => {
            return Err(Finding::of(true, problem));
        }
        _ => facts.installation()?,
    };
    let library = installation.library().path;
    let directory = library.parent().unwrap_or(&library).display();
    if let Some(located) = facts.located()?.filter(|it| !it.has_cuda) {
        let detail = format!(
            "{directory} has NVML, but there is no libcuda.so.{}",
            located.version
        );
        return Err(Finding::fail(
            detail,
            "install the driver's package that holds libcuda",
        ));
    }
    let drivers = facts
        .inventory()
        .into_iter()
        .map(|inventory| &inventory.driver);
    let flaws = installation
        .flaws()
        .iter()
        .map(|flaw| Finding::of(false, flaw));
    let faults = flaws.chain(drivers.flat_map(unusable_library)).collect();
    match installation {
        Installation::Tegra(_) => or_ok(
            faults,
            format!("the CSV files lead to libcuda ({directory})"),
        ),
        _ => or_ok(faults, format!("libcuda and NVML are there ({directory})")),
    }
}

/// The worst of the driver's libraries that is cut short, or that only root may read.
fn unusable_library(driver: &Driver) -> Option<Finding> {
    let libraries = driver
        .files
        .iter()
        .filter(|file| file.kind == FileKind::Library);
    let faults = libraries.filter_map(|library| {
        let file = File::open(beneath(&driver.roots.root, &library.source)).ok()?;
        let path = driver.roots.file_on_host(&library.source);
        if elf::Library::read(&file).is_err_and(|error| error.kind() == ErrorKind::InvalidData) {
            let detail = format!("{} is damaged", path.display());
            return Some(Finding::fault(
                library.is_libcuda(),
                detail,
                "install the driver again",
            ));
        }
        (file.metadata().ok()?.mode() & 0o004 == 0).then(|| {
            let detail = format!(
                "a container's user other than root cannot read {}",
                path.display()
            );
            Finding::warn(detail, format!("run `sudo chmod a+r {}`", quoted(&path)))
        })
    });
    faults.max_by_key(|finding| finding.status)
}
