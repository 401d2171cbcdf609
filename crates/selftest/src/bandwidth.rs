//! Judges the rates of copies by the link's own, and by those of like GPUs.
//!
//! Sound GPUs differ with their distance from the CPU, and none reaches its link's rate. The limits
//! leave room for that, and find a link that has lost half of its lanes or a generation.

use gpukit_health::Flaw;
use gpukit_model::inventory::{Gpu, PciePath};
use gpukit_nvml::{PcieLink, Reading};

use crate::report::{Check, Status};
use crate::subject::Subject;

const OF_LINK: f64 = 0.25;
const OF_OTHERS: f64 = 0.55;
/// One lane's GB/s in each generation of PCIe.
const LANES: [f64; 6] = [0.25, 0.5, 0.985, 1.969, 3.938, 7.563];

/// What a rate depends on, short of a fault.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Route<'a> {
    models: [&'a str; 2],
    lanes: Option<u32>,
    nvlinks: u32,
    path: Option<PciePath>,
}

/// A rate, with what it is judged by.
pub(crate) struct Sample<'a> {
    /// The place of its subject.
    place: usize,
    rate: f64,
    /// `None` if it has no like.
    route: Option<Route<'a>>,
    link_rate: Option<f64>,
}

impl<'a> Sample<'a> {
    /// `link` is as it was just after the copies. A virtual machine shows none, and its GPUs may lie
    /// anywhere in a host that others use too.
    pub(crate) fn of_host(place: usize, rate: f64, gpu: &'a Gpu, link: Option<PcieLink>) -> Self {
        let lane =
            |link: PcieLink| LANES.get(usize::try_from(link.generation).ok()?.checked_sub(1)?);
        // A desktop's slots differ in lanes and in generation, and one may hang on the chipset.
        let like = link.filter(|_| !gpu.is_for_desktops());
        Self {
            place,
            rate,
            route: like.map(|link| Route {
                models: [&gpu.name, ""],
                lanes: Some(link.slot_width),
                nvlinks: 0,
                path: None,
            }),
            link_rate: link.and_then(|link| Some(lane(link)? * f64::from(link.width))),
        }
    }

    pub(crate) fn of_peers(
        place: usize,
        rate: f64,
        [from, to]: [&'a Gpu; 2],
        readings: [Option<&Reading>; 2],
    ) -> Self {
        let peer = from.peers.iter().find(|peer| peer.index == to.index);
        let nvlinks = peer.map_or(0, |peer| peer.nvlinks);
        let speed = readings[0]
            .and_then(|it| it.nvlink_megabytes_per_second)
            .filter(|_| nvlinks > 0);
        let [one, other] = readings.map(|it| Some(it?.pcie?.slot_width));
        let lanes = one
            .zip(other)
            .map(|(one, other)| one.min(other))
            .filter(|_| nvlinks == 0);
        let has_like = nvlinks > 0 || (lanes.is_some() && !from.is_for_desktops());
        let path = peer.and_then(|peer| peer.pcie).filter(|_| nvlinks == 0);
        Self {
            place,
            rate,
            route: has_like.then_some(Route {
                models: [&from.name, &to.name],
                lanes,
                nvlinks,
                path,
            }),
            link_rate: speed.map(|speed| speed as f64 / 1000.0 * f64::from(nvlinks)),
        }
    }

    /// Why it is too slow among `all`.
    fn shortfall(&self, all: &[Self]) -> Option<String> {
        let like = all
            .iter()
            .filter(|it| it.place != self.place && it.route.is_some() && it.route == self.route);
        let mut rates = Vec::from_iter(like.map(|it| it.rate));
        rates.sort_by(f64::total_cmp);
        let median = rates.get(rates.len().saturating_sub(1) / 2);
        let of_link = self.link_rate.filter(|link| self.rate < OF_LINK * link);
        let of_others = median.filter(|others| self.rate < OF_OTHERS * **others);
        (of_link.map(|link| format!("its link carries {link:.1}")))
            .or(of_others.map(|others| format!("GPUs like it reach {others:.1}")))
    }

    fn judge(&self, all: &[Self], check: &mut Check) {
        if let Some(shortfall) = self.shortfall(all) {
            (check.status, check.flaw) = (Status::Fail, Some(Flaw::BadCopies));
            check.detail = format!("{}, where {shortfall}", check.detail);
        }
    }
}

pub(crate) fn judge(subjects: &mut [Subject<'_>], name: &str, samples: &[Sample<'_>]) {
    for sample in samples {
        let checks = subjects[sample.place].checks.iter_mut();
        for check in checks.filter(|it| it.name == name && it.gigabytes_per_second.is_some()) {
            sample.judge(samples, check);
        }
    }
}
