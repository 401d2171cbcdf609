//! Chooses GPUs that are well connected, and leaves the rest well connected too.
//!
//! The free GPUs are split into groups of the wanted size, and one smaller group of those left
//! over. The split with the highest total score wins, and its best group is the answer.

use std::collections::BTreeMap;
use std::convert::identity;
use std::rc::Rc;

use crate::inventory::{Gpu, PciePath, Peer};

/// Up to here the search is exact. It keeps a table with an entry for each subset.
const EXACT: usize = Set::BITS as usize;

/// What it is worth to have two GPUs in one group.
pub fn score(peer: &Peer) -> u32 {
    let pcie = match peer.pcie {
        Some(PciePath::Board) => 60,
        Some(PciePath::OneSwitch) => 50,
        Some(PciePath::Switches) => 40,
        Some(PciePath::HostBridge) => 30,
        Some(PciePath::SameCpu) => 20,
        Some(PciePath::OtherCpu) => 10,
        None => 0,
    };
    100 * peer.nvlinks + pcie
}

/// For each GPU's index, the lowest index of its group. Within a group every two GPUs are joined by
/// NVLink, directly or through switches, and a GPU without links is alone in its own.
pub fn nvlink_groups(gpus: &[Gpu]) -> BTreeMap<u32, u32> {
    let mut groups = BTreeMap::new();
    for gpu in gpus {
        let is_linked = |other: &u32| {
            gpu.peers
                .iter()
                .any(|peer| peer.index == *other && peer.nvlinks > 0)
        };
        let fits = |group: &u32| {
            groups
                .iter()
                .all(|(other, its)| its != group || is_linked(other))
        };
        let group = groups.values().copied().find(fits).unwrap_or(gpu.index);
        groups.insert(gpu.index, group);
    }
    groups
}

/// Chooses `size` places in the square table `scores`, among them all of `required`.
///
/// The caller sees to it that `required.len() <= size <= scores.len()`.
pub fn choose(scores: &[Vec<u32>], required: &[usize], size: usize) -> Vec<usize> {
    if required.len() == size {
        return required.to_vec();
    }
    let mut free: Vec<usize> = (0..scores.len()).collect();
    let ties =
        |gpu: usize, to: &[usize]| -> u32 { to.iter().map(|other| scores[gpu][*other]).sum() };
    if size == 1 {
        // Every split is worth nothing, so take the GPU that the others will miss least.
        return free
            .iter()
            .copied()
            .min_by_key(|gpu| ties(*gpu, &free))
            .into_iter()
            .collect();
    }
    while free.len() > EXACT.max(size) {
        let optional = free.iter().copied().filter(|gpu| !required.contains(gpu));
        let loosest = optional
            .rev()
            .min_by_key(|gpu| (ties(*gpu, required), ties(*gpu, &free)));
        free.retain(|gpu| Some(*gpu) != loosest);
    }
    if free.len() == size {
        return free;
    }
    let bits = || (0..free.len()).map(|place| (1 << place, free[place]));
    let set_of = |gpus: &[usize]| -> Set {
        bits()
            .filter(|(_, gpu)| gpus.contains(gpu))
            .map(|(bit, _)| bit)
            .sum()
    };
    let group = Search::new(scores, &free, size).best_group(set_of(&free), set_of(required));
    bits()
        .filter(|(bit, _)| group & bit != 0)
        .map(|(_, gpu)| gpu)
        .collect()
}

/// One bit for each GPU.
type Set = u16;

/// The total, the score of the best full group, and that group's complement, from the high bits
/// down. So the greater number is the better split, and ties go to low indices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Split(u64);

impl Split {
    const UNKNOWN: Self = Self(u64::MAX);
    /// Leaves 24 bits for each score. 16 GPUs with 18 links between any two need 18.
    const TOTAL_SHIFT: u32 = 40;
    const BEST_GROUP: u64 = (1 << Self::TOTAL_SHIFT) - 1;

    /// Of a single group, which can be the answer or else only counts towards the total.
    fn of(group: Set, score: u32, can_be_answer: bool) -> Self {
        let best = u64::from(score) << Set::BITS | u64::from(!group);
        Self(u64::from(score) << Self::TOTAL_SHIFT | if can_be_answer { best } else { 0 })
    }

    fn total_only(self) -> Self {
        Self(self.0 & !Self::BEST_GROUP)
    }

    fn and(self, other: Self) -> Self {
        let best = (self.0 & Self::BEST_GROUP).max(other.0 & Self::BEST_GROUP);
        Self(self.total_only().0.saturating_add(other.total_only().0) | best)
    }

    fn best_group(self) -> Set {
        let [.., high, low] = self.0.to_be_bytes();
        !Set::from_be_bytes([high, low])
    }
}

