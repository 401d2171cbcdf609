{{- include "gpukit.validate" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpukit.metadata" . | nindent 2 }}
data:
  device-plugin.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
  driver.toml: |
    [nvidia-container-cli]
    {{- with .Values.driverRoot }}
    root = {{ quote . }}
    {{- end }}
