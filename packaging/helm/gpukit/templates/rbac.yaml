{{- with include "gpukit.api" . | fromYaml -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpukit.metadata" $ | nindent 2 }}
---
# A role cannot name the agent's own Node, so the admission policy does that.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpukit.clusterMetadata" $ | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- if .events }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
  {{- if include "gpukit.clusterHasDra" $ }}
  # Also while DRA is off, since an agent must then take its slices back and see its claims end.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, delete]}
  {{- end }}
  {{- if include "gpukit.dra" $ }}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [create, update]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpukit.clusterMetadata" $ | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "gpukit.clusterName" $ | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "gpukit.name" $ | quote }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
