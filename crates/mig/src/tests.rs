use std::collections::{BTreeMap, BTreeSet};

use gpukit_model::inventory::MigPlacement;
use gpukit_nvml::{ComputeInstance, GpuInstance, MigGpu, MigMode, MigProfile};

use crate::goal::Goal;
use crate::parted::Configs;
use crate::{Form, Instance, Layout, Plan};

/// The name, the id, the size, the starts, the most instances, and the decoders, JPEG engines and
/// optical flow engines, as NVIDIA's MIG guide has them.
type Row = (&'static str, u32, u32, &'static [u32], u32, [u32; 3]);

const SEVEN: &[u32] = &[0, 1, 2, 3, 4, 5, 6];
const A30: &[Row] = &[
    ("1g.6gb", 14, 1, &[0, 1, 2, 3], 4, [0, 0, 0]),
    ("1g.6gb+me", 21, 1, &[0, 1, 2, 3], 1, [1, 1, 1]),
    ("2g.12gb", 5, 2, &[0, 2], 2, [2, 0, 0]),
    ("2g.12gb+me", 6, 2, &[0, 2], 1, [2, 1, 1]),
    ("4g.24gb", 0, 4, &[0], 1, [4, 1, 1]),
];
const A100: &[Row] = &[
    ("1g.5gb", 19, 1, SEVEN, 7, [0, 0, 0]),
    ("1g.5gb+me", 20, 1, SEVEN, 1, [1, 1, 1]),
    ("1g.10gb", 15, 2, &[0, 2, 4, 6], 4, [1, 0, 0]),
    ("2g.10gb", 14, 2, &[0, 2, 4], 3, [1, 0, 0]),
    ("3g.20gb", 9, 4, &[0, 4], 2, [2, 0, 0]),
    ("4g.20gb", 5, 4, &[0], 1, [2, 0, 0]),
    ("7g.40gb", 0, 8, &[0], 1, [5, 1, 1]),
];
const H100: &[Row] = &[
    ("1g.10gb", 19, 1, SEVEN, 7, [1, 1, 0]),
    ("1g.10gb+me", 20, 1, SEVEN, 1, [1, 1, 1]),
    ("1g.20gb", 15, 2, &[0, 2, 4, 6], 4, [1, 1, 0]),
    ("2g.20gb", 14, 2, &[0, 2, 4], 3, [2, 2, 0]),
    ("3g.40gb", 9, 4, &[0, 4], 2, [3, 3, 0]),
    ("4g.40gb", 5, 4, &[0], 1, [4, 4, 0]),
    ("7g.80gb", 0, 8, &[0], 1, [7, 7, 1]),
];

fn gpu(name: &str, gigabytes: u64, rows: &[Row]) -> MigGpu {
    let whole = u64::from(rows.last().unwrap().2);
    let profile = |&(name, id, size, starts, most, [decoders, jpeg, flow]): &Row| MigProfile {
        number: id,
        id,
        name: name.to_owned(),
        slices: name[..1].parse().unwrap(),
        memory_mib: gigabytes * 1024 * u64::from(size) / whole - 256,
        most,
        media: [decoders, 0, jpeg, flow],
        placements: starts
            .iter()
            .map(|&start| MigPlacement {
                profile_id: id,
                start,
                size,
            })
            .collect(),
    };
    MigGpu {
        name: name.to_owned(),
        pci_id: 0x2330_10de,
        subsystem_id: 0x16c0_10de,
        memory_mib: gigabytes * 1024,
        mode: Some(MigMode {
            is_on: true,
            is_on_next: true,
        }),
        profiles: rows.iter().map(profile).collect(),
        ..MigGpu::default()
    }
}

fn h100() -> MigGpu {
    gpu("NVIDIA H100 80GB HBM3", 80, H100)
}

fn models() -> [MigGpu; 3] {
    [
        gpu("NVIDIA A30", 24, A30),
        gpu("NVIDIA A100-SXM4-40GB", 40, A100),
        h100(),
    ]
}

