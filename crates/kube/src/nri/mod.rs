//! The NRI plugin, which adds to a container the CDI devices that its pod's annotations name.
//!
//! The engine waits for our answer to each container, so answering touches neither the disk nor
//! the driver. It hangs up on a plugin that is slow, and carries on without it.

mod api;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use gpukit_linux::host::Host;
use gpukit_model::cdi::MANAGEMENT_KIND;
use gpukit_model::{Problem, Result, comma_list};
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::watch;

use self::api::{Configure, CreateContainer, Pod, Request, Response, Status};
use self::wire::{Packet, Reader};
use crate::api::CdiDevice;
use crate::engine::Engine;
use crate::{Log, grpc, host};

pub const DEFAULT_SOCKET: &str = "/var/run/nri/nri.sock";
pub const DEFAULT_INDEX: u8 = 10;
const ANNOTATION: &str = "nvidia.cdi.k8s.io";
const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct Options {
    pub socket: PathBuf,
    /// Where to look for the socket first.
    pub host: Option<Host>,
    pub name: String,
    /// Its place among the engine's plugins, below 100.
    pub index: u8,
    pub log: Log,
}

/// Whose annotations count. In either list, `*` stands for every namespace.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Rules {
    /// Only pods here get `management.nvidia.com/gpu`.
    pub management_namespaces: Vec<String>,
    /// Only pods here, or in the namespaces above, get anything.
    pub namespaces: Vec<String>,
}

impl Rules {
    /// The error is for the log: the container starts all the same, without the devices.
    fn devices<'a>(&self, pod: &'a Pod, container: &str) -> Result<Vec<&'a str>, &'static str> {
        let keys = [
            format!("{ANNOTATION}/container.{container}"),
            format!("{ANNOTATION}/pod"),
            ANNOTATION.to_owned(),
        ];
        let value = keys.iter().find_map(|key| pod.annotations.get(key));
        // The engine fails a container if a plugin names one device twice.
        let mut seen = HashSet::new();
        let names: Vec<_> = value
            .into_iter()
            .flat_map(|value| comma_list(value))
            .filter(|name| seen.insert(*name))
            .collect();
        let is_in = |list: &[String]| {
            list.iter()
                .any(|name| name == "*" || *name == pod.namespace)
        };
        if names.is_empty() || is_in(&self.management_namespaces) {
            Ok(names)
        } else if names.iter().any(|name| name.contains(MANAGEMENT_KIND)) {
            Err("its namespace may not have management devices")
        } else if !is_in(&self.namespaces) {
            Err(
                "its namespace may not ask for devices by annotation; to allow it, add it to the \
                 NRI plugin's allowed namespaces",
            )
        } else {
            Ok(names)
        }
    }
}

/// Serves, and connects again, until the future is dropped. `report` is told when it can serve and
/// why it cannot.
pub async fn run(
    options: Options,
    rules: watch::Receiver<Rules>,
    report: impl Fn(Option<&Problem>),
) -> Result<()> {
    let mut last = None;
    let mut tell = |problem: Option<Problem>| {
        if last.as_ref() != Some(&problem) {
            match &problem {
                Some(problem) => {
                    (options.log.warn)(&format_args!("the NRI plugin is not serving: {problem}"))
                }
                None => (options.log.note)(&format_args!(
                    "the NRI plugin is serving on {}",
                    options.socket.display()
                )),
            }
            report(last.insert(problem).as_ref());
        }
    };
    loop {
        let mut session = Session {
            options: &options,
            rules: &rules,
            obstacle: None,
            is_ready: false,
        };
        let Err(error) = session.serve(&mut tell).await;
        let cause = match error.kind() {
            io::ErrorKind::UnexpectedEof => "the engine has hung up".to_owned(),
            _ => error.to_string(),
        };
        let remedy = "start the engine with NRI on; containerd 1.7 needs disable = false under \
                      [plugins.\"io.containerd.nri.v1.nri\"]";
        tell(Some(
            Problem::new(cause, remedy).within(options.socket.display()),
        ));
        tokio::time::sleep(RETRY).await;
    }
}

