//! config.toml and its editor, settings, and the device plugin's config.

use gpukit_config::Config;
use gpukit_edit::toml::Editor;
use gpukit_settings::{Edit, Settings};
use serde_json::{Value, json};

use crate::{Scratch, Target, accepted, parts, texts, with_bom_and_crlf};

pub(crate) const TARGETS: &[Target] = &[
    Target {
        name: "toml_editor",
        check: editor,
        seeds: || {
            texts(&[
                "a.b.c\0# Top\nx = 1 # why\n\n[a]\n  b.d = 'e'\n[[list]]\nk = 1979-05-27\n[list.t]\n",
                "a.t.n\0a = { t = { m = [1, 2,], 'q.r' = \"\"\"\nlong\"\"\" }, u.v = 1.5 }",
                "list\0\u{feff}list = [ # none\r\n]\r\n[ \"x\" . y ]\r\n",
            ])
        },
    },
    Target {
        name: "config_toml",
        check: config,
        seeds: || {
            texts(&[
                "accept-nvidia-visible-devices-envvar-when-unprivileged = false\nswarm-resource = 'A,B'
supported-driver-capabilities = 'compute,utility'\n[nvidia-container-cli]\nroot = '/d'\nrot = 1
[nvidia-container-runtime]\nmode = 'cdi'\nruntimes = ['crun']\nmodes.cdi.spec-dirs = ['/e']
[gpukit]\ndiscovery-timeout-seconds = 5\non-gpu-failure = 'start-without-gpu'\n",
            ])
        },
    },
    Target {
        name: "settings",
        check: settings,
        seeds: || {
            texts(&[
                "[settings.nvidia-container-runtime]\nmode = 'cdi'\ndriver-root = '/d'\n",
                r#"{"settings":{"kubernetes.device-plugins":{"nvidia":{"time-slicing":{"replicas":4}}}}}"#,
                "nri-plugin.allowed-namespaces=a,b\nkubelet-device-plugins.nvidia.device-list-strategy=[\"envvar\"]",
            ])
        },
    },
    Target {
        name: "plugin_unit",
        check: plugin_unit,
        seeds: || texts(&["[Service]\n# Why\nExecStart=env 'A=b c' \\\n /p --config-file /c -x\n"]),
    },
    Target {
        name: "plugin_config",
        check: plugin_config,
        seeds: || {
            texts(&[
                "version: v1\nflags:\n  migStrategy: mixed\n  plugin: {deviceListStrategy: [envvar, cdi-cri]}
sharing:\n  timeSlicing:\n    resources:\n    - {name: gpu, replicas: 4, devices: [0, '1:0']}
imex: {channelIDs: [0], required: true}\n",
                r#"{"version": "v1", "flags": {"nvidiaDriverRoot": "/d", "failOnInitError": false}}"#,
            ])
        },
    },
];

/// The drop-in has one command, which ends in our config file.
fn plugin_unit(input: &[u8]) -> bool {
    let edit = Edit::from_pairs(&["kubelet-device-plugins.nvidia.enabled=true"]).unwrap();
    let settings = edit.applied_to(Settings::default());
    let unit = String::from_utf8_lossy(input);
    let Ok(Some(drop_in)) = gpukit_settings::plugin_drop_in(&settings, &unit) else {
        return false;
    };
    assert_eq!(drop_in.lines().count(), 3);
    assert!(drop_in.trim_end().ends_with(gpukit_settings::PLUGIN_CONFIG));
    true
}

/// `tree` without `key`, and without the tables on the way that are then empty.
fn without(tree: &Value, key: &[&str]) -> Value {
    let mut tree = tree.clone();
    if let (Some(table), Some((name, rest))) = (tree.as_object_mut(), key.split_first()) {
        let inner = table.remove(*name).filter(|_| !rest.is_empty());
        let inner = inner.map(|inner| without(&inner, rest));
        table.extend(
            inner
                .filter(|inner| *inner != json!({}))
                .map(|inner| (name.to_string(), inner)),
        );
    }
    tree
}