/// Each device's UUID is its instance's start.
fn having(mut gpu: MigGpu, instances: impl IntoIterator<Item = Instance>) -> MigGpu {
    let made = |Instance { placement, compute }| {
        let device = |(id, slices)| ComputeInstance {
            id,
            index: 0,
            slices,
            uuid: format!("{}", placement.start),
        };
        GpuInstance {
            id: placement.start,
            placement,
            compute: (0..).zip(compute).map(device).collect(),
        }
    };
    gpu.instances = instances.into_iter().map(made).collect();
    gpu
}

fn slices(gpu: &MigGpu, id: u32) -> u32 {
    gpu.profiles.iter().find(|it| it.id == id).unwrap().slices
}

/// Every set of places in which no memory slice is taken twice, and one at most has the media engines.
fn every_layout(gpu: &MigGpu) -> Vec<BTreeSet<MigPlacement>> {
    let mut layouts = vec![(BTreeSet::new(), 0_u32)];
    for profile in &gpu.profiles {
        for place in &profile.placements {
            let taken = ((1 << place.size) - 1) << place.start | profile.media[3] << 16;
            let free = layouts.iter().filter(|(_, used)| used & taken == 0);
            let grown = free.map(|(layout, used)| (layout | &[*place].into(), used | taken));
            layouts.extend(Vec::from_iter(grown));
        }
    }
    layouts.into_iter().map(|(layout, _)| layout).collect()
}

fn ids(layout: &BTreeSet<MigPlacement>) -> Vec<u32> {
    layout.iter().map(|place| place.profile_id).collect()
}

/// The places that the GPU has after the plan for these profiles.
fn after(gpu: &MigGpu, ids: &[u32], held: &[u32]) -> Option<BTreeSet<MigPlacement>> {
    let goal = Goal::Devices(ids.iter().map(|id| (*id, slices(gpu, *id))).collect());
    let plan = Plan::new(
        gpu,
        &goal,
        &|uuid| held.contains(&uuid.parse().unwrap()),
        &[],
    )
    .ok()?;
    let kept = gpu.instances.iter().filter(|it| !plan.destroy.contains(it));
    Some(
        kept.map(|it| it.placement)
            .chain(plan.create.iter().map(|it| it.placement))
            .collect(),
    )
}

#[test]
fn a_layout_is_placed_if_and_only_if_an_exhaustive_search_finds_places() {
    for gpu in models() {
        let layouts = every_layout(&gpu);
        // Every choice of profiles with up to ten memory slices.
        let mut wishes = vec![(Vec::new(), 0)];
        let mut profiles = gpu.profiles.clone();
        profiles.sort_by_key(|profile| profile.id);
        for MigProfile { id, placements, .. } in &profiles {
            let more = wishes.iter().flat_map(|(wish, size)| {
                (1..=10).map(move |count| {
                    (
                        [wish.clone(), vec![*id; count as usize]].concat(),
                        size + count * placements[0].size,
                    )
                })
            });
            wishes.extend(Vec::from_iter(more.filter(|(_, size)| *size <= 10)));
        }
        let possible = BTreeSet::from_iter(layouts.iter().map(ids));
        assert!(possible.len() > 15 && wishes.len() > 3 * possible.len());
        for (wish, _) in wishes {
            let placed = after(&gpu, &wish, &[]);
            assert_eq!(
                placed.is_some(),
                possible.contains(&wish),
                "{} {wish:?}",
                gpu.name
            );
            assert!(placed.is_none_or(|it| ids(&it) == wish && layouts.contains(&it)));
        }
    }
}

#[test]
fn no_placement_keeps_more_held_instances_or_more_instances() {
    for empty in models() {
        let layouts = every_layout(&empty);
        let mut by_wish = BTreeMap::<_, Vec<_>>::new();
        layouts
            .iter()
            .for_each(|it| by_wish.entry(ids(it)).or_default().push(it));
        // All pairs of the A30, and an even sample of the others'.
        let pairs = layouts
            .iter()
            .flat_map(|old| by_wish.iter().map(move |new| (old, new)));
        for (number, (old, (wish, ways))) in pairs
            .enumerate()
            .step_by(1 + layouts.len() * by_wish.len() / 1500)
        {
            let whole = |at: &MigPlacement| Instance {
                placement: *at,
                compute: vec![slices(&empty, at.profile_id)],
            };
            let gpu = having(empty.clone(), old.iter().map(whole));
            let held = Vec::from_iter((0..8).filter(|start| (number * 37) >> start & 1 == 1));
            let score = |new: &BTreeSet<MigPlacement>| {
                let kept = old & new;
                (
                    kept.iter().filter(|it| held.contains(&it.start)).count(),
                    kept.len(),
                )
            };
            let new = after(&gpu, wish, &held).unwrap();
            assert!(ways.contains(&&new));
            assert_eq!(
                Some(score(&new)),
                ways.iter().map(|it| score(it)).max(),
                "{old:?} to {wish:?}"
            );
        }
    }
}

