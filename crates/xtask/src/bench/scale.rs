//! Our own cost at the usual size and at ten times that.

use std::path::Path;

use gpukit_e2e::{Simulation, Value, json, read, scratch, write};

use super::race::{contender, race, report, time};
use super::stage::{Gets, Stage, Toolkit, floor, runc};

pub(super) fn report_all(rounds: usize, node: &mut Simulation, usual: &Stage, ours: &Toolkit) {
    libraries(rounds, usual, ours);
    let bundle = &scratch("scale");
    let alone = |name: String, specs: &Path, config: Value| {
        let config_toml = Toolkit::config_without_runtime(specs);
        contender(name, move || {
            time(&mut ours.shim_alone(&config_toml, bundle, &config))
        })
    };
    let mut contenders = Vec::new();
    for count in [100, 1000] {
        contenders.push(alone(
            format!("{count} mounts in the OCI config"),
            &ours.specs,
            with_mounts(usual, count),
        ));
    }
    for count in [20, 200] {
        let specs = scratch("cdi");
        let spec = read(ours.specs.join("gpus.yaml"));
        for number in 1..count {
            write(
                specs.join(format!("{number}.yaml")),
                spec.replace("nvidia.com/gpu", &format!("vendor{number}.com/gpu")),
            );
        }
        write(specs.join("gpus.yaml"), spec);
        contenders.push(alone(
            format!("{count} CDI specs on disk"),
            &specs,
            usual.config("nvidia.com/gpu=0"),
        ));
    }
    let mut timings = race(rounds, &contenders);
    for gpus in [1, 8] {
        node.change(|node| {
            node.gpus[..gpus]
                .iter_mut()
                .for_each(|gpu| gpu.set_mig(&[1; 7]))
        });
        let name = format!("all, with {} MIG devices", 7 * gpus);
        timings.extend(race(
            rounds,
            &[alone(name, &ours.specs, usual.config("all"))],
        ));
    }
    node.change(|node| node.gpus.iter_mut().for_each(|gpu| gpu.mig = None));
    report("The shim alone, at two sizes", &timings, &[]);
}

fn libraries(rounds: usize, usual: &Stage, ours: &Toolkit) {
    let large = Stage::new(5000);
    let asking = &usual.config("0,1");
    let floor = floor(&ours.edited(asking));
    let contenders = [
        contender("the floor", || usual.create(runc(), &floor, Gets::Devices)),
        contender("500 libraries", || {
            usual.create(ours.shim(), asking, Gets::Driver)
        }),
        contender("5,000 libraries", || {
            large.create(ours.shim(), asking, Gets::Driver)
        }),
    ];
    report(
        "GPU `create`, at two sizes of image",
        &race(rounds, &contenders),
        &[0],
    );
}

fn with_mounts(stage: &Stage, count: usize) -> Value {
    let mut config = stage.config("0,1");
    let mount = |number| json!({"destination": format!("/data/{number}"), "type": "bind", "source": "/srv", "options": ["rbind"]});
    config["mounts"] = (0..count).map(mount).collect();
    config
}
