//! The agent's socket and its settings routes.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};

use gpukit_e2e::*;
use serde_json::{Value, json};

use crate::settings::{CONFIG, P, R, STORE, YAML, gpukit, said};

pub(crate) const SOCKET: &str = "/run/gpukit/api.sock";

fn start_agent(flags: &[&str]) -> Child {
    let agent = Command::new("gpukit").arg("agent").args(flags).spawn();
    eventually("the agent listens", || UnixStream::connect(SOCKET).is_ok());
    agent.unwrap()
}

fn stop(mut agent: Child) {
    run("kill", &[&agent.id().to_string()]).ok();
    assert!(agent.wait().unwrap().success());
    assert!(!Path::new(SOCKET).exists());
}

/// `route` is a method and a URI. This shares no code with the product's client.
fn call(route: &str, body: &str) -> (u16, String) {
    call_accepting("*/*", route, body)
}

fn call_accepting(types: &str, route: &str, body: &str) -> (u16, String) {
    let mut stream = UnixStream::connect(SOCKET).unwrap();
    let head = format!(
        "HTTP/1.1\r\nHost: x\r\nAccept: {types}\r\nConnection: close\r\nContent-Length: {}",
        body.len()
    );
    // The agent may refuse, and hang up, before it has read all.
    let _ = write!(stream, "{route} {head}\r\n\r\n{body}");
    let mut reply = Vec::new();
    let _ = stream.read_to_end(&mut reply);
    let reply = String::from_utf8(reply).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), body.to_owned())
}

#[track_caller]
fn ask(route: &str) -> Value {
    let (status, body) = call(route, "");
    assert_eq!(status, 200, "{route}: {body}");
    serde_json::from_str(&body).unwrap()
}

fn stage(tx: &str, pair: &str) -> u16 {
    let body = json!({"request_payload": [pair]}).to_string();
    call(&format!("PATCH /settings/keypair?tx={tx}"), &body).0
}

