//! Chooses the free devices that suit a container best.

use std::collections::{HashSet, VecDeque};

use gpukit_model::{Problem, Result, topology};

use crate::resources::{Device, find};
use gpukit_config::plugin::Policy;

/// The position of a device in the resource, and one of its ids.
type Placed<'a> = (usize, &'a str);

/// Chooses `size` of the kubelet's ids, which include all of `required`.
pub fn prefer(
    available: &[String],
    required: &[String],
    size: usize,
    devices: &[Device],
    policy: Policy,
) -> Result<Vec<String>> {
    let mut seen = HashSet::new();
    let required = (required.iter().filter(|id| seen.insert(*id)))
        .map(|id| Ok((find(devices, id)?, id.as_str())))
        .collect::<Result<Vec<Placed<'_>>>>()?;
    // The kubelet's list may be a moment older than ours.
    let mut optional: Vec<Placed<'_>> = (available.iter().filter(|id| seen.insert(*id)))
        .filter_map(|id| Some((find(devices, id).ok()?, id.as_str())))
        .collect();
    // The kubelet lists them in random order.
    optional.sort_unstable_by_key(|(place, id)| (*place, id.len(), *id));
    let free = required.len() + optional.len();
    if !(required.len()..=free).contains(&size) {
        return Err(Problem::new(
            format!(
                "cannot choose {size} devices when {} are required and {free} are free",
                required.len()
            ),
            "create the pod again",
        ));
    }
    // A container can be the client of only one daemon.
    if devices.iter().any(|device| device.mps.is_some()) {
        let count = |ids: &[Placed<'_>], place| ids.iter().filter(|(at, _)| *at == place).count();
        let has_room = |place: &usize| {
            count(&required, *place) == required.len()
                && required.len() + count(&optional, *place) >= size
        };
        let roomy = Vec::from_iter((0..devices.len()).filter(has_room));
        let among_them = Vec::from_iter(
            optional
                .iter()
                .copied()
                .filter(|(at, _)| roomy.contains(at)),
        );
        let first = by_use(
            &required,
            &among_them,
            required.len().max(1),
            devices,
            policy,
        );
        if let Some(place) = first
            .first()
            .and_then(|id| find(devices, id).ok())
            .filter(has_room)
        {
            optional.retain(|(at, _)| *at == place);
        }
    }
    let chosen = if devices
        .iter()
        .all(|device| !device.is_mig && device.replicas.is_none())
    {
        by_topology(&required, &optional, size, devices)
    } else {
        by_use(&required, &optional, size, devices, policy)
    };
    Ok(chosen.into_iter().map(str::to_owned).collect())
}

fn by_topology<'a>(
    required: &[Placed<'a>],
    optional: &[Placed<'a>],
    size: usize,
    devices: &[Device],
) -> Vec<&'a str> {
    let free = [required, optional].concat();
    let score = |from: usize, to: usize| {
        devices[from]
            .peers
            .iter()
            .find(|peer| peer.index == devices[to].gpu_index)
            .map(topology::score)
    };
    let row = |from| {
        free.iter()
            .map(|(to, _)| score(from, *to).unwrap_or(0))
            .collect()
    };
    let scores: Vec<Vec<u32>> = free.iter().map(|(from, _)| row(*from)).collect();
    let required: Vec<usize> = (0..required.len()).collect();
    let chosen = topology::choose(&scores, &required, size);
    chosen.into_iter().map(|place| free[place].1).collect()
}

/// Takes one id at a time, from the device with the fewest or the most replicas in use.
fn by_use<'a>(
    required: &[Placed<'a>],
    optional: &[Placed<'a>],
    size: usize,
    devices: &[Device],
    policy: Policy,
) -> Vec<&'a str> {
    let mut free = vec![VecDeque::new(); devices.len()];
    let mut picked = vec![0_usize; devices.len()];
    optional
        .iter()
        .for_each(|(place, id)| free[*place].push_back(*id));
    required.iter().for_each(|(place, _)| picked[*place] += 1);
    let mut chosen: Vec<_> = required.iter().map(|(_, id)| *id).collect();
    while chosen.len() < size {
        let rank = |place: &usize| {
            let replicas = devices[*place].replicas.unwrap_or(1) as usize;
            let in_use = replicas.saturating_sub(free[*place].len());
            match policy {
                Policy::Distributed => (in_use, picked[*place]),
                Policy::Packed => (usize::MAX - in_use, picked[*place]),
            }
        };
        let with_room = (0..devices.len()).filter(|place| !free[*place].is_empty());
        let Some(place) = with_room.min_by_key(rank) else {
            break;
        };
        picked[place] += 1;
        chosen.extend(free[place].pop_front());
    }
    chosen
}
