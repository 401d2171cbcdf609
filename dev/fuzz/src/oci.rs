//! OCI configs, and the CDI specs whose edits go into them.

use std::fs;
use std::path::Path;

use gpukit_cdi::Format;
use gpukit_inject::oci::Bundle;
use gpukit_model::edits::Edits;
use serde_json::{Value, json};

use crate::{Scratch, Target, accepted, parts, texts, with_bom_and_crlf};

pub(crate) const TARGETS: &[Target] = &[
    Target {
        name: "oci_edits",
        check: edit,
        seeds: || {
            let configs = [CONFIG, r#"{"process":null,"mounts":null,"hooks":{}}"#];
            let seeds = configs.map(|config| format!("{config}\0{EDITS}"));
            seeds.map(String::into_bytes).into()
        },
    },
    Target {
        name: "cdi_spec",
        check: spec,
        seeds: || {
            let json = format!(
                r#"{{"cdiVersion":"1.1.0","kind":"nvidia.com/gpu","devices":[{{"name":"0","containerEdits":{EDITS}}}]}}"#
            );
            texts(&[&json, YAML])
        },
    },
];

const CONFIG: &str = r#"{"ociVersion":"1.2.0","future":{"n":1.10},"root":{"path":"rootfs"},
"process":{"user":{"uid":7,"gid":8,"additionalGids":[5]},"env":["A=1"],"capabilities":{"bounding":["CAP_KILL"]}},
"mounts":[{"destination":"/usr/lib/a/b","type":"tmpfs"},{"destination":"/x","source":"/dev/null","options":["bind"]}],
"hooks":{"prestart":[{"path":"/bin/nvidia-container-runtime-hook"},{"path":"/site"}]},"annotations":{"a":"b"},
"linux":{"namespaces":[{"type":"pid"}],"devices":[{"path":"/dev/nvidia0"}],"resources":{"devices":[{"allow":false}]}}}"#;

const EDITS: &str = r#"{"env":["B=2"],"additionalGids":[44],"intelRdt":{"closID":"a"},
"deviceNodes":[{"path":"/dev/nvidia0","hostPath":"/d/nvidia0","type":"c","major":195,"minor":0,"permissions":"rw"}],
"mounts":[{"hostPath":"/h","containerPath":"/usr/lib/a","options":["ro","rbind"]}],
"netDevices":[{"hostInterfaceName":"ib0","name":"net0"}],
"hooks":[{"hookName":"createContainer","path":"/hook","args":["nvidia-cdi-hook","prepare-rootfs"],"timeout":3}]}"#;

const YAML: &str = "---\n# Ours.\ncdiVersion: 0.6.0\nkind: 'nvidia.com/gpu'\nannotations: {a: \"b\\tc\\u00e9\"}
devices:\n- name: \"0\"\n  containerEdits: &edits\n    deviceNodes:\n      - path: /dev/nvidia0 # first
        fileMode: 0666\n        major: 0xc3\n- {name: all, containerEdits: *edits}\ncontainerEdits:
  env: [A=1, 'B=it''s']\n  mounts: ~\n  hooks:\n  - hookName: createContainer\n    path: /hook\n    args:
    - |\n      two\n      lines\n    - >-\n      one\n      line\n    - a long\n      word\n";

/// The places that an edit may change.
const EDITED: [&str; 8] = [
    "/process/env",
    "/process/user/additionalGids",
    "/mounts",
    "/hooks",
    "/linux/devices",
    "/linux/resources/devices",
    "/linux/intelRdt",
    "/linux/netDevices",
];

fn assert_kept(before: &Value, after: &Value, pointer: &str) {
    if EDITED.contains(&pointer) {
        return;
    }
    let below = format!("{pointer}/");
    if !EDITED.iter().any(|edited| edited.starts_with(&below)) {
        return assert_eq!(before, after, "{pointer} has changed");
    }
    let fields = [before, after].into_iter().filter_map(Value::as_object);
    for name in fields.flat_map(|fields| fields.keys()) {
        let pointer = format!("{below}{}", name.replace('/', "~1"));
        assert_kept(&before[name], &after[name], &pointer);
    }
}

