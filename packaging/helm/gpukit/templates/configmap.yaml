{{- include "gpukit.validate" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpukit.metadata" . | nindent 2 }}
data:
  device-plugin.yaml: |
    {{- include "gpukit.config" (list . .Values.config) | nindent 4 }}
  mig.yaml: |
    {{- dict "version" "v1" "mig-configs" (dig "mig" "configs" dict .Values.AsMap) | toYaml | nindent 4 }}
  driver.toml: |
    [nvidia-container-cli]
    {{- with .Values.driverRoot }}
    root = {{ quote . }}
    {{- end }}
{{- with .Values.configs }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpukit.metadataWith" (list $ "-configs" dict) | nindent 2 }}
data:
  {{- range $name, $config := . }}
  {{ quote $name }}: |
    {{- include "gpukit.config" (list $ $config) | nindent 4 }}
  {{- end }}
{{- end }}
