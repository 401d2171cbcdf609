use proptest::prelude::*;

use super::*;

/// Warnings come without the file's name.
fn parse(text: &str) -> Result<(Config, Vec<String>)> {
    let (config, warnings) = Config::parse(text, "f".as_ref())?;
    let warnings = warnings
        .iter()
        .map(|text| text.strip_prefix("f: ").unwrap());
    Ok((config, warnings.map(str::to_owned).collect()))
}

const FULL: &str = "\
# As the GPU Operator's users write it.
version: v1
flags:
  migStrategy: mixed
  failOnInitError: false
  nvidiaDriverRoot: /run/nvidia/driver
  mpsRoot: /run/nvidia/mps
  gfd: {oneshot: false}
  plugin:
    passDeviceSpecs: true
    deviceListStrategy: [envvar, cdi-cri]
    deviceIDStrategy: index # not the minor
    sharedDevicesAllocationPolicy: packed
imex: {channelIDs: [0], required: true}
sharing:
  mps: {}
  timeSlicing:
    renameByDefault: true
    resources:
    - name: gpu
      replicas: 4
      rename: gpu-quarter
      devices: [0, \"1:0\", GPU-a]
    - {name: nvidia.com/mig-1g.10gb, replicas: 2, devices: 3}
";

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let expected = Config {
        mig_strategy: MigStrategy::Mixed,
        fail_on_init_error: false,
        gfd: serde_json::json!({"oneshot": false}),
        driver_root: Some("/run/nvidia/driver".into()),
        pass_device_specs: true,
        list_strategies: vec![ListStrategy::Envvar, ListStrategy::CdiCri],
        id_strategy: IdStrategy::Index,
        policy: Policy::Packed,
        imex_channels: vec![0],
        imex_required: true,
        mps_root: Some("/run/nvidia/mps".into()),
        time_slicing: Sharing {
            rename_by_default: true,
            fail_requests_greater_than_one: false,
            shares: vec![
                Share {
                    name: ResourceName::gpu(),
                    rename: "nvidia.com/gpu-quarter".parse().ok(),
                    devices: Selection::Listed(["0", "1:0", "GPU-a"].map(Into::into).into()),
                    replicas: 4,
                },
                Share {
                    name: "mig-1g.10gb".parse().unwrap(),
                    rename: None,
                    devices: Selection::First(3),
                    replicas: 2,
                },
            ],
        },
        ..Config::default()
    };
    let json: serde_json::Value = serde_saphyr::from_str(FULL).unwrap();
    for text in [
        FULL.to_owned(),
        format!("\u{feff}---\r\n{}", FULL.replace('\n', " \r\n")),
        FULL.replace("deviceIDStrategy", "deviceIdStrategy"),
        json.to_string(),
        format!("{json:#}").replace("  ", "\t"),
    ] {
        assert_eq!(parse(&text), Ok((expected.clone(), Vec::new())), "{text}");
    }
    for empty in [
        "",
        "# nothing\n",
        "version: v1\nflags:\nsharing: {}\n",
        "flags: {plugin: {cdiAnnotationPrefix: ''}}",
    ] {
        assert_eq!(parse(empty), Ok((Config::default(), Vec::new())), "{empty}");
    }
}

#[test]
fn an_unknown_key_is_told_with_the_one_that_was_meant() {
    let text = "flags:\n  migStratgy: mixed\n  deviceListStrategy: cdi-cri\ntimeSlicing: {}\nimex: {colour: red}";
    let warnings = [
        "line 2: flags.migStratgy is unknown and ignored; did you mean migStrategy?",
        "line 3: flags.deviceListStrategy is unknown and ignored; did you mean flags.plugin.deviceListStrategy?",
        "line 4: timeSlicing is unknown and ignored; did you mean sharing.timeSlicing?",
        "line 5: imex.colour is unknown and ignored; the keys here are channelIDs, required",
    ];
    assert_eq!(
        parse(text),
        Ok((Config::default(), warnings.map(Into::into).into()))
    );
}

#[test]
fn an_error_names_its_line_and_key() {
    let share =
        |fields: &str| format!("sharing:\n  timeSlicing:\n    resources:\n    - {{{fields}}}");
    for (text, cause) in [
        (
            "version: v2".into(),
            "line 1: version: \"v2\" is not allowed",
        ),
        (
            "flags:\n  migStrategy: all".into(),
            "line 2: flags.migStrategy: \"all\" is not allowed",
        ),
        (
            "flags: {gdsEnabled: 'true'}".into(),
            "flags.gdsEnabled: \"true\" is not allowed",
        ),
        (
            "flags: {plugin: {deviceListStrategy: []}}".into(),
            "[] is not allowed",
        ),
        (
            "flags: {nvidiaDriverRoot: driver}".into(),
            "\"driver\" is not allowed",
        ),
        (
            "sharing:\n  mps:\n    resources:\n    - {name: gpu, replicas: 49}".into(),
            "line 4: sharing.mps.resources.0.replicas: 49 is not",
        ),
        ("version: v1\nflags: [".into(), "line 2"),
        ("version: v1\nversion: v1".into(), "line 2"),
        ("- a list".into(), "line 1: [\"a list\"] is not allowed"),
        (
            share("name: gpu, replicas: 1"),
            "line 4: sharing.timeSlicing.resources.0.replicas: 1 is not",
        ),
        (share("name: gpu, replica: 4"), "did you mean replicas?"),
        (
            share("name: ../gpu, replicas: 2"),
            "\"../gpu\" is not allowed",
        ),
        (
            share("name: gpu, replicas: 2, devices: 0"),
            "devices: 0 is not allowed",
        ),
        (
            share("name: gpu, replicas: 2, devices: []"),
            "devices: [] is not allowed",
        ),
        (
            share("name: gpu, replicas: 2, devices: [first]"),
            "[\"first\"] is not allowed",
        ),
    ] {
        let problem = parse(&text).unwrap_err();
        assert!(problem.cause.contains(cause), "{text}: {problem}");
    }
}

proptest! {
    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_remedy(
        at in 0..FULL.len(),
        cut in 0..20_usize,
        junk in "[ -~\n\té]{0,6}",
    ) {
        let text = format!("{}{junk}{}", &FULL[..at], &FULL[FULL.len().min(at + cut)..]);
        match parse(&text) {
            Ok((config, _)) => prop_assert!(!config.list_strategies.is_empty()),
            Err(problem) => prop_assert!(problem.cause.contains("line "), "{problem}"),
        }
    }
}