struct Session<'a> {
    options: &'a Options,
    rules: &'a watch::Receiver<Rules>,
    /// Why the engine would drop the devices that we add.
    obstacle: Option<Problem>,
    /// The engine sends containers only once it has told us of all that it has.
    is_ready: bool,
}

impl Session<'_> {
    async fn serve(
        &mut self,
        tell: &mut impl FnMut(Option<Problem>),
    ) -> io::Result<std::convert::Infallible> {
        let mut stream = UnixStream::connect(host::socket(
            self.options.host.as_ref(),
            &self.options.socket,
        ))
        .await?;
        let registration = api::Registration {
            name: self.options.name.clone(),
            index: format!("{:02}", self.options.index),
        };
        let request = Request {
            service: api::RUNTIME_SERVICE.to_owned(),
            method: "RegisterPlugin".to_owned(),
            payload: registration.encode_to_vec(),
        };
        stream
            .write_all(&Packet::new(wire::RUNTIME, 1, wire::REQUEST, &request).frames()?)
            .await?;
        let mut reader = Reader::default();
        loop {
            let packet = reader.next(&mut stream).await?;
            match (packet.connection, packet.kind) {
                (wire::PLUGIN, wire::REQUEST) => {
                    let response = self.answer(&Request::decode(&*packet.body)?)?;
                    let response =
                        Packet::new(wire::PLUGIN, packet.call, wire::RESPONSE, &response);
                    stream.write_all(&response.frames()?).await?;
                }
                (wire::RUNTIME, wire::RESPONSE) => {
                    let status = Response::decode(&*packet.body)?.status.unwrap_or_default();
                    if status.code != 0 {
                        return Err(io::Error::other(format!(
                            "the engine refuses the plugin: {}",
                            status.message
                        )));
                    }
                }
                _ => {}
            }
            if self.is_ready {
                tell(self.obstacle.clone());
            }
        }
    }

    /// An error in a response would fail the container, so what we cannot read ends the connection.
    fn answer(&mut self, request: &Request) -> io::Result<Response> {
        let payload = &*request.payload;
        let payload = match request.method.as_str() {
            "Configure" => {
                let Configure {
                    runtime_name: name,
                    runtime_version: version,
                } = Configure::decode(payload)?;
                self.obstacle = Engine {
                    name,
                    version,
                    ..Engine::default()
                }
                .ignores_cdi_from_nri();
                api::Subscription {
                    events: api::CREATE_CONTAINER,
                }
                .encode_to_vec()
            }
            "Synchronize" => {
                let more = api::Synchronize::decode(payload)?.more;
                self.is_ready = !more;
                api::Synchronized { more }.encode_to_vec()
            }
            "CreateContainer" => match self.adjust(CreateContainer::decode(payload)?) {
                Ok(created) => created.encode_to_vec(),
                Err(problem) => {
                    let status = Status {
                        code: grpc::UNKNOWN.into(),
                        message: problem.to_string(),
                    };
                    return Ok(Response {
                        status: Some(status),
                        payload: Vec::new(),
                    });
                }
            },
            // For every other method, an empty answer means that we want no change.
            _ => Vec::new(),
        };
        Ok(Response {
            status: Some(Status::default()),
            payload,
        })
    }

    fn adjust(&self, request: CreateContainer) -> Result<api::Created> {
        let (pod, container) = (
            request.pod.unwrap_or_default(),
            request.container.unwrap_or_default().name,
        );
        let who = format!(
            "container {container} of pod {}/{}",
            pod.namespace, pod.name
        );
        let names = self
            .rules
            .borrow()
            .devices(&pod, &container)
            .unwrap_or_else(|why| {
                (self.options.log.warn)(&format_args!("{who} gets no annotated device: {why}"));
                Vec::new()
            });
        if !names.is_empty() {
            self.obstacle.clone().map_or(Ok(()), Err)?;
            (self.options.log.note)(&format_args!("{who} gets {names:?}"));
        }
        let cdi_devices = names
            .into_iter()
            .map(|name| CdiDevice {
                name: name.to_owned(),
            })
            .collect();
        Ok(api::Created {
            adjustment: Some(api::Adjustment { cdi_devices }),
        })
    }
}
