//! A stand-in for the kubelet's side of the device plugin API, and a plugin to run against it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpukit_e2e::*;
use gpukit_kube::api::{
    self, Choices, Device, DeviceList, Grant, Grants, Ids, Registration, Wish, Wishes,
};
use gpukit_kube::grpc::{self, Call};
use prost::Message;
use tokio::net::UnixListener;
use tokio::sync::oneshot;

pub(crate) const GPU: &str = "nvidia.com/gpu";
pub(crate) const PLUGIN_CONFIG: &str = "/etc/plugin/config.yaml";
pub(crate) const CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}

/// One gRPC call, with no deadline.
pub(crate) fn call<A: Message + Default>(
    socket: impl AsRef<Path>,
    method: &str,
    request: &impl Message,
) -> Result<A, String> {
    let answer = async {
        grpc::open(socket.as_ref(), method, request)
            .await?
            .next()
            .await
    };
    runtime()
        .block_on(answer)
        .map_err(|error| error.to_string())
}

/// A protobuf message, built field by field.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fields(Vec<u8>);

impl Fields {
    pub(crate) fn text(mut self, tag: u32, text: &str) -> Self {
        prost::encoding::string::encode(tag, &text.to_owned(), &mut self.0);
        self
    }

    pub(crate) fn number(mut self, tag: u32, number: u64) -> Self {
        prost::encoding::uint64::encode(tag, &number, &mut self.0);
        self
    }

    pub(crate) fn inner(mut self, tag: u32, inner: &Self) -> Self {
        prost::encoding::bytes::encode(tag, &inner.0, &mut self.0);
        self
    }
}

impl Message for Fields {
    fn encode_raw(&self, buffer: &mut impl prost::bytes::BufMut) {
        buffer.put_slice(&self.0);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        kind: prost::encoding::WireType,
        buffer: &mut impl prost::bytes::Buf,
        context: prost::encoding::DecodeContext,
    ) -> Result<(), prost::DecodeError> {
        prost::encoding::skip_field(kind, tag, buffer, context)
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

#[derive(Default)]
struct Known {
    /// For each resource whose plugin is connected, its socket and its last list.
    resources: BTreeMap<String, (PathBuf, Vec<Device>)>,
    registrations: usize,
    /// The most devices that any one list had as healthy.
    most_healthy: usize,
    pods: Fields,
    /// What is written to the checkpoint at each list.
    checkpoint: Option<String>,
}

impl Known {
    fn write_checkpoint(&self) {
        if let Some(text) = &self.checkpoint {
            let temporary = format!("{CHECKPOINT}.new");
            write(&temporary, text);
            fs::rename(temporary, CHECKPOINT).unwrap();
        }
    }
}

pub(crate) struct Kubelet {
    known: Arc<Mutex<Known>>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Kubelet {
    pub(crate) fn start() -> Self {
        Self::start_in("/var/lib/kubelet")
    }

    /// With this `--root-dir`. Like the real one, it first removes every plugin's socket.
    pub(crate) fn start_in(root: &str) -> Self {
        assert!(in_sandbox());
        let pod_resources = Path::new(root).join("pod-resources/kubelet.sock");
        let sockets = [Path::new(api::KUBELET_SOCKET), &pod_resources];
        let runtime = runtime();
        let known = Arc::<Mutex<Known>>::default();
        for socket in sockets {
            let directory = socket.parent().unwrap();
            fs::create_dir_all(directory).unwrap();
            fs::read_dir(directory)
                .unwrap()
                .map(|entry| entry.unwrap().path())
                .filter(|path| path != Path::new(CHECKPOINT))
                .for_each(|path| _ = fs::remove_file(path));
            let listener = runtime.block_on(async { UnixListener::bind(socket).unwrap() });
            let known = known.clone();
            runtime.spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    let known = known.clone();
                    tokio::spawn(grpc::serve(stream, move |call| serve(call, known.clone())));
                }
            });
        }
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || _ = runtime.block_on(stopped));
        Self {
            known,
            running: Some((stop, thread)),
        }
    }

    pub(crate) fn restart(&mut self) {
        let (stop, thread) = self.running.take().unwrap();
        drop(stop);
        thread.join().unwrap();
        *self = Self::start();
    }

    /// Waits until the resources are just these, each with so many healthy devices of so many.
    #[track_caller]
    pub(crate) fn sees(&self, expected: &[(&str, usize, usize)]) {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let resources = self.known.lock().unwrap().resources.clone();
            let now: Vec<_> = resources
                .iter()
                .map(|(name, (_, list))| (&**name, healthy(list), list.len()))
                .collect();
            if now == expected {
                return;
            }
            assert!(
                Instant::now() < deadline,
                "expected {expected:?}, and the kubelet has {now:?}"
            );
            thread::sleep(Duration::from_millis(20));
        }
    }

    pub(crate) fn devices(&self, resource: &str) -> Vec<Device> {
        self.known.lock().unwrap().resources[resource].1.clone()
    }

    pub(crate) fn registrations(&self) -> usize {
        self.known.lock().unwrap().registrations
    }

    pub(crate) fn most_healthy(&self) -> usize {
        self.known.lock().unwrap().most_healthy
    }

    /// Makes the pod `default/old` the only one, with this device; or ends it.
    pub(crate) fn runs_pod_with(&self, held: Option<(&str, &str)>) {
        let new = Fields::default;
        self.known.lock().unwrap().pods = held.map_or_else(new, |(resource, id)| {
            let container = new().inner(2, &new().text(1, resource).text(2, id));
            new().inner(
                1,
                &new().text(1, "old").text(2, "default").inner(3, &container),
            )
        });
    }

    /// Allocates a device to an init container, which only the checkpoint shows; or ends its pod.
    /// As with the real one, the end reaches the file only with a plugin's next list.
    pub(crate) fn runs_init_container_with(&self, held: Option<(&str, &str)>) {
        let entries = held.map(|(resource, id)| {
            json!([{
                "PodUID": "uid-1", "ContainerName": "init", "ResourceName": resource,
                "DeviceIDs": {"0": [id]}, "AllocResp": "",
            }])
        });
        let text =
            json!({"Data": {"PodDeviceEntries": entries, "RegisteredDevices": {}}}).to_string();
        let mut known = self.known.lock().unwrap();
        known.checkpoint = Some(text);
        if held.is_some() {
            known.write_checkpoint();
        }
    }

    fn socket(&self, resource: &str) -> PathBuf {
        self.known.lock().unwrap().resources[resource].0.clone()
    }

    pub(crate) fn allocate(&self, resource: &str, ids: &[String]) -> Result<Grant, String> {
        let request = Choices {
            containers: vec![Ids { ids: ids.to_vec() }],
        };
        call(self.socket(resource), api::ALLOCATE, &request)
            .map(|mut grants: Grants| grants.containers.remove(0))
    }

    pub(crate) fn prefer(
        &self,
        available: &[String],
        required: &[String],
        size: i32,
    ) -> Vec<String> {
        let wish = Wish {
            available: available.to_vec(),
            required: required.to_vec(),
            size,
        };
        let mut choices: Choices = call(
            self.socket(GPU),
            api::PREFER,
            &Wishes {
                containers: vec![wish],
            },
        )
        .unwrap();
        choices.containers.remove(0).ids
    }
}

