use gpukit_model::edits::NetDevice;
use proptest::prelude::*;
use serde_json::Value;

use super::*;

fn apply(text: &str, edits: &Edits, in_user_namespace: bool) -> String {
    let bundle = Bundle::parse(Path::new("/"), text.to_owned()).unwrap();
    String::from_utf8(edited(&bundle, edits, in_user_namespace).unwrap()).unwrap()
}

fn value(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn gpu() -> Edits {
    serde_json::from_value(json!({
        "env": ["A=2"],
        "deviceNodes": [{"path": "/dev/nvidia0", "hostPath": "/driver/dev/nvidia0", "type": "c", "major": 195}],
        "mounts": [
            {"hostPath": "/host/udev", "containerPath": "/run/udev", "options": ["rbind"]},
            {"hostPath": "/host/smi", "containerPath": "/usr/bin/smi", "options": ["rbind"]},
        ],
        "hooks": [{"hookName": "createContainer", "path": "/hook", "args": [HOOK_NAME, HOOK_COMMAND], "env": ["B=1"]}],
        "additionalGids": [44, 107],
    }))
    .unwrap()
}

#[test]
fn a_place_is_mounted_once_whether_it_is_spelled_relative_or_absolute() {
    let mut edits = Edits {
        mounts: vec![Mount::bind("/new".into(), "usr/bin/smi".into(), &["bind"])],
        ..Edits::default()
    };
    edits.tidy();
    let before = r#"{"mounts": [{"destination": "usr/bin/smi"}, {"destination": "/usr/bin/smi"}]}"#;
    let new = json!({"destination": "/usr/bin/smi", "type": "bind", "source": "/new", "options": ["bind"]});
    assert_eq!(value(&apply(before, &edits, false))["mounts"], json!([new]));
}

#[test]
fn edits_replace_what_is_at_their_paths_and_leave_the_rest_in_order() {
    let before = json!({
        "process": {"env": ["A=1"], "user": {"uid": 1000, "gid": 0, "additionalGids": [44]}},
        "mounts": [
            {"destination": "/usr/bin/smi", "source": "/old"},
            {"destination": "/run/udev/data"},
            {"destination": "/data"},
        ],
        "hooks": {"prestart": [{"path": "/usr/bin/nvidia-container-runtime-hook"}, {"path": "/other"}]},
        "linux": {"devices": [{"path": "/dev/nvidia0", "major": 1}], "resources": null},
    });
    let mut edits = gpu();
    edits.net_devices.push(NetDevice {
        host_interface_name: "ib0".into(),
        name: "net1".into(),
    });
    let expected = json!({
        "process": {"env": ["A=1", "A=2"], "user": {"uid": 1000, "gid": 0, "additionalGids": [44, 107]}},
        "mounts": [
            {"destination": "/run/udev", "type": "bind", "source": "/host/udev", "options": ["rbind"]},
            {"destination": "/run/udev/data"},
            {"destination": "/data"},
            {"destination": "/usr/bin/smi", "type": "bind", "source": "/host/smi", "options": ["rbind"]},
        ],
        "hooks": {
            "prestart": [{"path": "/other"}],
            "createContainer": [{"path": "/hook", "args": [HOOK_NAME, HOOK_COMMAND], "env": ["B=1"]}],
        },
        "linux": {
            "devices": [{"path": "/dev/nvidia0", "type": "c", "major": 195, "minor": 0, "uid": 1000}],
            "resources": {"devices": [{"allow": true, "type": "c", "major": 195, "minor": 0, "access": "rwm"}]},
            "netDevices": {"ib0": {"name": "net1"}},
        },
    });
    let once = apply(&before.to_string(), &edits, false);
    assert_eq!(value(&once), expected);

    let twice = value(&apply(&once, &edits, false));
    for part in ["/mounts", "/hooks", "/linux/devices", "/process/user"] {
        assert_eq!(twice.pointer(part), expected.pointer(part), "{part}");
    }
}

#[test]
fn a_relative_destination_is_beneath_the_root() {
    let before =
        json!({"mounts": [{"destination": "usr/bin/smi"}, {"destination": "./run/udev/data"}]});
    let after = value(&apply(&before.to_string(), &gpu(), false));
    let mounts = after["mounts"].as_array().unwrap().iter();
    let paths: Vec<_> = mounts.map(|mount| &mount["destination"]).collect();
    assert_eq!(paths, ["/run/udev", "./run/udev/data", "/usr/bin/smi"]);
}

#[test]
fn a_user_namespace_gets_the_node_of_another_dev_root_as_a_mount() {
    let after = value(&apply("{}", &gpu(), true));
    assert_eq!(after["mounts"][2]["source"], "/driver/dev/nvidia0");
    assert_eq!(after["linux"]["resources"]["devices"][0]["major"], 195);
    assert_eq!(after["linux"].get("devices"), None);
    assert_eq!(after["process"].get("user"), None);
}

fn foreign_json() -> impl Strategy<Value = String> {
    let leaf = r#"-?[1-9][0-9]{0,30}(\.[0-9]{1,3}0)?(e[1-9]00)?|null|true|"([a-zé ]|\\u00e9|\\ud800|\\/){0,6}""#;
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3)
                .prop_map(|items| format!("[{}]", items.join(" ,"))),
            (inner.clone(), inner).prop_map(|(a, b)| format!("{{\"z\": {a},\r\n\"a\":{b}}}")),
        ]
    })
}

proptest! {
    #[test]
    fn unknown_fields_keep_their_bytes_at_every_level(foreign in foreign_json()) {
        let field = format!("\"newThing\":{foreign}");
        let text = r#"{@,"process":{@,"user":{@}},"mounts":[{"destination":"/a",@}],"hooks":{@,"prestart":[{@}]},
            "linux":{"devices":[{@}],"resources":{@,"devices":[{@}]},@}}"#;
        let after = apply(&text.replace('@', &field), &gpu(), false);
        prop_assert_eq!(after.matches(&field).count(), text.matches('@').count(), "{}", after);
    }
}
