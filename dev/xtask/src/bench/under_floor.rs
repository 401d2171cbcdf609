//! What fewer mounts, or no hook, would save. docs/performance.md says why neither is used.

use std::fs;
use std::path::Path;

use gpukit_e2e::{Value, json, write};

use super::race::{contender, race, report, time};
use super::stage::{Gets, Stage, Toolkit, floor, runc};

/// Where the container gets the one mount.
const LIBRARIES: &str = "/usr/lib/driver";

/// None of them includes the shim, which would cost each the same.
pub(super) fn report_tricks(rounds: usize, stage: &Stage, toolkit: &Toolkit) {
    let edited = &toolkit.edited(&stage.config("0,1"));
    let (floor, one_mount) = (&floor(edited), &libraries_in_one_mount(stage, edited));
    let hook_first = |bundle: &Path| {
        let state = bundle.join("state.json");
        write(&state, json!({"bundle": bundle}).to_string());
        let args = edited["hooks"]["createContainer"][0]["args"].as_array();
        let args = args.into_iter().flatten().skip(1).filter_map(Value::as_str);
        let mut hook = toolkit.command("nvidia-cdi-hook");
        time(hook.args(args).arg("--container-spec").arg(state))
    };
    let contenders = [
        contender("gpukit's edits", || {
            stage.create(runc(), edited, Gets::Driver)
        }),
        contender("the floor", || stage.create(runc(), floor, Gets::Devices)),
        contender("one mount for the libraries", || {
            stage.create(runc(), one_mount, Gets::Driver)
        }),
        // With no library mounted yet it finds no driver, so this is the most that could be saved.
        contender("the hook's work before runc", || {
            stage.create_after(hook_first, runc(), floor, Gets::Devices)
        }),
    ];
    report("Under the floor", &race(rounds, &contenders), &[0, 1]);
}

/// Mounts a directory with a copy of the libraries, and has the hook link each expected path to it.
fn libraries_in_one_mount(stage: &Stage, edited: &Value) -> Value {
    let copies = stage.directory.join("libraries");
    let mut config = edited.clone();
    let mut args = vec![json!(format!("--folder={LIBRARIES}"))];
    let mut mounts = vec![];
    for mount in edited["mounts"].as_array().into_iter().flatten() {
        let text = |key| mount[key].as_str().unwrap_or_default();
        match text("destination").rsplit_once('/') {
            Some((_, name)) if name.contains(".so.") => {
                let copied = fs::create_dir_all(&copies)
                    .and_then(|()| fs::copy(text("source"), copies.join(name)));
                assert!(copied.is_ok(), "{name}: {copied:?}");
                args.push(json!(format!(
                    "--link={LIBRARIES}/{name}::{}",
                    text("destination")
                )));
            }
            _ => mounts.push(mount.clone()),
        }
    }
    let options = ["ro", "nosuid", "nodev", "rbind", "rprivate"];
    mounts.push(
        json!({"destination": LIBRARIES, "source": copies, "type": "bind", "options": options}),
    );
    config["mounts"] = mounts.into();
    if let Some(old) = config["hooks"]["createContainer"][0]["args"].as_array_mut() {
        old.extend(args);
    }
    config
}
