image:
  # The name that `cargo xtask image` gives. Change it if you push the image to a registry.
  repository: localhost/gpukit
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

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

metrics:
  # Serves /metrics on the pod's address, without authentication, and gives the pod hostPID.
  enabled: false
  # Use "[::]" in an IPv6 cluster.
  address: 0.0.0.0
  port: 9400

# Paths on the host. The first two are searched for when empty.
driverRoot: ""
criSocket: ""
# Where the agent keeps the CDI hook. It must be writable, and not mounted noexec.
hookFolder: /opt/gpukit/hook

resources:
  requests:
    cpu: 10m
    memory: 32Mi
  limits:
    cpu: "1"
    memory: 256Mi

# On a node without a GPU the agent never becomes ready, and would hold up upgrades. So it runs on
# nodes that have one of these labels. Node Feature Discovery sets all but the first.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
        - matchExpressions: [{key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}]
        - matchExpressions: [{key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}]
        - matchExpressions: [{key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}]
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  - {key: CriticalAddonsOnly, operator: Exists}
priorityClassName: system-node-critical
# How many nodes an upgrade may leave without an agent at once.
maxUnavailable: 10%
podAnnotations: {}
podLabels: {}
