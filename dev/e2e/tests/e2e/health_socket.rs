//! Clients of the agent's socket that never leave.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use gpukit_e2e::*;

use crate::health_common::*;

#[test]
fn idle_clients_are_dropped_and_cost_no_fault() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        node.raise_xid(1, 48, None);
        let agent = Agent::start(FAST);
        let limit =
            |pid: u32, files: u32| sh(&format!("prlimit --pid {pid} --nofile={files}:")).ok();
        limit(agent.process.0.id(), 1024);
        limit(std::process::id(), 2048);

        let beginnings = [
            "",
            "GET /hea",
            "PATCH /settings HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
            "GET /healthz HTTP/1.1\r\n\r\n",
        ];
        let connect = |beginning: &&str| {
            let mut client = UnixStream::connect(SOCKET).unwrap();
            client.write_all(beginning.as_bytes()).unwrap();
            client
        };
        let mut clients: Vec<_> = beginnings.iter().cycle().take(1100).map(connect).collect();
        let report = agent.report();
        assert_eq!(faults(&report), ["1 unhealthy reset-gpu"]);
        assert!(
            !report["events"].to_string().contains("cleared"),
            "{report:#}"
        );
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", agent.process.0.id()));
        assert!(descriptors.unwrap().count() < 200);

        // These come when there is room again, so only the timeout ends them.
        clients.clear();
        agent.report();
        for mut client in beginnings.each_ref().map(connect) {
            client
                .set_read_timeout(Some(Duration::from_secs(40)))
                .unwrap();
            client.read_to_end(&mut Vec::new()).unwrap();
        }
    });
}
