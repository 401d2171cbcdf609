use proptest::prelude::*;

use super::rules::ANNOTATION;
use super::*;
use crate::proto::nri::PodSandbox;

fn devices(rules: &Rules, namespace: &str, annotations: &[(&str, &str)]) -> Option<String> {
    let annotations = annotations
        .iter()
        .map(|(key, value)| (format!("{ANNOTATION}{key}"), (*value).into()));
    let pod = PodSandbox {
        name: "pod".into(),
        namespace: namespace.into(),
        annotations: annotations.collect(),
        ..PodSandbox::default()
    };
    rules
        .devices(&pod, "main")
        .ok()
        .map(|names| names.join(" "))
}

fn open() -> Rules {
    Rules {
        management_namespaces: vec!["operator".into()],
        namespaces: vec!["*".into()],
    }
}

#[test]
fn the_most_specific_annotation_wins_even_if_it_is_empty() {
    let all = [
        ("/container.main", ""),
        ("/pod", "a.com/x=1, a.com/x=2,"),
        ("", "a.com/x=3"),
        ("/container.other", "a.com/x=4"),
    ];
    for (skipped, expected) in ["", "a.com/x=1 a.com/x=2", "a.com/x=3", ""]
        .into_iter()
        .enumerate()
    {
        assert_eq!(devices(&open(), "any", &all[skipped..]).unwrap(), expected);
    }
}

#[test]
fn a_device_that_is_named_twice_is_claimed_once() {
    let twice = [("", "a.com/x=2,a.com/x=1, a.com/x=2")];
    assert_eq!(
        devices(&open(), "any", &twice).unwrap(),
        "a.com/x=2 a.com/x=1"
    );
}

#[test]
fn namespaces_confine_annotations() {
    let (open, unset) = (open(), Rules::default());
    let confined = Rules {
        namespaces: vec!["lab".into()],
        ..open.clone()
    };
    for (rules, namespace, expected) in [
        (&unset, "other", [false, false]),
        (&open, "operator", [true, true]),
        (&open, "other", [true, false]),
        (&confined, "operator", [true, true]),
        (&confined, "lab", [true, false]),
        (&confined, "other", [false, false]),
    ] {
        let values = [
            "nvidia.com/gpu=0",
            "nvidia.com/gpu=0,management.nvidia.com/gpu=all",
        ];
        let granted = values.map(|value| devices(rules, namespace, &[("", value)]).is_some());
        assert_eq!(granted, expected, "{namespace} under {rules:?}");
    }
}

fn packets(mut bytes: &[u8]) -> (Vec<Packet>, io::ErrorKind) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let (mut reader, mut packets) = (Reader::default(), Vec::new());
    loop {
        match runtime.block_on(reader.next(&mut bytes)) {
            Ok(packet) => packets.push(packet),
            Err(error) => return (packets, error.kind()),
        }
    }
}

#[test]
fn what_is_not_nri_is_refused_before_it_is_read() {
    let huge_message = [0, 0, 0, 1, 0, 0, 0, 10, 0xff, 0, 0, 0, 0, 0, 0, 1, 1, 0];
    for bytes in [
        &b"HTTP/1.1 400 Bad Request"[..],
        &[0, 0, 0, 1, 0xff, 0, 0, 0],
        &huge_message,
    ] {
        assert_eq!(packets(bytes), (Vec::new(), io::ErrorKind::InvalidData));
    }
}

proptest! {
    #[test]
    fn packets_survive_being_cut_into_frames(sizes in prop::collection::vec((1..=2_u32, 0..10_000_usize), 0..5)) {
        let packet = |(call, (connection, size))| Packet { connection, call, kind: wire::REQUEST, body: vec![7; size] };
        let sent: Vec<_> = (1..).zip(sizes).map(packet).collect();
        let bytes: Vec<u8> = sent.iter().flat_map(|packet| packet.frames().unwrap()).collect();
        prop_assert_eq!(packets(&bytes), (sent, io::ErrorKind::UnexpectedEof));
    }
}

#[test]
fn only_a_container_that_lacks_its_gpus_and_would_come_back_is_restarted() {
    use crate::proto::nri::{Container, ContainerState, Mount};
    let pairs = |pairs: &[(&str, &str)]| {
        pairs
            .iter()
            .map(|&(key, value)| (key.into(), value.into()))
            .collect()
    };
    let pod = PodSandbox {
        annotations: pairs(&[(ANNOTATION, "k8s.device-plugin.nvidia.com/gpu=all")]),
        ..PodSandbox::default()
    };
    let running = Container {
        state: ContainerState::ContainerRunning.into(),
        ..Container::default()
    };
    let judge = |rules: &Rules, change: &dyn Fn(&mut PodSandbox, &mut Container)| {
        let (mut pod, mut container) = (pod.clone(), running.clone());
        change(&mut pod, &mut container);
        missed::find(&[pod], &[container], rules)
            .pop()
            .map(|it| it.would_restart)
    };
    let restarted = |count| pairs(&[("io.kubernetes.container.restartCount", count)]);
    let destination = "/usr/lib64/libnvidia-ml.so.580.65.06".to_owned();
    assert_eq!(
        judge(&open(), &|_, it| it.annotations = restarted("0")),
        Some(false)
    );
    assert_eq!(
        judge(&open(), &|_, it| it.annotations = restarted("1")),
        Some(true)
    );
    assert_eq!(
        judge(&open(), &|pod, _| pod.labels =
            pairs(&[("pod-template-hash", "a")])),
        Some(true)
    );
    assert_eq!(
        judge(&open(), &|_, it| it.mounts = vec![Mount {
            destination: destination.clone()
        }]),
        None
    );
    assert_eq!(
        judge(&open(), &|_, it| it
            .set_state(ContainerState::ContainerStopped)),
        None
    );
    assert_eq!(
        judge(&open(), &|pod, _| pod.annotations =
            pairs(&[(ANNOTATION, "a.com/nic=0")])),
        None
    );
    assert_eq!(judge(&Rules::default(), &|_, _| {}), None);
}
