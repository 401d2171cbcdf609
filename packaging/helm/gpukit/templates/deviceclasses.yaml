{{- if and (include "gpukit.dra" .) (dig "dra" "deviceClasses" true .Values.AsMap) }}
{{- range $type := list "gpu" "mig" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $type }}.nvidia.com
  labels:
    {{- include "gpukit.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ $type }}'
  {{- if eq $type "gpu" }}
  # The API server drops this unless the gate DRAExtendedResource is on.
  extendedResourceName: nvidia.com/gpu
  {{- end }}
{{- end }}
{{- end }}
