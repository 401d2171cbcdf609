use proptest::prelude::*;

use crate::cri::Engine;
use crate::prefer::prefer;
use crate::resources::Device;
use gpukit_config::plugin::Policy;
use gpukit_model::topology::choose;

fn worth(scores: &[Vec<u32>], group: &[usize]) -> u32 {
    let pairs = group
        .iter()
        .flat_map(|a| group.iter().filter(move |b| a < *b).map(|b| scores[*a][*b]));
    pairs.sum()
}

/// Every way to deal the GPUs into groups of any sizes.
fn partitions(count: usize) -> Vec<Vec<Vec<usize>>> {
    let Some(last) = count.checked_sub(1) else {
        return vec![Vec::new()];
    };
    let mut all = Vec::new();
    for partition in partitions(last) {
        for place in 0..=partition.len() {
            let mut grown = partition.clone();
            grown.resize(grown.len().max(place + 1), Vec::new());
            grown[place].push(last);
            all.push(grown);
        }
    }
    all
}

fn symmetric(count: usize, values: &[u32]) -> Vec<Vec<u32>> {
    let score = |a: usize, b: usize| {
        if a == b {
            0
        } else {
            values[a.min(b) * count + a.max(b)]
        }
    };
    (0..count)
        .map(|a| (0..count).map(|b| score(a, b)).collect())
        .collect()
}

/// Few different values, so that there are many ties.
fn link() -> impl Strategy<Value = u32> {
    prop::sample::select(&[10, 10, 20, 50, 110, 220, 1250][..])
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn the_choice_is_that_of_an_exhaustive_search(
        count in prop_oneof![3 => Just(8), 1 => 2..8_usize],
        values in prop::collection::vec(link(), 64),
        order in Just((0..8).collect::<Vec<usize>>()).prop_shuffle(),
    ) {
        let (scores, partitions) = (symmetric(count, &values), partitions(count));
        let order: Vec<_> = order.into_iter().filter(|gpu| *gpu < count).collect();
        for size in 1..=count {
            let splits = partitions.iter().filter(|groups| groups.iter().filter(|group| group.len() == size).count() == count / size
                && groups.len() == count.div_ceil(size));
            let mut answers = Vec::new();
            for groups in splits {
                let total: u32 = groups.iter().map(|group| worth(&scores, group)).sum();
                let full = groups.iter().filter(|group| group.len() == size);
                answers.extend(full.map(|group| ((total, worth(&scores, group)), group)));
            }
            for required in (0..=size).map(|length| &order[..length]) {
                let allowed = || answers.iter().filter(|(_, group)| required.iter().all(|gpu| group.contains(gpu)));
                let best = allowed().map(|(rank, _)| *rank).max().unwrap();
                let mut chosen = choose(&scores, required, size);
                chosen.sort_unstable();
                prop_assert!(allowed().any(|answer| *answer == (best, &chosen)), "{size} with {required:?}: {chosen:?}");
            }
        }
    }

    #[test]
    fn a_node_too_large_to_search_still_gets_a_valid_answer(
        values in prop::collection::vec(link(), 400),
        size in prop::sample::select(&[2, 15, 17, 20][..]),
    ) {
        let mut chosen = choose(&symmetric(20, &values), &[19], size);
        chosen.dedup();
        prop_assert!(chosen.len() == size && chosen.contains(&19));
    }
}

#[test]
fn a_single_gpu_is_the_one_whose_partner_is_taken() {
    let scores = [vec![0, 1250, 20], vec![1250, 0, 20], vec![20, 20, 0]];
    assert_eq!(choose(&scores, &[], 1), [2]);
}

#[test]
fn replicas_are_spread_or_packed() {
    let device = |uuid: &str| Device {
        uuid: uuid.into(),
        index: uuid.into(),
        gpu_index: 0,
        is_mig: false,
        numa_node: None,
        nodes: Vec::new(),
        peers: Vec::new(),
        replicas: Some(3),
        mps: None,
        limits_memory: false,
        memory_mib: None,
    };
    let devices = ["a", "b", "c"].map(device);
    let ids = |text: &str| {
        text.split_whitespace()
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    let available = ids("c::2 c::1 c::0 b::2 b::1 a::2 gone::0");
    let choose = |required, size, policy| {
        prefer(&available, &ids(required), size, &devices, policy)
            .map(|ids| ids.join(" "))
            .map_err(|problem| problem.cause)
    };
    assert_eq!(
        choose("", 3, Policy::Distributed).unwrap(),
        "c::0 b::1 c::1"
    );
    assert_eq!(choose("", 3, Policy::Packed).unwrap(), "a::2 b::1 b::2");
    assert_eq!(choose("c::2", 2, Policy::Distributed).unwrap(), "c::2 b::1");
    assert!(
        choose("", 7, Policy::Packed)
            .unwrap_err()
            .contains("6 are free")
    );
    assert!(
        choose("a::3", 1, Policy::Packed)
            .unwrap_err()
            .contains("a::3")
    );
}

#[test]
fn engines_that_drop_cdi_devices_are_known_by_their_versions() {
    for (name, version, enable_cdi, from_kubelet, from_nri) in [
        ("containerd", "1.6.20~ds1", None, true, true),
        ("containerd", "v1.7.1", Some(true), true, true),
        ("containerd", "1.7.24~ds1", Some(false), true, true),
        ("containerd", "v1.7.30", Some(true), false, false),
        ("containerd", "v2.0.4-k3s2", Some(true), false, true),
        ("containerd", "v2.1.0", Some(true), false, false),
        ("containerd", "unknown", None, false, false),
        ("cri-o", "1.34.0", None, false, false),
    ] {
        let engine = Engine {
            name: name.into(),
            version: version.into(),
            enable_cdi,
            ..Engine::default()
        };
        let ignores = (
            engine.check_cdi(false).is_err(),
            engine.check_cdi_from_nri().is_err(),
        );
        assert_eq!(ignores, (from_kubelet, from_nri), "{engine:?}");
    }
}
