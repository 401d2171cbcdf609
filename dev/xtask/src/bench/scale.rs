//! Our own cost at the usual size and at ten times that.

use std::path::Path;

use gpukit_e2e::{Simulation, Value, json, read, scratch, write};

use super::race::{contender, race, report, time};
use super::stage::{Gets, MANY_LIBRARIES, Stage, Toolkit, floor, runc};

pub(super) fn report_all(rounds: usize, node: &mut Simulation, usual: &Stage, ours: &Toolkit) {
    libraries(rounds, usual, ours);
    let bundle = &scratch("scale");
    // A MIG device comes with two nodes.
    let alone = |name: String, specs: &Path, config: Value, mig_devices: usize| {
        let config_toml = Toolkit::config_without_runtime(specs);
        contender(name, move || {
            let elapsed = time(&mut ours.shim_alone(&config_toml, bundle, &config));
            let edited = read(bundle.join("config.json"));
            let mig_nodes = edited.matches("/dev/nvidia-caps/nvidia-cap").count();
            assert!(
                edited.contains("/dev/nvidiactl") && mig_nodes == 2 * mig_devices,
                "{edited}"
            );
            elapsed
        })
    };
    let mut contenders = Vec::new();
    for count in [100, 1000] {
        contenders.push(alone(
            format!("{count} mounts in the OCI config"),
            &ours.specs,
            with_mounts(usual, count),
            0,
        ));
    }
    let spec = read(ours.specs.join("gpus.yaml"));
    // gpukit's header names the kind too, and no other vendor's spec would have it.
    let lines = spec.split_inclusive('\n');
    let plain = String::from_iter(lines.filter(|line| !line.starts_with('#')));
    for (whose, before) in [
        ("other vendors'", "kind: "),
        ("all of one kind", "name: \""),
    ] {
        for count in [20, 200] {
            let specs = scratch("cdi");
            for number in 1..count {
                let renamed = plain.replace(before, &format!("{before}other{number}-"));
                write(specs.join(format!("{number}.yaml")), renamed);
            }
            write(specs.join("gpus.yaml"), &spec);
            let name = format!("{count} CDI specs on disk, {whose}");
            contenders.push(alone(name, &specs, usual.config("nvidia.com/gpu=0"), 0));
        }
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
            &[alone(name, &ours.specs, usual.config("all"), 7 * gpus)],
        ));
    }
    node.change(|node| node.gpus.iter_mut().for_each(|gpu| gpu.mig = None));
    report("The shim alone, at two sizes", &timings, &[]);
}

fn libraries(rounds: usize, usual: &Stage, ours: &Toolkit) {
    let large = Stage::new(MANY_LIBRARIES);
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
