{{- with .Values.metrics }}
{{- if .enabled }}
{{- if dig "service" "enabled" true . }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpukit.metadataWith" (list $ "-metrics" dict) | nindent 2 }}
  annotations: {{ dig "service" "annotations" dict . | toJson }}
spec:
  # Each agent has its own metrics, and those of one that is not ready matter most.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "gpukit.selector" $ | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .port }}, targetPort: metrics}
{{- end }}
{{- if dig "podMonitor" "enabled" false . }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gpukit.metadataWith" (list $ "" .podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpukit.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .podMonitor.interval | default "30s" }}
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: gpukit}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # In gpukit's series these name a GPU's holder. The agent's own would pass for one.
        - {action: labeldrop, regex: pod|namespace|container}
{{- end }}
{{- if dig "rules" "enabled" false . }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpukit.metadataWith" (list $ "" .rules.labels) | nindent 2 }}
spec:
  {{- $.Files.Get "files/gpukit.rules.yaml" | nindent 2 }}
{{- end }}
{{- if dig "dashboard" "enabled" false . }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpukit.metadataWith" (list $ "-dashboard" (.dashboard.labels | default (dict "grafana_dashboard" "1"))) | nindent 2 }}
data:
  gpukit.json: |
    {{- $.Files.Get "files/gpukit.json" | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
