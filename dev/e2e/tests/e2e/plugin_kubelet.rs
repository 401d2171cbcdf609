//! A stand-in for the kubelet's side of the device plugin API, and a plugin to run against it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpukit_e2e::*;
use gpukit_kube::proto::connect;
use gpukit_kube::proto::device_plugin::device_plugin_client::DevicePluginClient;
use gpukit_kube::proto::device_plugin::registration_server::{Registration, RegistrationServer};
use gpukit_kube::proto::device_plugin::*;
use gpukit_kube::proto::pod_resources::pod_resources_lister_server::{
    PodResourcesLister, PodResourcesListerServer,
};
use gpukit_kube::proto::pod_resources::*;
use prost::Message;
use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response};

pub(crate) const GPU: &str = "nvidia.com/gpu";
pub(crate) const PLUGIN_CONFIG: &str = "/etc/plugin/config.yaml";
pub(crate) const CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}

/// One gRPC call, with no deadline. It names the method in full, to check the product's protos.
pub(crate) fn call<A: Message + Default + 'static>(
    socket: impl AsRef<Path>,
    method: &str,
    request: impl Message + 'static,
) -> Result<A, String> {
    runtime().block_on(async {
        let channel = connect(socket.as_ref()).await;
        let mut client = tonic::client::Grpc::new(channel.map_err(|error| error.to_string())?);
        client.ready().await.map_err(|error| error.to_string())?;
        let (request, codec) = (Request::new(request), tonic_prost::ProstCodec::default());
        let response = client.unary(request, method.parse().unwrap(), codec).await;
        response
            .map(Response::into_inner)
            .map_err(|status| status.message().to_owned())
    })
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
    /// By resource, the most devices that any one list had as healthy.
    most_healthy: BTreeMap<String, usize>,
    pods: Vec<PodResources>,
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
        let sockets = [Path::new(KUBELET_SOCKET), &pod_resources];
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
            let server = tonic::transport::Server::builder()
                .add_service(RegistrationServer::new(Services(known.clone())))
                .add_service(PodResourcesListerServer::new(Services(known.clone())));
            runtime.spawn(server.serve_with_incoming(UnixListenerStream::new(listener)));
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

    pub(crate) fn most_healthy(&self, resource: &str) -> usize {
        let known = self.known.lock().unwrap();
        known.most_healthy.get(resource).copied().unwrap_or(0)
    }

    /// Makes the pod `default/old` the only one, with this device; or ends it.
    pub(crate) fn runs_pod_with(&self, held: Option<(&str, &str)>) {
        let pod = held.map(|(resource, id)| {
            let devices = vec![ContainerDevices {
                resource_name: resource.into(),
                device_ids: vec![id.into()],
            }];
            PodResources {
                name: "old".into(),
                namespace: "default".into(),
                containers: vec![ContainerResources {
                    name: "main".into(),
                    devices,
                    dynamic_resources: Vec::new(),
                }],
            }
        });
        self.known.lock().unwrap().pods = Vec::from_iter(pod);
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

    pub(crate) fn allocate(
        &self,
        resource: &str,
        ids: &[String],
    ) -> Result<ContainerAllocateResponse, String> {
        let devices_ids = ids.to_vec();
        let container_requests = vec![ContainerAllocateRequest { devices_ids }];
        let request = AllocateRequest { container_requests };
        let method = "/v1beta1.DevicePlugin/Allocate";
        let mut response: AllocateResponse = call(self.socket(resource), method, request)?;
        Ok(response.container_responses.remove(0))
    }

    pub(crate) fn prefer(
        &self,
        available: &[String],
        required: &[String],
        size: i32,
    ) -> Vec<String> {
        let container_requests = vec![ContainerPreferredAllocationRequest {
            available_device_i_ds: available.to_vec(),
            must_include_device_i_ds: required.to_vec(),
            allocation_size: size,
        }];
        let request = PreferredAllocationRequest { container_requests };
        let method = "/v1beta1.DevicePlugin/GetPreferredAllocation";
        let mut response: PreferredAllocationResponse =
            call(self.socket(GPU), method, request).unwrap();
        response.container_responses.remove(0).device_i_ds
    }
}

fn healthy(devices: &[Device]) -> usize {
    devices
        .iter()
        .filter(|device| device.health == "Healthy")
        .count()
}

struct Services(Arc<Mutex<Known>>);

#[tonic::async_trait]
impl PodResourcesLister for Services {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> tonic::Result<Response<ListPodResourcesResponse>> {
        let pod_resources = self.0.lock().unwrap().pods.clone();
        Ok(ListPodResourcesResponse { pod_resources }.into())
    }
}

#[tonic::async_trait]
impl Registration for Services {
    async fn register(&self, request: Request<RegisterRequest>) -> tonic::Result<Response<Empty>> {
        let (request, known) = (request.into_inner(), self.0.clone());
        let (name, socket) = (
            request.resource_name,
            Path::new(DIRECTORY).join(request.endpoint),
        );
        let mut plugin = DevicePluginClient::new(connect(&socket).await.unwrap());
        let asked = plugin.get_device_plugin_options(Empty {}).await.unwrap();
        assert_eq!(
            (&*request.version, Some(asked.into_inner())),
            ("v1beta1", request.options)
        );
        known.lock().unwrap().registrations += 1;
        tokio::spawn(async move {
            let mut lists = plugin.list_and_watch(Empty {}).await.unwrap().into_inner();
            while let Ok(Some(ListAndWatchResponse { devices })) = lists.message().await {
                let mut known = known.lock().unwrap();
                known.write_checkpoint();
                let most = known.most_healthy.entry(name.clone()).or_default();
                *most = healthy(&devices).max(*most);
                known
                    .resources
                    .insert(name.clone(), (socket.clone(), devices));
            }
            known.lock().unwrap().resources.remove(&name);
        });
        Ok(Empty {}.into())
    }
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
    /// `line` is a shell command.
    pub(crate) fn start(line: &str) -> Self {
        let log = scratch("daemon").join("log");
        let mut command = Command::new("sh");
        command.args(["-c", &format!("exec env {line}")]);
        let child = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        Self { child, log }
    }

    pub(crate) fn log(&self) -> String {
        read(&self.log)
    }

    #[track_caller]
    pub(crate) fn says(&self, words: &str) {
        eventually(words, || self.log().contains(words));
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

/// Waits until the agent's `/readyz` has this result and these words.
#[track_caller]
pub(crate) fn readiness_is(ready: bool, words: &str) {
    eventually(words, || {
        let reply = run("gpukit", &["raw", "-u", "/readyz"]);
        reply.succeeded() == ready && (reply.stdout + &reply.stderr).contains(words)
    });
}
