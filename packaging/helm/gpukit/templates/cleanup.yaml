{{- if (include "gpukit.api" . | fromYaml).cleanup -}}
{{- $name := printf "%s-cleanup" (include "gpukit.name" . | trunc 55 | trimSuffix "-") -}}
{{- $role := printf "%s.cleanup" (include "gpukit.clusterName" .) -}}
{{- /* These objects exist only while `helm uninstall` runs, after the agents have lost their rights. */ -}}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ quote $name }}, namespace: {{ quote .Release.Namespace }}, annotations: {{ toJson $hook }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ quote $role }}, annotations: {{ toJson $hook }}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ quote $role }}, annotations: {{ toJson $hook }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: {{ quote $name }}, namespace: {{ quote .Release.Namespace }}, annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}}
spec:
  backoffLimit: 3
  template:
    spec:
      serviceAccountName: {{ quote $name }}
      restartPolicy: OnFailure
      nodeSelector: {kubernetes.io/os: linux}
      # The image may be only on the nodes that have run an agent.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, preference: {matchExpressions: [{key: nvidia.com/gpu.product, operator: Exists}]}}
            {{- range dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" list (.Values.affinity | default dict) }}
            - {weight: 100, preference: {{ toJson . }}}
            {{- end }}
      tolerations:
        {{- include "gpukit.tolerations" . | nindent 8 }}
      imagePullSecrets: {{ .Values.imagePullSecrets | default list | toJson }}
      containers:
        - name: cleanup
          {{- include "gpukit.image" . | nindent 10 }}
          command: [gpukit, clean-nodes, {{ print "--release=" (include "gpukit.release" .) | quote }}]
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