#[test]
fn transactions_behave_as_bottlerockets_do() {
    sandboxed(Sandbox::plain(), || {
        let agent = start_agent(&[]);
        assert_eq!(call("GET /settings", "").0, 404);
        let mode = json!({"nvidia-container-runtime": {"mode": "legacy"}});
        assert_eq!(call("PATCH /settings", &mode.to_string()).0, 204);
        assert_eq!(stage("other", &format!("{R}.log-level=debug")), 204);
        assert_eq!(ask("GET /tx/list"), json!(["default", "other"]));
        assert_eq!(ask("GET /tx"), mode);
        assert_eq!(ask("GET /tx?tx=none"), json!({}));
        assert_eq!(ask("GET /?prefix=settings."), json!({}));
        assert_eq!(
            ask("DELETE /tx?tx=other"),
            json!([format!("{R}.log-level")])
        );
        assert_eq!(ask("DELETE /tx?tx=other"), json!([]));

        assert_eq!(ask("POST /tx/commit"), json!([format!("{R}.mode")]));
        assert_eq!(ask("GET /settings"), mode);
        assert!(!Path::new(CONFIG).exists());
        assert_eq!(call(&format!("POST /tx/apply?keys={R}.mode"), "").0, 204);
        assert!(read(CONFIG).contains("mode = \"legacy\""));

        stage("t", &format!("{P}.device-id-strategy=index"));
        stage("t", &format!("{P}.device-id-strategy=uuid"));
        stage("t", &format!("{R}.mode=legacy"));
        assert_eq!(
            ask("POST /tx/commit_and_apply?tx=t")
                .as_array()
                .unwrap()
                .len(),
            2
        );
        assert!(read(YAML).contains("deviceIDStrategy: uuid"));
        assert_eq!(
            ask(&format!(
                "GET /settings?keys={R}.mode,{R}.log-level&prefix=kube"
            )),
            mode
        );
        assert_eq!(ask("GET /settings?prefix=nvidia-con"), mode);
        assert_eq!(ask("GET /"), gpukit("get").json());

        // The commands, through the socket and in apiclient's order of words.
        said(&format!("-s {SOCKET} set {R}.cuda-compat=false"));
        assert!(read(CONFIG).contains("cuda-compat = false"));
        assert_eq!(gpukit(&format!("get -s {SOCKET}")).json(), ask("GET /"));
        assert_eq!(
            gpukit("get /settings").json(),
            gpukit("-u /settings").json()
        );
        gpukit("-X POST -u /tx/commit").fails(&["Status 422 when POSTing /tx/commit"]);

        let large = format!("{{{}}}", " ".repeat(256 << 10));
        for (route, body, status, words) in [
            ("GET /?prefix=", "", 400, "empty"),
            ("GET /settings?keys=", "", 400, "empty"),
            ("PATCH /settings", "{", 400, "line 1"),
            (
                "PATCH /settings",
                r#"{"nvidia-container-runtime": {"mode": 1}}"#,
                400,
                "auto, jit-cdi",
            ),
            ("PATCH /settings", r#"{"motd": "hi"}"#, 400, "no setting"),
            (
                "PATCH /settings/keypair",
                r#"{"request_payload": ["a"]}"#,
                400,
                "KEY=VALUE",
            ),
            ("PATCH /settings", &large, 413, "limit"),
            (&format!("GET /tx?tx={}", "x".repeat(256)), "", 400, "255"),
            ("POST /tx/commit_and_apply", "", 422, "nothing is pending"),
            ("GET /updates", "", 404, "no route"),
        ] {
            let reply = call(route, body);
            assert!(
                reply.0 == status && reply.1.contains(words),
                "{route}: {reply:?}"
            );
        }
        assert_eq!(ask("GET /tx/list"), json!([]));

        let pair = format!("{R}.mode=cdi");
        assert!((0..64).all(|tx| stage(&tx.to_string(), &pair) == 204));
        assert_eq!([stage("more", &pair), stage("0", &pair)], [429, 204]);
        write(STORE, "?");
        assert_eq!(
            [call("GET /", "").0, call("POST /tx/commit?tx=0", "").0],
            [500, 500]
        );
        assert_eq!(read(STORE), "?");
        assert_eq!(stage("more", &pair), 204);
        stop(agent);
    });
}

#[test]
fn the_openapi_file_has_the_agents_routes_and_their_statuses() {
    sandboxed(Sandbox::plain(), || {
        let agent = start_agent(&[]);
        let file: Value =
            serde_saphyr::from_str(include_str!("../../../../docs/openapi.yaml")).unwrap();
        for (path, operations) in file["paths"].as_object().unwrap() {
            for method in ["get", "patch", "post", "put", "delete"] {
                let (status, _) = call(&format!("{} {path}", method.to_uppercase()), "{}");
                let documented = match operations.get(method) {
                    Some(operation) => operation["responses"].get(status.to_string()).is_some(),
                    None => status == 405,
                };
                assert!(documented, "{method} {path} gives {status}");
            }
        }
        let source = concat!(
            include_str!("../../../../crates/agent/src/api/settings.rs"),
            include_str!("../../../../crates/agent/src/metrics/mod.rs"),
            include_str!("../../../../crates/agent/src/api/readiness.rs"),
            include_str!("../../../../crates/agent/src/api/health.rs"),
        );
        for call in source.split(".route(").skip(1) {
            let path = call.split('"').nth(1).unwrap();
            assert!(
                file["paths"].get(path).is_some(),
                "{path} is not documented"
            );
        }
        stop(agent);
    });
}

#[test]
fn an_error_has_a_kind_for_a_client_that_accepts_json() {
    sandboxed(Sandbox::plain(), || {
        let agent = start_agent(&[]);
        for (route, status, kind) in [
            ("GET /nothing", 404, "not-found"),
            ("GET /settings?prefix=", 400, "invalid-input"),
        ] {
            let reply = call_accepting("application/json", route, "");
            let error: Value = serde_json::from_str(&reply.1).unwrap();
            assert_eq!((reply.0, &error["kind"]), (status, &json!(kind)));
            let [cause, remedy] = ["cause", "remedy"].map(|key| error[key].as_str().unwrap());
            assert_eq!(call(route, "").1, format!("{cause}. To fix: {remedy}"));
        }
        stop(agent);
    });
}

#[test]
fn one_agent_owns_the_socket_and_only_its_group_may_use_it() {
    sandboxed(Sandbox::plain(), || {
        gpukit("get /settings").fails(&["no agent is listening", "systemctl start"]);
        write(SOCKET, "precious");
        gpukit("agent").fails(&["not a socket"]);
        assert_eq!(read(SOCKET), "precious");
        run("rm", &[SOCKET]).ok();

        let mut killed = start_agent(&[]);
        gpukit("agent").fails(&["another agent"]);
        assert_eq!(ask("GET /tx/list"), json!([]));
        killed.kill().unwrap();
        killed.wait().unwrap();

        let agent = start_agent(&["--socket-gid", "4321"]);
        assert_eq!(ask("GET /tx/list"), json!([]));
        assert_eq!(run("stat", &["-c%a %g", SOCKET]).ok(), "660 4321");
        let set_as = |group: u32| {
            sh(&format!(
                "setpriv --reuid 65534 --regid {group} --clear-groups gpukit -s {SOCKET} set {R}.mode=cdi"
            ))
        };
        set_as(65534).fails(&["Permission denied", "group"]);
        set_as(4321).ok();
        assert!(read(CONFIG).contains("cdi"));
        stop(agent);
    });
}

#[test]
fn concurrent_writers_lose_nothing_and_never_mix() {
    sandboxed(Sandbox::plain(), || {
        let agent = start_agent(&[]);
        // Every change sets one number in two files. Each writer has a key of its own besides.
        sh("cd /; mkdir $(seq 100)").ok();
        let shared = |n: usize| format!("{P}.time-slicing.replicas={n} {R}.driver-root=/{n}");
        said(&format!(
            "set {} {P}.device-sharing-strategy=time-slicing",
            shared(2)
        ));
        let agreed = || {
            let settings = &gpukit("get").json()["settings"];
            let n = &settings["kubelet-device-plugins"]["nvidia"]["time-slicing"]["replicas"];
            assert_eq!(
                settings["nvidia-container-runtime"]["driver-root"],
                format!("/{n}")
            );
            n.to_string()
        };
        let own = [
            (format!("{R}.mode=legacy"), "mode = \"legacy\""),
            (format!("{R}.log-level=debug"), "log-level = \"debug\""),
            (format!("{R}.cuda-compat=false"), "cuda-compat = false"),
            (
                format!("{P}.device-id-strategy=uuid"),
                "deviceIDStrategy: uuid",
            ),
            (
                format!("{P}.pass-device-specs=false"),
                "passDeviceSpecs: false",
            ),
            (
                format!("{P}.time-slicing.rename-by-default=false"),
                "renameByDefault: false",
            ),
        ];
        std::thread::scope(|threads| {
            for (writer, (pair, _)) in own.iter().enumerate() {
                threads.spawn(move || {
                    let set = ["set".to_owned(), format!("set -s {SOCKET}")];
                    for round in 0..8 {
                        let own = if round == 7 {
                            format!(" {pair}")
                        } else {
                            String::new()
                        };
                        said(&format!(
                            "{} {}{own}",
                            set[writer % 2],
                            shared(10 + 10 * writer + round)
                        ));
                        agreed();
                    }
                });
            }
        });
        let (n, rendered) = (agreed(), read(CONFIG) + &read(YAML));
        let last = [format!("root = \"/{n}\"\n"), format!("replicas: {n}\n")];
        for line in own
            .iter()
            .map(|(_, line)| *line)
            .chain(last.iter().map(String::as_str))
        {
            assert!(rendered.contains(line), "{line} is not in {rendered}");
        }
        stop(agent);
    });
}