struct Search {
    size: usize,
    /// For each set, its best split.
    splits: Vec<Split>,
    /// For each number of members up to `size`, the sets that have so many, in rising order.
    sets: Rc<Vec<Vec<Set>>>,
}

impl Search {
    fn new(scores: &[Vec<u32>], free: &[usize], size: usize) -> Self {
        let mut worth = vec![0; 1 << free.len()];
        let mut splits = vec![Split::UNKNOWN; worth.len()];
        let mut sets = vec![Vec::new(); size + 1];
        for set in (0..=Set::MAX).take(worth.len()) {
            let count = set.count_ones() as usize;
            if count > size {
                continue;
            }
            let at = usize::from;
            if count > 1 {
                // Pairs without the lowest GPU, pairs without the next, and the pair of the two.
                let rest = set ^ lowest(set);
                let next = lowest(rest);
                let [a, b] = [set, rest].map(|set| free[set.trailing_zeros() as usize]);
                worth[at(set)] =
                    worth[at(rest)] - worth[at(rest ^ next)] + worth[at(set ^ next)] + scores[a][b];
            }
            splits[at(set)] = Split::of(set, worth[at(set)], count == size);
            sets[count].push(set);
        }
        Self {
            size,
            splits,
            sets: Rc::new(sets),
        }
    }

    fn best_group(&mut self, all: Set, required: Set) -> Set {
        let best = match required {
            0 => self.split(all),
            _ => self.best_with(all, required, self.size, Split::total_only),
        };
        best.best_group()
    }

    fn split(&mut self, set: Set) -> Split {
        match self.splits[usize::from(set)] {
            Split::UNKNOWN => self.search(set),
            known => known,
        }
    }

    /// The lowest GPU is in some group: a full one, or that of those left over.
    fn search(&mut self, set: Set) -> Split {
        let mut best = self.best_with(set, lowest(set), self.size, identity);
        let left_over = set.count_ones() as usize % self.size;
        if left_over > 0 {
            best = best.max(self.best_with(set, lowest(set), left_over, identity));
        }
        self.splits[usize::from(set)] = best;
        best
    }

    /// The best split of `set` in which `members` are together in a group of `size`.
    fn best_with(
        &mut self,
        set: Set,
        members: Set,
        size: usize,
        of_rest: impl Fn(Split) -> Split,
    ) -> Split {
        // Entry n holds `members`, and those of the others that the bits of n pick.
        let mut groups = Vec::with_capacity(1 << (set ^ members).count_ones());
        groups.push(members);
        let mut others = set ^ members;
        while others != 0 {
            let half = groups.len();
            groups.extend_from_within(..);
            groups[half..]
                .iter_mut()
                .for_each(|group| *group |= lowest(others));
            others ^= lowest(others);
        }
        let sets = self.sets.clone();
        let picks = sets[size - members.count_ones() as usize].iter();
        let mut best = Split(0);
        for group in picks.map_while(|pick| groups.get(usize::from(*pick))) {
            best = best.max(self.split(*group).and(of_rest(self.split(set ^ group))));
        }
        best
    }
}

fn lowest(set: Set) -> Set {
    set & set.wrapping_neg()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::fixture;

    /// Eight GPUs, with an NVLink between each two of which `is_linked` holds.
    fn groups(is_linked: impl Fn(u32, u32) -> bool) -> Vec<u32> {
        let gpu = |own| {
            let peer = |index: u32| Peer {
                index,
                pcie: None,
                nvlinks: is_linked(index.min(own), index.max(own)).into(),
            };
            let peers = (0..8).filter(|index| *index != own).map(peer).collect();
            Gpu {
                peers,
                ..fixture::gpu(own)
            }
        };
        nvlink_groups(&Vec::from_iter((0..8).map(gpu)))
            .into_values()
            .collect()
    }

    #[test]
    fn nvlink_groups_follow_the_usual_boards() {
        assert_eq!(groups(|_, _| false), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(groups(|a, b| a ^ 1 == b), [0, 0, 2, 2, 4, 4, 6, 6]);
        assert_eq!(groups(|_, _| true), [0; 8]);
        // The cube mesh of a DGX-1 is connected as a whole, but only each half is so fully.
        assert_eq!(
            groups(|a, b| a / 4 == b / 4 || a + 4 == b),
            [0, 0, 0, 0, 4, 4, 4, 4]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(20), ..ProptestConfig::default() })]

        #[test]
        fn every_two_gpus_of_a_group_are_linked(some: u64, more: u64) {
            let is_linked = |a: u32, b: u32| (some | more) >> (a * 8 + b) & 1 == 1;
            let groups = groups(is_linked);
            for (a, b) in (0..8).flat_map(|b| (0..b).map(move |a| (a, b))) {
                prop_assert!(groups[a as usize] != groups[b as usize] || is_linked(a, b));
            }
        }
    }
}