fn plan(gpu: &MigGpu, layout: &Layout) -> Result<Plan, String> {
    let goal = Goal::of(gpu, layout.rule_for(gpu).ok_or("no rule")?);
    let plan = goal.and_then(|goal| Plan::new(gpu, &goal.unwrap(), &|_| false, &[]));
    plan.map_err(|problem| problem.cause)
}

fn steps(gpu: &MigGpu, form: Form) -> String {
    plan(gpu, &Layout::everywhere(form)).map_or_else(|cause| cause, |plan| plan.to_string())
}

fn counts(text: &str) -> Form {
    let count = |(name, count): (&str, &str)| (name.parse().unwrap(), count.parse().unwrap());
    Form::Devices(
        text.split(' ')
            .filter_map(|item| item.split_once('='))
            .map(count)
            .collect(),
    )
}

#[test]
fn a_misfit_says_why() {
    for (wish, why) in [
        ("2g.20gb=4", "it has 4 of 2g.20gb, and the GPU takes 3"),
        (
            "4g.40gb=1 2g.20gb=2",
            "it needs 8 compute slices, and the GPU has 7",
        ),
        (
            "3g.40gb=2 1g.10gb=1",
            "it needs 9 memory slices, and the GPU has 8",
        ),
        ("1g.5gb=1", "it has no profile 1g.5gb"),
        ("3c.4g.40gb=1", "it has no profile 3c.4g.40gb"),
        ("1g.10gb=4294967295", "4294967295 MIG devices do not fit"),
    ] {
        assert!(steps(&h100(), counts(wish)).ends_with(why), "{wish}");
    }
    assert!(
        steps(&models()[0], counts("1g.6gb+me=1 2g.12gb+me=1"))
            .ends_with("2 JPEG engines, and the GPU has 1")
    );
}

#[test]
fn the_default_names_and_bottlerockets_counts_follow_from_the_profiles() {
    let [a30, a100, h100] = &models();
    let by_model =
        |model: &str, choice: &str| Form::ByModel([(model.into(), choice.into())].into());
    for (gpu, form, expected) in [
        (
            h100,
            Form::named("all-balanced").unwrap(),
            "make 1 x 3g.40gb, 1 x 2g.20gb, 2 x 1g.10gb",
        ),
        (
            a30,
            Form::named("all-balanced").unwrap(),
            "make 1 x 2g.12gb, 2 x 1g.6gb",
        ),
        (
            h100,
            Form::named("all-1g.10gb.me").unwrap(),
            "make 1 x 1g.10gb+me",
        ),
        (
            a100,
            Form::named("all-1g.10gb").unwrap(),
            "make 4 x 1g.10gb",
        ),
        (a100, by_model("a100.40gb", "7"), "make 7 x 1g.5gb"),
        (a100, by_model("a100.40gb", "4"), "make 4 x 1g.10gb"),
        (a100, by_model("a100.40gb", "3"), "make 3 x 2g.10gb"),
        (h100, by_model("h100.80gb", "2"), "make 2 x 3g.40gb"),
        (h100, by_model("h100.80gb", "2g.20gb"), "make 3 x 2g.20gb"),
        (a100, by_model("a100.80gb", "7"), "make 1 x 7g.40gb"),
        (a100, by_model("a10.40gb", "7"), "make 1 x 7g.40gb"),
        (
            a30,
            by_model("a30.24gb", "7"),
            "it has no profile that makes 7 instances",
        ),
    ] {
        assert_eq!(steps(gpu, form), expected);
    }
}

