{{- $api := include "gpukit.api" . | fromYaml -}}
{{- $mig := .Values.mig | default dict -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpukit.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpukit.selector" . | nindent 6 }}
  updateStrategy:
    {{- with .Values.updateStrategy }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      # The new agent stands by, and the old one hands the GPUs over as it stops.
      maxSurge: {{ .Values.maxUnavailable }}
      maxUnavailable: 0
    {{- end }}
  template:
    metadata:
      labels:
        {{- merge (include "gpukit.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- if $api }}
      serviceAccountName: {{ include "gpukit.name" . | quote }}
      # The API server fills each of the two from the other. If Helm knew only one, it could never
      # remove it, and a rollback would leave the pods with an account that is gone.
      serviceAccount: {{ include "gpukit.name" . | quote }}
      {{- end }}
      automountServiceAccountToken: {{ not (empty $api) }}
      enableServiceLinks: false
      # NVML shows the processes on a GPU only to a caller in their PID namespace, and an MPS daemon
      # can outlive this pod only there.
      hostPID: true
      {{- $scheduling := pick .Values "priorityClassName" "imagePullSecrets" "nodeSelector" "affinity" | deepCopy }}
      {{- if .Values.allNodes }}
      {{- $_ := unset $scheduling "affinity" }}
      {{- $_ = set $scheduling "nodeSelector" (merge (dict "kubernetes.io/os" "linux") ($scheduling.nodeSelector | default dict)) }}
      {{- end }}
      {{- range $key, $value := $scheduling }}
      {{- with $value }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      tolerations:
        {{- include "gpukit.tolerations" . | nindent 8 }}
      containers:
        - name: agent
          {{- include "gpukit.image" . | nindent 10 }}
          command: [gpukit, agent]
          args:
            - --device-plugin-config=/config/device-plugin.yaml
            - {{ printf "--install-hook=%s/nvidia-cdi-hook" (clean .Values.hookFolder) | quote }}
            - --hand-over
            {{- if .Values.allNodes }}
            - --idle-without-gpu
            {{- end }}
            {{- with $api }}
            - --node-name=$(NODE_NAME)
            - {{ print "--release=" (include "gpukit.release" $) | quote }}
            {{- range $key, $flag := dict "labels" "node-labels" "condition" "node-condition" "events" "node-events" "fatalTaint" "fatal-taint" }}
            {{- if get $api $key }}
            - --{{ $flag }}
            {{- end }}
            {{- end }}
            {{- with .fatalCondition }}
            - --fatal-condition={{ . }}
            {{- end }}
            {{- end }}
            {{- if .Values.configs }}
            - --device-plugin-configs=/configs
            {{- end }}
            {{- if $mig.enabled }}
            - --mig-label
            - --mig-configs=/config/mig.yaml
            {{- end }}
            {{- if $mig.resets }}
            - --mig-resets
            {{- end }}
            {{- with .Values.criSocket }}
            - {{ printf "--cri-socket=%s" . | quote }}
            {{- end }}
            {{- if .Values.nri.enabled }}
            - --nri
            - --nri-allowed-namespaces={{ join "," .Values.nri.namespaces }}
            {{- with .Values.nri.socket }}
            - {{ printf "--nri-socket=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- with .Values.health.quietPeriod }}
            - --health-quiet-period={{ . }}
            {{- end }}
            {{- with .Values.health.expectedGpus }}
            - --expected-gpus={{ . }}
            {{- end }}
            {{- if .Values.health.testAtBoot }}
            - --test-at-boot
            {{- end }}
            {{- with .Values.health.probeInterval }}
            - --health-probe-interval={{ . }}
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --metrics-address={{ .Values.metrics.address }}:{{ .Values.metrics.port }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NVIDIA_CTK_CONFIG_FILE_PATH, value: /config/driver.toml}
            {{- with .Values.health.ignoredXids }}
            - {name: DP_DISABLE_HEALTHCHECKS, value: {{ join "," . | quote }}}
            {{- end }}
            {{- with .Values.kubeletDir }}
            - {name: GPUKIT_KUBELET_DIR, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # A command's output lands in the pod's events, so `kubectl describe` says why it is not
          # ready. Neither probe fails for a faulty GPU.
          readinessProbe:
            exec:
              command: [gpukit, raw, --uri, /readyz]
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [gpukit, raw, --uri, /healthz]
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            {{- omit (.Values.resources | default dict) (.Values.health.testAtBoot | default false | ternary "limits" "") | toYaml | nindent 12 }}
          securityContext:
            # NVML opens the GPUs' device nodes, and Kubernetes has no narrower way to allow that
            # before a device plugin runs.
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # Mount propagation makes a driver container's root visible if it is mounted later.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            # Also while DRA is off, as claims that it has prepared may have yet to end.
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: hook, mountPath: {{ clean .Values.hookFolder | quote }}}
            - {name: health, mountPath: /var/lib/gpukit/health}
            - {name: mig, mountPath: /var/lib/gpukit/mig}
            - {name: config, mountPath: /config, readOnly: true}
            {{- if .Values.configs }}
            - {name: configs, mountPath: /configs, readOnly: true}
            {{- end }}
            - {name: run, mountPath: /run/gpukit}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: device-plugins
          hostPath: {path: {{ .Values.devicePluginDir | default "/var/lib/kubelet/device-plugins" | quote }}, type: Directory}
        - name: registry
          hostPath: {path: {{ printf "%s/plugins_registry" (.Values.kubeletDir | default "/var/lib/kubelet") | clean | quote }}, type: DirectoryOrCreate}
        - name: cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
        - name: hook
          hostPath: {path: {{ clean .Values.hookFolder | quote }}, type: DirectoryOrCreate}
        - name: health
          hostPath: {path: /var/lib/gpukit/health, type: DirectoryOrCreate}
        - name: mig
          hostPath: {path: /var/lib/gpukit/mig, type: DirectoryOrCreate}
        - name: config
          configMap: {name: {{ include "gpukit.name" . | quote }}}
        {{- if .Values.configs }}
        - name: configs
          configMap: {name: {{ print (include "gpukit.name" .) "-configs" | quote }}}
        {{- end }}
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
