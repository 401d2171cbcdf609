//! NRI's frames and messages, sent to the real plugin on a socket of the target's own.

use std::time::Duration;

use bytes::{Buf, BufMut};
use gpukit_kube::nri;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;

use crate::{Scratch, Target};

pub(crate) const TARGETS: &[Target] = &[
    Target {
        name: "nri_frames",
        check: nri_frames,
        seeds: || {
            let configure = field(2, b"containerd", &field(3, b"v2.1.0", b""));
            let calls = [
                call(1, "Configure", &configure),
                call(3, "Synchronize", b""),
                call(5, "CreateContainer", &new_container("default")),
            ];
            let registered = frames(RUNTIME, &[0, 0, 0, 0, 0, 0, 0, 1, RESPONSE, 0], 64);
            let sent = |size| [registered.clone(), frames(PLUGIN, &calls.concat(), size)].concat();
            vec![sent(4096), sent(7)]
        },
    },
    Target {
        name: "nri_container",
        check: nri_container,
        seeds: || vec![new_container("default"), new_container(TRUSTED)],
    },
];

const PLUGIN: u32 = 1;
const RUNTIME: u32 = 2;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
const TRUSTED: &str = "gpu-operator";
const MANAGEMENT: &str = "management.nvidia.com/gpu";

fn length(bytes: &[u8]) -> [u8; 4] {
    u32::try_from(bytes.len()).unwrap().to_be_bytes()
}

/// A protobuf field, and what follows it.
fn field(tag: u32, value: &[u8], rest: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(tag, &value.to_vec(), &mut bytes);
    [&bytes, rest].concat()
}

fn new_container(namespace: &str) -> Vec<u8> {
    let devices = field(2, format!("{MANAGEMENT}=all, a.com/b=c").as_bytes(), b"");
    let annotation = field(1, b"nvidia.cdi.k8s.io/container.main", &devices);
    let pod = field(4, namespace.as_bytes(), &field(6, &annotation, b""));
    field(1, &pod, &field(2, &field(3, b"main", b""), b""))
}

fn call(number: u32, method: &str, payload: &[u8]) -> Vec<u8> {
    let body = field(2, method.as_bytes(), &field(3, payload, b""));
    let header = [&length(&body)[..], &number.to_be_bytes(), &[REQUEST, 0]];
    [header.concat(), body].concat()
}

fn frames(connection: u32, bytes: &[u8], size: usize) -> Vec<u8> {
    let mut frames = Vec::new();
    for piece in bytes.chunks(size) {
        frames.put_u32(connection);
        frames.extend(length(piece));
        frames.extend(piece);
    }
    frames
}

/// The bytes of one connection in the whole frames of `stream`.
fn joined(mut stream: &[u8], connection: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    while stream.len() >= 8 {
        let (id, size) = (stream.get_u32(), stream.get_u32() as usize);
        let Some(piece) = stream.split_off(..size) else {
            break;
        };
        bytes.extend(piece.iter().filter(|_| id == connection));
    }
    bytes
}

/// The numbers of the whole packets of that kind on the plugin's connection.
fn calls(stream: &[u8], kind: u8) -> Vec<u32> {
    let (bytes, mut numbers) = (joined(stream, PLUGIN), Vec::new());
    let mut rest = &bytes[..];
    while rest.len() >= 10 {
        let (size, number) = (rest.get_u32() as usize, rest.get_u32());
        let [its_kind, _flags] = rest.get_u16().to_be_bytes();
        if rest.split_off(..size).is_none() {
            break;
        }
        numbers.extend((its_kind == kind).then_some(number));
    }
    numbers
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    // Long enough for a machine that was suspended.
    let limited = async { tokio::time::timeout(Duration::from_secs(900), work).await };
    let finished = runtime.enable_all().build().unwrap().block_on(limited);
    finished.unwrap()
}

/// Plays the engine, which sends `input` and no more. Returns all that the plugin sent.
fn plugin_says(input: &[u8]) -> Vec<u8> {
    let scratch = Scratch::new();
    let plugin = nri::NriPlugin {
        socket: scratch.path().join("nri.sock"),
        host: None,
        cri: None,
        name: "gpukit".into(),
        index: nri::DEFAULT_INDEX,
    };
    let rules = || nri::Rules {
        management_namespaces: vec![TRUSTED.into()],
        namespaces: vec!["*".to_owned()],
    };
    block_on(async {
        let listener = UnixListener::bind(&plugin.socket).unwrap();
        let engine = async {
            let (mut from, mut to) = listener.accept().await.unwrap().0.into_split();
            let mut said = Vec::new();
            // The plugin may hang up at any point.
            let send = async move { to.write_all(input).await };
            let _ = tokio::join!(send, from.read_to_end(&mut said));
            said
        };
        tokio::join!(engine, plugin.serve(rules, |_| {})).0
    })
}

/// Calls are answered once each and in order, however they are cut into frames.
fn nri_frames(input: &[u8]) -> bool {
    let said = plugin_says(input);
    let answered = calls(&said, RESPONSE);
    assert!(calls(input, REQUEST).starts_with(&answered));
    let answers = joined(&said, PLUGIN);
    let recut = plugin_says(&frames(PLUGIN, &joined(input, PLUGIN), 11));
    assert!(joined(&recut, PLUGIN).starts_with(&answers));
    !answered.is_empty()
}

/// No pod outside the trusted namespace is given a management device.
fn nri_container(input: &[u8]) -> bool {
    let said = plugin_says(&frames(PLUGIN, &call(9, "CreateContainer", input), 4096));
    let has = |bytes: &[u8], text: &str| String::from_utf8_lossy(bytes).contains(text);
    assert!(!has(&joined(&said, PLUGIN), MANAGEMENT) || has(input, TRUSTED));
    calls(&said, RESPONSE) == [9]
}
