//! The gRPC service that the kubelet calls for one resource.

use gpukit_model::Problem;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Result, Status};

use super::offer::Offer;
use crate::proto::device_plugin::device_plugin_server::DevicePlugin;
use crate::proto::device_plugin::{
    AllocateRequest, AllocateResponse, DevicePluginOptions, Empty, ListAndWatchResponse,
    PreStartContainerRequest, PreStartContainerResponse, PreferredAllocationRequest,
    PreferredAllocationResponse,
};

pub(super) const OPTIONS: DevicePluginOptions = DevicePluginOptions {
    get_preferred_allocation_available: true,
};

pub(super) struct Server {
    pub(super) offer: watch::Sender<Offer>,
    /// It has one receiver for each `ListAndWatch` call under way.
    pub(super) list: watch::Sender<ListAndWatchResponse>,
    refuses_registration: bool,
}

impl Server {
    pub(super) fn new(offer: Offer) -> Self {
        Self {
            list: watch::Sender::new(offer.list()),
            offer: watch::Sender::new(offer),
            refuses_registration: false,
        }
    }

    /// One that fails the first call of a registration. See [`super::handover`].
    pub(super) fn refusing(&self) -> Self {
        Self {
            refuses_registration: true,
            ..Self::new(self.offer.borrow().clone())
        }
    }
}

#[tonic::async_trait]
impl DevicePlugin for Server {
    type ListAndWatchStream = BoxStream<ListAndWatchResponse>;

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>> {
        match self.refuses_registration {
            true => Err(Status::aborted(
                "this error is a normal step of gpukit's upgrade",
            )),
            false => Ok(OPTIONS.into()),
        }
    }

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>> {
        let lists = WatchStream::new(self.list.subscribe()).map(Ok);
        Ok(Response::new(Box::pin(lists)))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>> {
        respond(self.offer.borrow().prefer(request.get_ref()))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        respond(self.offer.borrow().allocate(request.get_ref()))
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>> {
        Ok(PreStartContainerResponse {}.into())
    }
}

fn respond<T>(answer: Result<T, Problem>) -> Result<Response<T>> {
    answer.map(Response::new).map_err(|problem| {
        tracing::warn!("refusing the kubelet's request: {problem}");
        Status::unknown(problem.to_string())
    })
}
