//! Tells the platforms apart, and locates the driver of the one that this node is.

use std::io;

use gpukit_grant::cache::Unavailable;
use gpukit_linux::Root;
use gpukit_linux::host::Host;
use gpukit_model::inventory::Roots;
use gpukit_model::platform::{Platform, WSL2_NODE};
use gpukit_model::version::LOWEST_DRIVER_MAJOR;
use gpukit_node::fingerprint::Fingerprint;
use gpukit_node::lookup;
use gpukit_node::platform::{TEGRA_RELEASE, has_tegra_processor};

use crate::installation::Installation;
use crate::roots::{self, Attempt, Origin, Verdict, candidates};
use crate::search::Search;
use crate::tegra::Board;
use crate::wsl2::{self, Store};

/// The driver root of a platform other than ordinary Linux.
#[derive(Debug)]
pub(crate) struct Place {
    pub(crate) roots: Roots,
    pub(crate) host: Host,
    pub(crate) root: Root,
    origin: Origin,
}

type Outcome = (Vec<Attempt>, Result<Installation, Unavailable>);

/// Finds the driver, and lists the roots that were tried. It never starts NVML.
pub fn locate(search: &Search, fingerprint: &mut Fingerprint) -> Outcome {
    let (platform, place) = match marked(search) {
        Ok(Some(marked)) => marked,
        Ok(None) => return ordinary(search, fingerprint),
        Err(error) => return (Vec::new(), Err(lookup::problem(error).into())),
    };
    // A Tegra board with a discrete GPU may run the ordinary driver.
    let mut has_ordinary_libraries = false;
    if search.settings.platform.is_none() {
        let only_looking = Search {
            prepare: false,
            ..search.clone()
        };
        let (attempts, located) = roots::locate(&only_looking, &mut Fingerprint::default());
        if located.is_ok_and(|located| located.has_cuda) {
            return ordinary(search, fingerprint);
        }
        has_ordinary_libraries = attempts.iter().any(|attempt| match &attempt.verdict {
            Verdict::Mismatch { libraries, .. } => {
                (libraries.iter()).any(|version| version.major() >= LOWEST_DRIVER_MAJOR)
            }
            _ => false,
        });
    }
    let (root, origin) = (place.roots.root.clone(), place.origin);
    let found = match platform {
        Platform::Linux => return ordinary(search, fingerprint),
        Platform::Wsl2 => Store::locate(search, place, fingerprint).map(Installation::Wsl2),
        Platform::Tegra => Board::locate(search, place, fingerprint).map(Installation::Tegra),
    };
    let verdict = match &found {
        Ok(_) => Verdict::Serves(platform),
        Err(_) if platform == Platform::Tegra && has_ordinary_libraries => {
            return ordinary(search, fingerprint);
        }
        Err(_) => Verdict::Unusable(platform),
    };
    let attempt = Attempt {
        root,
        origin,
        verdict,
    };
    (vec![attempt], found.map_err(Unavailable::from))
}

fn ordinary(search: &Search, fingerprint: &mut Fingerprint) -> Outcome {
    let (attempts, located) = roots::locate(search, fingerprint);
    (attempts, located.map(Installation::Linux))
}

/// The first root that shows a platform other than ordinary Linux. Nothing here joins the
/// fingerprint, since a node changes its platform only with a reboot.
fn marked(search: &Search) -> io::Result<Option<(Platform, Place)>> {
    let by_processor = has_tegra_processor()?.then_some(Platform::Tegra);
    for candidate in candidates::list(&search.settings, &mut Fingerprint::default())? {
        let Some(root) = lookup::found(Root::open(candidate.seen()))? else {
            continue;
        };
        let has = |path| lookup::found(root.find(path)).map(|entry| entry.is_some());
        let platform = match search.settings.platform {
            Some(chosen) => Some(chosen),
            None if has(wsl2::DXCORE)? || has(WSL2_NODE)? => Some(Platform::Wsl2),
            None if has(TEGRA_RELEASE)? => Some(Platform::Tegra),
            None => by_processor.filter(|_| !candidate.is_driver_container),
        };
        if let Some(platform) = platform {
            let place = Place {
                roots: candidate.roots()?,
                host: candidate.host,
                origin: candidate.origin,
                root,
            };
            return Ok(Some((platform, place)));
        }
    }
    Ok(None)
}