fn list<'a>(config: &'a Value, pointer: &str) -> &'a [Value] {
    let items = config.pointer(pointer).and_then(Value::as_array);
    items.map_or(&[], Vec::as_slice)
}

fn assert_mounts(before: &Value, after: &Value, edits: &Edits) {
    let place = |mount: &Value| Path::new("/").join(mount["destination"].as_str().unwrap_or(""));
    let is_new = |mount: &&Value| {
        let mounted = edits.mounts.iter().map(|new| &new.container_path);
        let mut new = mounted.chain(edits.device_nodes.iter().map(|node| &node.path));
        // A mount that is written as a list has no name for its destination.
        !mount.is_object() || new.any(|path| *path == place(mount))
    };
    let own = |config| Vec::from_iter(list(config, "/mounts").iter().filter(|m| !is_new(m)));
    assert_eq!(own(before), own(after), "the container's own mounts");
    for new in &edits.mounts {
        let is_it = |mount: &Value| place(mount) == new.container_path;
        assert!(list(after, "/mounts").iter().any(is_it), "{new:?}");
    }
}

/// Only what the edits name changes, a device rule allows one listed device, and a second edit adds
/// no mount or node. A refusal leaves the file as it was.
fn edit(input: &[u8]) -> bool {
    let [text, edits] = parts(input);
    let scratch = Scratch::new();
    let path = scratch.write("config.json", &text);
    let Some(bundle) = accepted(Bundle::read(scratch.path())) else {
        return false;
    };
    let Ok(mut edits) = serde_json::from_str::<Edits>(&edits) else {
        return false;
    };
    edits.tidy();
    if accepted(bundle.apply(&edits)).is_none() {
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
        return false;
    }
    let edited = Bundle::read(scratch.path()).unwrap();
    let env = [bundle.container().env, edits.env.clone()].concat();
    assert_eq!(edited.container().env, env);
    // The config may hold what `Value` cannot, such as a number beyond its range.
    let saved = || serde_json::from_slice::<Value>(&fs::read(&path).unwrap());
    let (Ok(before), Ok(after)) = (serde_json::from_str(&text), saved()) else {
        return false;
    };
    assert_kept(&before, &after, "");
    assert_mounts(&before, &after, &edits);

    let [old, rules] = [&before, &after].map(|config| list(config, "/linux/resources/devices"));
    for rule in rules.strip_prefix(old).unwrap() {
        let mut numbers = (edits.device_nodes.iter())
            .filter_map(|node| Some(json!([node.major?, node.minor.unwrap_or(0)])));
        let allowed = json!([rule["major"], rule["minor"]]);
        assert!(numbers.any(|listed| listed == allowed), "{rule}");
        assert!(rule["type"] == "c" || rule["type"] == "b", "{rule}");
    }

    edited.apply(&edits).unwrap();
    let again = saved().unwrap();
    for pointer in ["/mounts", "/linux/devices"] {
        assert_eq!(list(&again, pointer).len(), list(&after, pointer).len());
    }
    true
}

/// A spec reads the same from Windows, and after it has been written in either format.
fn spec(input: &[u8]) -> bool {
    let [text] = parts(input);
    let Some(spec) = accepted(gpukit_cdi::parse(&text)) else {
        return false;
    };
    if let Some(saved) = with_bom_and_crlf(&text) {
        let saved = gpukit_linux::file::decode(saved.as_bytes());
        assert_eq!(gpukit_cdi::parse(&saved).unwrap(), spec);
    }
    for format in [Format::Json, Format::Yaml] {
        if let Some(written) = accepted(format.render(&spec)) {
            assert_eq!(gpukit_cdi::parse(&written).as_ref(), Ok(&spec), "{written}");
        }
    }
    true
}
