//! How long containers take to start, by each route.

use gpukit_e2e::{Value, json, scratch};

use super::race::{Timing, contender, race, report, time};
use super::stage::{Gets, Stage, Toolkit, floor, in_place_of, runc, with_hooks};

/// A usual request: two GPUs.
const GPUS: &str = "0,1";

/// Returns what the chart shows.
pub(super) fn gpu_create(rounds: usize, stage: &Stage, toolkits: &[Toolkit]) -> Vec<Timing> {
    let asking = &stage.config(GPUS);
    let floor = floor(&toolkits[0].edited(asking));
    let by_runc = |name: &str, config: Value, gets| {
        contender(name, move || stage.create(runc(), &config, gets))
    };
    let mut contenders = vec![
        by_runc("bare runc", stage.config("void"), Gets::Nothing),
        by_runc("the floor", floor.clone(), Gets::Devices),
    ];
    for toolkit in toolkits {
        contenders.push(contender(toolkit.name, move || {
            stage.create(toolkit.shim(), asking, Gets::Driver)
        }));
    }
    let charted = contenders.len();

    for toolkit in toolkits {
        let edited = toolkit.edited(&stage.config("nvidia.com/gpu=0,nvidia.com/gpu=1"));
        contenders.push(by_runc(
            &format!("{}'s CDI edits, by runc", toolkit.name),
            edited,
            Gets::Driver,
        ));
    }
    contenders.push(by_runc(
        "gpukit's hook for Docker's --gpus",
        stage.config_with_prestart_hook(GPUS),
        Gets::Driver,
    ));

    let idle_hook = json!({"createContainer": [{"path": "/bin/true", "env": ["A=1"]}]});
    contenders.push(by_runc(
        "the floor with /bin/true as its hook",
        with_hooks(&floor, idle_hook),
        Gets::Devices,
    ));
    let mut timings = race(rounds, &contenders);
    report("GPU `create`", &timings, &[1, 0]);
    timings.truncate(charted);
    timings
}

pub(super) fn ordinary_create(rounds: usize, stage: &Stage, toolkits: &[Toolkit]) {
    let (bundle, config) = (&scratch("ordinary"), &stage.config("void"));
    let config_toml = &Toolkit::config_without_runtime(bundle);
    // Prepared in the same way, since passing a changed environment takes time of its own.
    let alone = || {
        time(&mut in_place_of(
            &toolkits[0].shim_alone(config_toml, bundle, config),
            &["/bin/true"],
        ))
    };
    let mut contenders = vec![contender("/bin/true alone", alone)];
    for toolkit in toolkits {
        contenders.push(contender(toolkit.name, move || {
            time(&mut toolkit.shim_alone(config_toml, bundle, config))
        }));
    }
    report(
        "Ordinary `create`, with /bin/true as the low-level runtime",
        &race(rounds * 10, &contenders),
        &[0],
    );
}

pub(super) fn cdi_generate(rounds: usize, toolkits: &[&Toolkit]) {
    let contenders: Vec<_> = toolkits
        .iter()
        .map(|toolkit| contender(toolkit.name, || time(&mut toolkit.generate())))
        .collect();
    report(
        "`nvidia-ctk cdi generate`",
        &race(rounds, &contenders),
        &[0],
    );
}
