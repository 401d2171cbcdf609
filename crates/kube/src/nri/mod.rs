//! The NRI plugin, which adds to a container the CDI devices that its pod's annotations name.
//!
//! The engine waits for our answer to each container, so answering touches neither the disk nor
//! the driver. The engine disconnects a plugin that is slow, and carries on without it.

mod missed;
mod rules;
#[cfg(test)]
mod tests;
mod wire;

use std::convert::Infallible;
use std::io;
use std::path::PathBuf;

use gpukit_linux::host::Host;
use gpukit_model::{Problem, Result};
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

pub use self::rules::Rules;
use self::wire::{Packet, Reader};
use crate::cri::{Cri, Engine};
use crate::proto::nri::{
    CdiDevice, ConfigureRequest, ConfigureResponse, ContainerAdjustment, CreateContainerRequest,
    CreateContainerResponse, PodSandbox, RegisterPluginRequest, SynchronizeRequest,
    SynchronizeResponse,
};
use crate::proto::ttrpc::{Request, Response, Status};

pub const DEFAULT_SOCKET: &str = "/var/run/nri/nri.sock";
pub const DEFAULT_INDEX: u8 = 10;
/// The bit of that event in a subscription.
const CREATE_CONTAINER: i32 = 1 << 3;

#[derive(Debug, Clone)]
pub struct NriPlugin {
    pub socket: PathBuf,
    /// Where to look for the socket first.
    pub host: Option<Host>,
    pub name: String,
    /// Its place among the engine's plugins, below 100.
    pub index: u8,
    /// Through it, containers that lack their GPUs are restarted. Otherwise they are only logged.
    pub cri: Option<Cri>,
}

impl NriPlugin {
    /// Serves one connection, and returns why it ended. Once the engine sends containers, `report`
    /// is told whether it will apply the devices that we add.
    pub async fn serve(&self, rules: impl Fn() -> Rules, report: impl Fn(Result<()>)) -> Problem {
        let Err(error) = self.exchange(rules, report).await;
        let remedy = "start the engine with NRI on; containerd 1.7 needs disable = false under \
                      [plugins.\"io.containerd.nri.v1.nri\"]";
        let problem = match error.kind() {
            io::ErrorKind::UnexpectedEof => Problem::new("the engine has hung up", remedy),
            _ => Problem::io(&error, remedy),
        };
        problem.within(self.socket.display())
    }

    async fn exchange(
        &self,
        rules: impl Fn() -> Rules,
        report: impl Fn(Result<()>),
    ) -> io::Result<Infallible> {
        let socket = self.host.as_ref().map(|host| host.socket(&self.socket));
        let mut stream = UnixStream::connect(socket.as_ref().unwrap_or(&self.socket)).await?;
        let registration = RegisterPluginRequest {
            plugin_name: self.name.clone(),
            plugin_idx: format!("{:02}", self.index),
        };
        let request = Request {
            service: "nri.pkg.api.v1alpha1.Runtime".to_owned(),
            method: "RegisterPlugin".to_owned(),
            payload: registration.encode_to_vec(),
        };
        let request = Packet::new(wire::RUNTIME, 1, wire::REQUEST, &request);
        stream.write_all(&request.frames()?).await?;
        let (mut reader, mut session) = (Reader::default(), Session::default());
        loop {
            let packet = reader.next(&mut stream).await?;
            match (packet.connection, packet.kind) {
                (wire::PLUGIN, wire::REQUEST) => {
                    let response = session.answer(&Request::decode(&*packet.body)?, &rules())?;
                    let response =
                        Packet::new(wire::PLUGIN, packet.call, wire::RESPONSE, &response);
                    stream.write_all(&response.frames()?).await?;
                }
                (wire::RUNTIME, wire::RESPONSE) => {
                    let status = Response::decode(&*packet.body)?.status.unwrap_or_default();
                    if status.code != 0 {
                        let cause = format!("the engine refuses the plugin: {}", status.message);
                        return Err(io::Error::other(cause));
                    }
                }
                _ => {}
            }
            if session.is_synchronized {
                let works = session.engine.check_cdi_from_nri();
                let SynchronizeRequest {
                    pods, containers, ..
                } = std::mem::take(&mut session.existing);
                if works.is_ok() {
                    // The engine tells its plugins of a stop, so this loop must not wait for one.
                    for container in missed::find(&pods, &containers, &rules()) {
                        tokio::spawn(missed::restart(container, self.cri.clone()));
                    }
                }
                report(works);
            }
        }
    }
}

#[derive(Default)]
struct Session {
    engine: Engine,
    /// The engine sends new containers only after it has listed the existing ones.
    is_synchronized: bool,
    /// What it has listed so far.
    existing: SynchronizeRequest,
}

impl Session {
    /// A request that cannot be decoded ends the connection, since an error in the response would
    /// fail the container.
    fn answer(&mut self, request: &Request, rules: &Rules) -> io::Result<Response> {
        let payload = &*request.payload;
        let mut status = Status::default();
        let payload = match request.method.as_str() {
            "Configure" => {
                let request = ConfigureRequest::decode(payload)?;
                self.engine.name = request.runtime_name;
                self.engine.version = request.runtime_version;
                let events = CREATE_CONTAINER;
                ConfigureResponse { events }.encode_to_vec()
            }
            "Synchronize" => {
                // A merge adds to the lists.
                self.existing.more = false;
                self.existing.merge(payload)?;
                let more = self.existing.more;
                self.is_synchronized = !more;
                SynchronizeResponse { more }.encode_to_vec()
            }
            "CreateContainer" => match self.adjust(Message::decode(payload)?, rules) {
                Ok(response) => response.encode_to_vec(),
                Err(problem) => {
                    status.code = tonic::Code::Unknown.into();
                    status.message = problem.to_string();
                    Vec::new()
                }
            },
            // For every other method, an empty response means that we want no change.
            _ => Vec::new(),
        };
        let status = Some(status);
        Ok(Response { status, payload })
    }

    fn adjust(
        &self,
        request: CreateContainerRequest,
        rules: &Rules,
    ) -> Result<CreateContainerResponse> {
        let pod = request.pod.unwrap_or_default();
        let name = request.container.unwrap_or_default().name;
        let who = describe(&pod, &name);
        let devices = rules.devices(&pod, &name).unwrap_or_else(|why| {
            tracing::warn!("{who} gets no annotated device: {why}");
            Vec::new()
        });
        if !devices.is_empty() {
            self.engine.check_cdi_from_nri()?;
            tracing::info!("{who} gets {devices:?}");
        }
        let named = |name: &str| CdiDevice { name: name.into() };
        let cdi_devices = devices.into_iter().map(named).collect();
        Ok(CreateContainerResponse {
            adjust: Some(ContainerAdjustment { cdi_devices }),
        })
    }
}

fn describe(pod: &PodSandbox, container: &str) -> String {
    format!(
        "container {container} of pod {}/{}",
        pod.namespace, pod.name
    )
}