fn healthy(devices: &[Device]) -> usize {
    devices
        .iter()
        .filter(|device| device.health == "Healthy")
        .count()
}

async fn serve(mut call: Call, known: Arc<Mutex<Known>>) {
    if call.method != api::REGISTER {
        let pods = known.lock().unwrap().pods.clone();
        return call.answer(Ok(pods));
    }
    let Registration {
        version,
        endpoint,
        resource_name: name,
        options,
    } = call.request.next().await.unwrap();
    let socket = Path::new(api::DIRECTORY).join(endpoint);
    let asked = grpc::call(&socket, api::GET_OPTIONS, &()).await.ok();
    assert_eq!((&*version, asked), ("v1beta1", options));
    known.lock().unwrap().registrations += 1;
    call.answer(Ok(()));
    let mut lists = grpc::open(&socket, api::LIST_AND_WATCH, &()).await.unwrap();
    while let Ok(DeviceList { devices }) = lists.next().await {
        let mut known = known.lock().unwrap();
        known.write_checkpoint();
        known.most_healthy = known.most_healthy.max(healthy(&devices));
        known
            .resources
            .insert(name.clone(), (socket.clone(), devices));
    }
    known.lock().unwrap().resources.remove(&name);
}

/// Swaps the config in as the kubelet does with a ConfigMap.
pub(crate) fn configure(text: &str) {
    let directory = scratch("config");
    write(directory.join("config.yaml"), text);
    symlink(directory, "/etc/plugin/..new");
    fs::rename("/etc/plugin/..new", "/etc/plugin/..data").unwrap();
    if !Path::new(PLUGIN_CONFIG).exists() {
        symlink("..data/config.yaml", PLUGIN_CONFIG);
    }
}

/// A program of ours in the background. Its log is shown when it is dropped.
pub(crate) struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// `line` is a shell's.
    pub(crate) fn start(line: &str) -> Self {
        let log = scratch("daemon").join("log");
        let mut command = Command::new("sh");
        command.args(["-c", &format!("exec env {line}")]);
        let child = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        Self { child, log }
    }

    #[track_caller]
    pub(crate) fn says(&self, words: &str) {
        eventually(words, || read(&self.log).contains(words));
    }

    pub(crate) fn signal(&self, name: &str) {
        sh(&format!("kill -{name} {}", self.child.id())).ok();
    }

    #[track_caller]
    pub(crate) fn stop(mut self) {
        self.signal("TERM");
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        eprint!("{}", read(&self.log));
    }
}

/// Waits until the agent's `/readyz` tells this.
#[track_caller]
pub(crate) fn readiness_is(ready: bool, words: &str) {
    eventually(words, || {
        let reply = run("gpukit", &["raw", "-u", "/readyz"]);
        reply.succeeded() == ready && (reply.stdout + &reply.stderr).contains(words)
    });
}
