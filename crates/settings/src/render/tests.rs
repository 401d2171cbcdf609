use gpukit_config::File;
use gpukit_edit::toml::Editor;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::config::Held;
use super::*;
use crate::{Edit, Settings, names};

/// From pairs in which `P.` and `R.` stand for the groups.
fn settings(pairs: &[&str]) -> Settings {
    let full = |pair: &&str| {
        pair.replace("P.", "kubelet-device-plugins.nvidia.")
            .replace("R.", "nvidia-container-runtime.")
    };
    let edit = Edit::from_pairs(&pairs.iter().map(full).collect::<Vec<_>>());
    edit.unwrap().applied_to(Settings::default())
}

fn render(held: &mut Held, now: Option<&str>, pairs: &[&str]) -> Option<String> {
    held.render(
        now.map(str::to_owned),
        &settings(pairs).values_in(File::Toml),
    )
    .unwrap()
}

#[test]
fn a_default_and_an_equal_explicit_value_give_the_same_bytes() {
    let files = |pairs: &[&str]| {
        let config = render(&mut Held::default(), None, pairs);
        (config, plugin::Base::default().render(&settings(pairs)))
    };
    for base in [
        "P.pass-device-specs=true",
        "P.device-sharing-strategy=time-slicing",
    ] {
        for setting in names::all().filter_map(|key| key.setting) {
            if let (key, Some(default)) = (setting.name, setting.default) {
                assert_eq!(
                    files(&[&format!("{key}={default}"), base]),
                    files(&[base]),
                    "{key}"
                );
            }
        }
        assert_eq!(
            files(&["P.device-list-strategy=volume-mounts,", base]),
            files(&[base])
        );
    }
}

#[test]
fn sharing_lists_and_the_driver_root_reach_the_plugins_file() {
    let file = |pairs| -> Value {
        serde_saphyr::from_str(
            &plugin::Base::default()
                .render(&settings(pairs))
                .unwrap()
                .unwrap(),
        )
        .unwrap()
    };
    let full = file(&[
        "P.device-sharing-strategy=time-slicing",
        "P.time-slicing.replicas=4",
        "P.time-slicing.rename-by-default=false",
        "P.device-list-strategy=cdi-cri,envvar",
        "R.driver-root=/opt/a: #b",
    ]);
    assert_eq!(
        full["sharing"],
        json!({"timeSlicing": {
            "renameByDefault": false,
            "failRequestsGreaterThanOne": true,
            "resources": [{"name": "nvidia.com/gpu", "replicas": 4}],
        }})
    );
    assert_eq!(full["flags"]["nvidiaDriverRoot"], "/opt/a: #b");
    assert_eq!(
        full["flags"]["plugin"]["deviceListStrategy"],
        json!(["cdi-cri", "envvar"])
    );
    assert_eq!(file(&["P.time-slicing.replicas=4"]).get("sharing"), None);
    assert_eq!(
        plugin::Base::default().render(&settings(&["R.driver-root=/opt"])),
        Ok(None)
    );
}

fn command_for(exec_start: &str) -> gpukit_model::Result<String> {
    let unit =
        format!("[Service]\r\n#ExecStart=/x\r\nExecStart = {exec_start}\r\n[X]\nExecStart=/y");
    let text = drop_in::render(&settings(&["P.enabled=true"]), &unit)?.unwrap();
    let command = text
        .strip_prefix("[Service]\nExecStart=\nExecStart=")
        .unwrap();
    let end = format!(" --config-file={}\n", plugin::PATH);
    Ok(command.strip_suffix(&end).unwrap().to_owned())
}

#[test]
fn the_drop_in_keeps_the_units_command_but_for_the_flags_that_settings_decide() {
    for (written, kept) in [
        ("/opt/plugin -x --device-id-strategy uuid", "/opt/plugin -x"),
        (
            "-/p -pass-device-specs --mig-strategy single",
            "-/p --mig-strategy single",
        ),
        (
            "\"/opt/my  plugin\" '--config-file=/a b'",
            "\"/opt/my  plugin\"",
        ),
        (
            "\\\n  # why\n  /opt/p \\\n  --device-list-strategy=envvar",
            "/opt/p",
        ),
        ("/usr/bin/env A='b c' /opt/p", "/usr/bin/env A='b c' /opt/p"),
        ("/old\nExecStart=\nExecStart=/new", "/new"),
    ] {
        assert_eq!(command_for(written).unwrap(), kept);
    }
    assert!(command_for("/bin/sh -ec 'exec /opt/p'").is_err());
    assert!(command_for("/bin/bash -lc /opt/run-plugin.sh").is_err());
    assert_eq!(drop_in::render(&settings(&["R.mode=cdi"]), ""), Ok(None));
}

