{{- with .Values.runtimeClass }}
{{- if .create -}}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ .name | default "nvidia" | quote }}
  labels:
    {{- include "gpukit.labels" $ | nindent 4 }}
handler: {{ .handler | default "runc" | quote }}
{{- end }}
{{- end }}
