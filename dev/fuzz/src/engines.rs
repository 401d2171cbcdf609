//! The editors of the engines' configs.

use std::fs;
use std::path::Path;

use gpukit_install::engine::{Engine, Handler, Kind, Replaced, Request};
use gpukit_linux::host::Host;

use crate::{Scratch, Target, accepted, parts, texts};

pub(crate) const TARGETS: &[Target] = &[
    Target {
        name: "docker_config",
        check: |input| configure(Kind::Docker, input),
        seeds: || {
            texts(&[
                "{\n  \"default-runtime\": \"crun\",\n  \"runtimes\": {\"crun\": {\"path\": \"/c\"}}\n}\n",
                "\u{feff}{\"n\":1.10,\"runtimes\":null,\r\n\"features\":{\"cdi\":false},\"a\":[\"}\"]}",
            ])
        },
    },
    Target {
        name: "containerd_config",
        check: |input| configure(Kind::Containerd, input),
        seeds: || {
            texts(&[
                "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd]\ndefault_runtime_name = 'c' # ours
runtimes.c = { runtime_type = 'io.containerd.runc.v2', options = { BinaryName = '/c' } }\n",
                "version = 3\nimports = []\n[plugins.\"io.containerd.cri.v1.runtime\"]\n  enable_cdi = false\n\0drop-in",
                "[plugins.cri.containerd.runtimes.runc.options]\nSystemdCgroup = true",
            ])
        },
    },
    Target {
        name: "crio_config",
        check: |input| configure(Kind::Crio, input),
        seeds: || {
            texts(&[
                "[crio.runtime]\ndefault_runtime = 'c'\n[crio.runtime.runtimes.c]\nruntime_path = '/c'\n",
                "crio = { runtime = { runtimes = {} } } # inline\n\0drop-in",
            ])
        },
    },
];

const NAME: &str = "gpukit-fuzzed";
const PROGRAM: &str = "/opt/gpukit-fuzzed/runtime";

/// The engine then has our handler as its default, a second run changes nothing, and a revert gives
/// back the administrator's bytes. The input's second part, if it has one, asks for a drop-in file.
fn configure(kind: Kind, input: &[u8]) -> bool {
    let [text, with_drop_in] = parts(input);
    let scratch = Scratch::new();
    let has_drop_in = kind != Kind::Docker && !with_drop_in.is_empty();
    // Imports are read beneath the host's root.
    let engine = Engine {
        config: scratch.write("config", &text),
        drop_in: has_drop_in.then(|| scratch.path().join("conf.d/99-nvidia.toml")),
        drop_in_host_path: has_drop_in.then(|| "/conf.d/99-nvidia.toml".into()),
        host: Host::at(scratch.path()),
        ..Engine::new(kind)
    };
    let request = Request {
        handlers: vec![Handler {
            name: NAME.into(),
            program: PROGRAM.into(),
        }],
        default: Some(NAME.into()),
        enable_cdi: true,
        ..Request::default()
    };
    // A revert also takes out a handler of that name that the administrator has added.
    if text.contains(NAME) || text.contains("..") {
        return false;
    }
    let Some(plan) = accepted(engine.configure(&request, &Replaced::default())) else {
        return false;
    };
    let is_inside = |path: &Path| path.starts_with(scratch.path());
    assert!(plan.changes.iter().all(|change| is_inside(&change.path)));
    plan.apply().unwrap();
    let undo = serde_json::from_str(&serde_json::to_string(&plan.undo).unwrap()).unwrap();
    let state = engine.inspect(&undo).unwrap();
    assert_eq!(state.default.as_deref(), Some(NAME));
    assert_eq!(state.handlers[NAME].as_deref(), Some(PROGRAM));
    assert!(!state.low_level_runtimes.contains(&PROGRAM.into()));
    assert_eq!(engine.configure(&request, &undo).unwrap().diff(), "");

    engine.revert(&request, &undo).unwrap().apply().unwrap();
    assert_eq!(fs::read_to_string(&engine.config).unwrap(), text);
    assert!(engine.drop_in.is_none_or(|file| !file.exists()));
    true
}