#[test]
fn compute_instances_share_a_gpu_instance_and_a_half_made_one_is_made_again() {
    let wish = || counts("1c.3g.40gb=4 2c.3g.40gb=1");
    let made = plan(&h100(), &Layout::everywhere(wish())).unwrap().create;
    assert_eq!(
        Vec::from_iter(made.iter().map(|it| &it.compute[..])),
        [&[2, 1][..], &[1, 1, 1]]
    );
    assert!(
        plan(&having(h100(), made.clone()), &Layout::everywhere(wish()))
            .unwrap()
            .is_empty()
    );
    let half = Instance {
        compute: vec![1],
        ..made[0].clone()
    };
    assert_eq!(
        steps(&having(h100(), [half]), counts("1c.3g.40gb=3")),
        "destroy 1 x 1c.3g.40gb; make 3 x 1c.3g.40gb"
    );
}

fn file(entries: &str) -> Result<Layout, String> {
    let configs = Configs::parse(&format!("version: v1\nmig-configs:\n  own:\n{entries}"));
    configs
        .and_then(|it| it.select(None))
        .map(|(_, layout)| layout)
        .map_err(|problem| problem.cause)
}

#[test]
fn the_last_entry_that_names_a_gpu_counts() {
    for (entry, applies) in [
        ("devices: [0]", true),
        ("devices: [1, 2]", false),
        ("devices: all, device-filter: 0x233010DE", true),
        (
            "devices: all, device-filter: ['0x20B010DE', '0x233010de:0x16C010DE']",
            true,
        ),
        (
            "devices: all, device-filter: '0x233010DE:0x16C110DE'",
            false,
        ),
    ] {
        let layout = file(&format!(
            "  - {{devices: all, mig-enabled: false}}\n  - {{{entry}, mig-enabled: true, mig-devices: {{7g.80gb: 1}}}}"
        ));
        let expected = if applies {
            "make 1 x 7g.80gb"
        } else {
            "turn MIG off"
        };
        assert_eq!(
            plan(&h100(), &layout.unwrap()).unwrap().to_string(),
            expected,
            "{entry}"
        );
    }
}

#[test]
fn a_wrong_entry_is_refused_with_its_line() {
    for (entry, words) in [
        ("devices: all, mig-enabled: true", "mig-devices is needed"),
        (
            "devices: all, mig-enabled: false, mig-devices: {1g.5gb: 1}",
            "no mig-devices",
        ),
        ("devices: 0, mig-enabled: false", "neither all nor a list"),
        ("devices: all, mig-enable: false", "mig-enable"),
        (
            "devices: all, mig-enabled: true, mig-devices: {1g5gb: 1}",
            "not a MIG profile",
        ),
        (
            "devices: all, mig-enabled: true, mig-devices: {1g.5gb: -1}",
            "",
        ),
        (
            "devices: all, mig-enabled: false, device-filter: A100-SXM4-40GB",
            "no PCI id",
        ),
        (
            "devices: all, mig-enabled: false, device-filter: '0x2330'",
            "no PCI id",
        ),
    ] {
        let cause = file(&format!(
            "  - {{devices: all, mig-enabled: false}}\n  - {{{entry}}}"
        ))
        .unwrap_err();
        assert!(cause.contains(words) && cause.contains("line 5"), "{cause}");
    }
}

#[test]
fn an_export_of_any_layout_reads_back_as_that_layout() {
    for layout in every_layout(&h100()).iter().step_by(7) {
        let whole = |at: &MigPlacement| Instance {
            placement: *at,
            compute: vec![slices(&h100(), at.profile_id)],
        };
        let gpus = [
            having(h100(), layout.iter().map(whole)),
            MigGpu { index: 1, ..h100() },
        ];
        let text = serde_json::to_string(&Configs::of_present(&gpus, "current")).unwrap();
        let (_, read) = Configs::parse(&text).unwrap().select(None).unwrap();
        assert!(
            gpus.iter().all(|gpu| plan(gpu, &read).unwrap().is_empty()),
            "{text}"
        );
    }
}