proptest! {
    #[test]
    fn quoted_words_reach_the_drop_in_unchanged(
        words in prop::collection::vec("/[a-z '=;#é-]{0,8}", 1..5),
        separator in prop::sample::select(&[" ", "\t ", " \\\n  "][..]),
    ) {
        let words: Vec<_> = words.iter().map(|word| format!("\"{word}\"")).collect();
        prop_assert_eq!(command_for(&words.join(separator)).unwrap(), words.join(" "));
    }
}

#[test]
fn the_administrators_later_choice_is_what_unset_leaves() {
    let file = |mode: &str| format!("[nvidia-container-runtime]\nmode = {mode}\n");
    for set_again in [false, true] {
        let mut held = Held::default();
        render(&mut held, Some(&file("'auto'")), &["R.mode=cdi"]);
        let mut now = Some(file("'legacy'"));
        if set_again {
            now = render(&mut held, now.as_deref(), &["R.mode=cdi"]);
            assert_eq!(now, Some(file("\"cdi\"")));
        }
        assert_eq!(
            render(&mut held, now.as_deref(), &[]),
            Some(file("'legacy'"))
        );
    }
}

#[test]
fn the_administrators_own_file_comes_back_and_ours_goes() {
    let (path, body) = (Path::new("/file"), || Some("ours\n".to_owned()));
    for own in [None, Some("theirs\n")] {
        let mut displaced = Displaced::default();
        let ours = displaced.whole_file(path, own, body());
        let ours = displaced.whole_file(path, ours.as_deref(), body());
        assert_eq!(
            displaced.whole_file(path, ours.as_deref(), None).as_deref(),
            own
        );
        assert_eq!(displaced, Displaced::default());
    }
}

const ORIGINALS: [Option<&str>; 7] = [
    None,
    Some(""),
    Some("# only a comment"),
    Some(
        "\u{feff}disable-require=true\r\n\r\n[nvidia-container-runtime]\r\n  mode='legacy' # why\r\n",
    ),
    Some("accept-nvidia-visible-devices-as-volume-mounts = false\n[gpukit]\n#cuda-compat = true\n"),
    Some("nvidia-container-cli = { root = '/a' }\nnvidia-container-runtime.debug = '/l'\n"),
    Some("[nvidia-container-runtime.modes.cdi]\ndefault-kind = 'a/b'\n\n[other]\nx = 1"),
];
const PAIRS: [&str; 9] = [
    "P.pass-device-specs=false",
    "R.visible-devices-as-volume-mounts=false",
    "R.visible-devices-envvar-when-unprivileged=true",
    "R.mode=legacy",
    "R.mode=cdi",
    "R.log-level=debug",
    "R.driver-root=/b",
    "R.cuda-compat=false",
    "R.on-gpu-failure=start-without-gpu",
];

proptest! {
    #[test]
    fn any_history_renders_its_values_and_ends_in_the_original_bytes(
        original in prop::sample::select(&ORIGINALS[..]),
        history in prop::collection::vec(prop::sample::subsequence(&PAIRS[..], 1..6), 1..5),
    ) {
        let (mut held, mut now) = (Held::default(), original.map(str::to_owned));
        for pairs in &history {
            now = render(&mut held, now.as_deref(), pairs);
            let file = Editor::parse(now.as_deref().unwrap()).unwrap();
            for (name, value) in settings(pairs).values_in(File::Toml) {
                prop_assert_eq!(file.get(&name.split('.').collect::<Vec<_>>()), Some(&value));
            }
            prop_assert_eq!(&render(&mut held, now.as_deref(), pairs), &now);
        }
        let last = render(&mut held, now.as_deref(), &[]);
        prop_assert_eq!(last.as_deref(), original);
    }
}
