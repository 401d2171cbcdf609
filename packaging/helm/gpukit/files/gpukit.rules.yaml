# Example alerts for the metrics of `gpukit agent`. They expect a scrape job named gpukit.
groups:
  - name: gpukit
    rules:
      - alert: GpuUnhealthy
        expr: gpukit_device_health{state="unhealthy"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.instance }} is unhealthy"
          description: "`gpukit health` on the node gives the reason and the remedy."

      - alert: GpuDegraded
        expr: gpukit_device_health{state="degraded"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.instance }} stays degraded"
          description: "`gpukit health` on the node gives the reason and the remedy."

      # A missing GPU is unhealthy. This also covers one that was cleared, or given to another driver.
      # It goes by the node's name, since a pod's address changes when the node reboots.
      - alert: GpuMissing
        expr: max by (node) (gpukit_node_gpus) < max by (node) (max_over_time(gpukit_node_gpus[1d]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} has fewer GPUs than in the last day"
          description: "Compare `gpukit info` with `lspci -d 10de:`."

      # Long enough for a driver container to build and load its modules.
      - alert: GpuDriverDown
        expr: gpukit_driver_up == 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has no working NVIDIA driver"
          description: "`gpukit doctor` on the node says why."

      - alert: GpuHealthIncomplete
        expr: gpukit_health_warnings > 0 or time() - gpukit_last_probe_timestamp_seconds > 600
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Faults on {{ $labels.instance }} may go unseen"
          description: "`gpukit health` on the node says what cannot be watched."

      - alert: GpukitServiceDown
        expr: gpukit_service_up == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The service {{ $labels.service }} on {{ $labels.node }} is not serving"
          description: "`gpukit raw --uri /readyz` on the node gives the reason and the remedy."

      - alert: GpukitAgentDown
        expr: up{job="gpukit"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The gpukit agent on {{ $labels.instance }} does not answer"
          description: "Read its log."
