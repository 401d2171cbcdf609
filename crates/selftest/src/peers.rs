//! Copies between GPUs, in one process that has them all.

use gpukit_health::Flaw;
use gpukit_model::Result;
use gpukit_model::inventory::Gpu;
use gpukit_nvml::Reading;

use crate::bandwidth::{Sample, judge};
use crate::child::{Child, Step, Stop};
use crate::report::Status;
use crate::steps::Steps;
use crate::subject::{self, PEER_COPIES, Subject};

impl<'a> Steps<'a> {
    /// Each sound GPU sends to the next, or to that with which it has most NVLinks.
    pub(crate) fn copy_between(&self, subjects: &mut [Subject<'a>]) -> Result<()> {
        let is_sound = |it: &Subject<'_>| {
            it.has_started() && it.checks.iter().all(|it| it.flaw <= Some(Flaw::BadCopies))
        };
        let sound = subjects.iter().enumerate().filter(|(_, it)| is_sound(it));
        let gpus: Vec<(usize, &Gpu)> = sound
            .filter_map(|(place, it)| Some((place, it.gpu.filter(|gpu| !gpu.mig_enabled)?)))
            .collect();
        if gpus.len() < 2 {
            for (place, _) in gpus {
                subjects[place].note(
                    PEER_COPIES,
                    Status::Skipped,
                    "no other GPU is in this test".into(),
                );
            }
            return Ok(());
        }
        let mut child = Child::new(
            &Vec::from_iter(gpus.iter().map(|(_, gpu)| &*gpu.uuid)),
            self.options.timeout,
        )?;
        let started = child.take(&Step::start(&self.inventory.driver, gpus.len())?);
        // Each of these GPUs has started alone, so this failure is none of theirs.
        let mut obstacle = started
            .err()
            .map(|stop| subject::check(PEER_COPIES, Err(stop)).detail);
        let (mut samples, readings) = (Vec::new(), self.measure().readings);
        for (from, &(place, gpu)) in gpus.iter().enumerate() {
            if let Some(why) = &obstacle {
                subjects[place].note(PEER_COPIES, Status::Skipped, why.clone());
                continue;
            }
            let nvlinks = |to: &usize| {
                gpu.peers
                    .iter()
                    .find(|it| it.index == gpus[*to].1.index)
                    .map_or(0, |it| it.nvlinks)
            };
            let others = (1..gpus.len()).rev().map(|step| (from + step) % gpus.len());
            let to = others.max_by_key(nvlinks).unwrap_or(from);
            let reply = child.take(&Step::PeerCopies(from, to));
            // After a failed call, CUDA is of no more use in that process.
            obstacle = matches!(reply, Err(Stop::Failed(_)))
                .then(|| "a copy between other GPUs has failed".to_owned());
            let mut check = subject::check(PEER_COPIES, reply);
            let ends = [gpu, gpus[to].1];
            check.detail = format!(
                "GPU {} to GPU {}: {}",
                ends[0].index, ends[1].index, check.detail
            );
            // Each GPU has just passed alone, and on PCIe the usual cause is a setting of the host.
            if check.status == Status::Fail && nvlinks(&to) == 0 {
                check.flaw = Some(Flaw::BadCopies);
                check.detail += "; look at the host's IOMMU and at PCIe ACS";
            }
            match check.gigabytes_per_second {
                Some(_) if nvlinks(&to) == 0 && !self.is_alone => {}
                Some(rate) => samples.push(Sample::of_peers(
                    place,
                    rate,
                    ends,
                    ends.map(|gpu| reading(&readings, gpu)),
                )),
                None if check.status == Status::Pass => check.status = Status::Skipped,
                // Nothing tells which end is at fault.
                None if check.status == Status::Fail => {
                    subjects[gpus[to].0].checks.push(check.clone())
                }
                None => {}
            }
            subjects[place].checks.push(check);
        }
        child.end();
        judge(subjects, PEER_COPIES, &samples);
        Ok(())
    }
}

fn reading<'a>(readings: &'a [Reading], gpu: &Gpu) -> Option<&'a Reading> {
    readings.iter().find(|it| it.pci_bus_id == gpu.pci_bus_id)
}