/// An edit changes its key and no other, and a refused one changes nothing. What was read is
/// written back byte for byte, also after a value has been set and put back.
fn editor(input: &[u8]) -> bool {
    let [key, text] = parts(input);
    let key: Vec<_> = key.split('.').take(6).collect();
    let Some(original) = accepted(Editor::parse(&text)) else {
        return false;
    };
    assert_eq!(original.to_string(), text);
    let value = json!("a \"new\"\n\u{7f}one");
    let edit = |change: &dyn Fn(&mut Editor) -> gpukit_model::Result<()>| {
        let mut editor = original.clone();
        if accepted(change(&mut editor)).is_none() {
            assert_eq!(editor.to_string(), text);
            return None;
        }
        let saved = Editor::parse(&editor.to_string()).unwrap();
        let others = without(original.values(), &key);
        assert_eq!(without(saved.values(), &key), others, "{editor}");
        Some(saved)
    };

    if let Some(mut set) = edit(&|editor| editor.set(&key, &value)) {
        assert_eq!(set.get(&key), Some(&value));
        if let Some(spelling) = original.spelling(&key) {
            set.set_spelling(&key, spelling).unwrap();
            assert_eq!(set.to_string(), text);
        }
    }
    if let Some(pushed) = edit(&|editor| editor.push(&key, &value)) {
        let old = original.get(&key).and_then(Value::as_array);
        let items = old.into_iter().flatten().chain([&value]).cloned();
        assert_eq!(pushed.get(&key), Some(&items.collect()));
    }
    let removed = edit(&|editor| editor.remove(&key)).unwrap();
    assert_eq!(removed.get(&key), None);
    edit(&|editor| editor.prune(&key)).unwrap();
    true
}

/// A good config means the same to the lenient reader and from Windows. Any config names a runtime.
fn config(input: &[u8]) -> bool {
    let [text] = parts(input);
    let salvaged = Config::salvage(&text);
    assert!(
        salvaged
            .runtimes
            .first()
            .is_some_and(|name| !name.is_empty())
    );
    Config::unknown_keys(&text);
    let Some(config) = accepted(Config::parse(&text)) else {
        return false;
    };
    assert_eq!(config, salvaged);
    if let Some(saved) = with_bom_and_crlf(&text).filter(|_| !has_long_string(&text)) {
        assert_eq!(Config::parse(&saved), Ok(config));
    }
    true
}

/// The line ends in such a string are part of its value.
fn has_long_string(text: &str) -> bool {
    text.contains("'''") || text.contains("\"\"\"")
}

/// Whatever is accepted can be stored, and loads as the same settings.
fn settings(input: &[u8]) -> bool {
    let [text] = parts(input);
    let lines: Vec<_> = text.lines().collect();
    accepted(Edit::unsetting(&lines));
    let edits = [
        Edit::from_document(&text),
        Edit::from_json(&text),
        Edit::from_pairs(&lines),
    ];
    let edits: Vec<_> = edits.into_iter().filter_map(accepted).collect();
    for edit in &edits {
        let settings = edit.applied_to(Settings::default());
        assert_eq!(edit.applied_to(settings.clone()), settings);
        let stored = Edit::from_json(&json!({"settings": settings}).to_string()).unwrap();
        assert_eq!(stored.applied_to(Settings::default()), settings);
    }
    !edits.is_empty()
}

/// An error names the file, and a good config reads the same from Windows.
fn plugin_config(input: &[u8]) -> bool {
    let [text] = parts(input);
    let scratch = Scratch::new();
    let load = |text: &str| {
        let loaded = gpukit_config::plugin::Config::load(&scratch.write("plugin.yaml", text));
        accepted(loaded.inspect_err(|problem| assert!(problem.cause.contains("plugin.yaml"))))
    };
    let Some(loaded) = load(&text) else {
        return false;
    };
    let (config, _) = &loaded;
    assert!(!config.list_strategies.is_empty());
    let shares = &config.time_slicing.shares;
    assert!(shares.iter().all(|share| share.replicas >= 2));
    if let Some(saved) = with_bom_and_crlf(&text) {
        assert_eq!(load(&saved), Some(loaded));
    }
    true
}
