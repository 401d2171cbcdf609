image:
  # The name that `cargo xtask image` gives. Change it if you push the image to a registry.
  repository: localhost/gpukit
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:0123…. It outranks the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
nameOverride: ""
fullnameOverride: ""

# The device plugin's config file, in NVIDIA's format. A change reaches the agents without a restart.
config:
  version: v1
  flags:
    migStrategy: none
    plugin:
      # envvar and volume-mounts work only where gpukit's runtime is installed.
      deviceListStrategy: cdi-cri
      deviceIDStrategy: uuid
      passDeviceSpecs: true
# Other configs, by name. A node's label nvidia.com/device-plugin.config chooses one. Each takes the
# `flags` that it does not set from `config`, and may have a `dra` of its own.
configs: {}

dra:
  # Offers GPUs to ResourceClaims instead of as nvidia.com/gpu. It needs Kubernetes 1.34 and `api`.
  enabled: false
  # all, a count, or a list of indices and UUIDs. The device plugin keeps the other GPUs.
  devices: all
  # Makes gpu.nvidia.com and mig.nvidia.com. Switch it off while another release has them.
  deviceClasses: true

mig:
  # Gives each node the MIG layout that its label nvidia.com/mig.config names, such as all-1g.10gb.
  # A node without the label is left alone. It needs `api`, and a migStrategy other than none.
  enabled: false
  # More layouts for the label to name, as under `mig-configs` in mig-parted's file.
  configs: {}
  # Lets the agent reset an idle A100 or A30, whose MIG mode changes only with a reset or a reboot.
  resets: false

api:
  # Without it the agent gets no token and no role, and the rest of this section has no effect.
  enabled: true
  # The labels of gpu-feature-discovery, such as nvidia.com/gpu.product.
  labels: true
  # The node condition GPUHealthy.
  condition: true
  # Events on the node and on a faulty GPU's pods.
  events: true
  # Controllers delete nodes on these two, and only a fatal fault sets them. The first is the type
  # of a second condition, such as AcceleratedHardwareReady. The taint is nvidia.com/gpu.unhealthy.
  fatalCondition: ""
  fatalTaint: false
  # Confines each agent to its own Node. It needs Kubernetes 1.30, and on 1.29 the agent uses the
  # API only if this is false.
  admissionPolicy: true
  # `helm uninstall` runs a Job that takes back the labels, conditions and taints.
  cleanup: true

runtimeClass:
  # For pods that say `runtimeClassName: nvidia`. GPUs reach them by CDI, like any other pod.
  create: false
  name: nvidia
  # The engine's ordinary handler. CRI-O's may be crun.
  handler: runc

nri:
  # Lets pods ask for devices by annotation, unknown to the scheduler. It is meant for monitoring.
  enabled: false
  # Annotations count in these namespaces only. "*" lets any pod take any GPU.
  namespaces: []
  # On the host. Empty means /var/run/nri/nri.sock.
  socket: ""

health:
  # How long a transient fault must stay away before it clears. Empty means 5m.
  quietPeriod: ""
  # How often the sensors are read. Empty means 15s.
  probeInterval: ""
  # XIDs that never make a GPU unhealthy.
  ignoredXids: []
  # A node with fewer GPUs than this has a fatal fault. 0 expects no number.
  expectedGpus: 0
  # Runs `gpukit test` once after each boot, before any GPU is offered. CUDA needs more than
  # resources.limits allows, so the agent then has none.
  testAtBoot: false

metrics:
  # Serves /metrics on the pod's address, without authentication.
  enabled: false
  # Use "[::]" in an IPv6 cluster.
  address: 0.0.0.0
  port: 9400
  # These have an effect only with `enabled`. The second and the third need the Prometheus Operator,
  # and `labels` are those by which it, or Grafana's sidecar, selects objects.
  service: {enabled: true, annotations: {}}
  podMonitor: {enabled: false, interval: 30s, labels: {}}
  rules: {enabled: false, labels: {}}
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

# Paths on the host. The first three are searched for when empty.
driverRoot: ""
criSocket: ""
# The kubelet's --root-dir. DRA needs it unless it is /var/lib/kubelet.
kubeletDir: ""
# The kubelet has its device plugins' sockets here whatever its --root-dir, also on k0s and k3s.
devicePluginDir: /var/lib/kubelet/device-plugins
# Where the agent keeps the CDI hook. It must be writable, and not mounted noexec.
hookFolder: /opt/gpukit/hook

resources:
  # An upgrade runs two agents on a node for a moment. With requests, the scheduler would evict a
  # workload from a full node to make room for the second.
  requests:
    cpu: "0"
    memory: "0"
  limits:
    cpu: "1"
    memory: 256Mi

# Runs the agent on every Linux node, whatever `affinity` says. Without a GPU it is idle and Ready.
allNodes: false
# Otherwise it runs on nodes that have one of these labels.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
        # Node Feature Discovery
        - matchExpressions: [{key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}]
        - matchExpressions: [{key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}]
        - matchExpressions: [{key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}]
        # GKE, where its own device plugin is switched off
        - matchExpressions:
            - {key: cloud.google.com/gke-accelerator, operator: Exists}
            - {key: gke-no-default-nvidia-gpu-device-plugin, operator: In, values: ["true"]}
        # EKS and Karpenter
        - matchExpressions: [{key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}]
        - matchExpressions: [{key: eks.amazonaws.com/instance-gpu-manufacturer, operator: In, values: [nvidia]}]
        - matchExpressions: [{key: k8s.amazonaws.com/accelerator, operator: Exists}]
        # AKS
        - matchExpressions: [{key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}]
        - matchExpressions: [{key: karpenter.azure.com/sku-gpu-manufacturer, operator: In, values: [nvidia]}]
        # OKE
        - matchExpressions: [{key: nvidia.com/gpu, operator: In, values: ["true"]}]
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  - {key: CriticalAddonsOnly, operator: Exists}
priorityClassName: system-node-critical
# How many nodes an upgrade works on at once. Each gets its new agent before it loses the old one.
maxUnavailable: 10%
# Replaces that strategy. Without maxSurge, the kubelet rejects GPU pods between the two agents.
updateStrategy: {}
# More variables for the agent, as in a container's `env`.
env: []
podAnnotations: {}
podLabels: {}
