# promtool test rules gpukit.rules.test.yaml
rule_files: [gpukit.rules.yaml]
tests:
  - interval: 1m
    input_series:
      # A sound node, whose agent gets another address and on which a short degradation passes.
      - { series: 'up{job="gpukit", instance="sound"}', values: 1x60 }
      - { series: 'gpukit_driver_up{instance="sound"}', values: 1x30 0x5 1x25 }
      - { series: 'gpukit_health_warnings{instance="sound"}', values: 0x60 }
      - { series: 'gpukit_last_probe_timestamp_seconds{instance="sound"}', values: 0+60x60 }
      - { series: 'gpukit_node_gpus{instance="old", node="sound"}', values: 8x10 stale }
      - { series: 'gpukit_node_gpus{instance="sound", node="sound"}', values: _x12 8x48 }
      - { series: 'gpukit_service_up{instance="sound"}', values: 0x5 1x55 }
      # A node that has left the cluster.
      - { series: 'gpukit_node_gpus{instance="gone", node="gone"}', values: 8x10 stale }
      - { series: 'gpukit_device_health{instance="sound", state="unhealthy"}', values: 0x60 }
      - { series: 'gpukit_device_health{instance="sound", state="degraded"}', values: 0x50 1x10 }

      - { series: 'up{job="gpukit", instance="broken"}', values: 0x60 }
      - { series: 'gpukit_driver_up{instance="broken"}', values: 0x60 }
      - { series: 'gpukit_health_warnings{instance="broken"}', values: 1x60 }
      - { series: 'gpukit_last_probe_timestamp_seconds{instance="stale"}', values: 0x60 }
      # It comes back from a reboot with another address, and without a GPU.
      - { series: 'gpukit_node_gpus{instance="earlier", node="broken"}', values: 8x10 stale }
      - { series: 'gpukit_node_gpus{instance="broken", node="broken"}', values: _x20 7x40 }
      - { series: 'gpukit_service_up{instance="broken"}', values: 0x60 }
      - { series: 'gpukit_device_health{instance="broken", state="unhealthy"}', values: 1x60 }
      - { series: 'gpukit_device_health{instance="broken", state="degraded"}', values: 1x60 }
    promql_expr_test:
      - expr: count by (alertname, instance, node) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples:
          - { labels: '{alertname="GpuUnhealthy", instance="broken"}', value: 1 }
          - { labels: '{alertname="GpuDegraded", instance="broken"}', value: 1 }
          - { labels: '{alertname="GpuMissing", node="broken"}', value: 1 }
          - { labels: '{alertname="GpukitServiceDown", instance="broken"}', value: 1 }
          - { labels: '{alertname="GpuDriverDown", instance="broken"}', value: 1 }
          - { labels: '{alertname="GpuHealthIncomplete", instance="broken"}', value: 1 }
          - { labels: '{alertname="GpuHealthIncomplete", instance="stale"}', value: 1 }
          - { labels: '{alertname="GpukitAgentDown", instance="broken"}', value: 1 }
      - expr: max_over_time(ALERTS{alertstate="firing", instance="sound"}[1h]) or max_over_time(ALERTS{node=~"sound|gone"}[1h])
        eval_time: 55m
        exp_samples: []
