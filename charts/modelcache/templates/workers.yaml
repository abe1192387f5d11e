{{- $values := .Values }}
{{- $counts := without (keys $values.tiers) "other" | sortAlpha }}
{{- $shared := or $values.sharedVolume.claimName $values.sharedVolume.nfs }}
{{- $originIsDirectory := hasPrefix "/" $values.origin }}
{{- range $tier, $memory := $values.tiers }}
{{- $nodes := list (dict "key" $values.gpuCountLabel "operator" "In" "values" (list $tier)) }}
{{- if eq $tier "other" }}
{{- /* NotIn also matches a node that lacks the label. */}}
{{- $nodes = empty $counts | ternary list (list (dict "key" $values.gpuCountLabel "operator" "NotIn" "values" $counts)) }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "modelcache.name" $ }}-worker-{{ $tier }}{{ if ne $tier "other" }}gpu{{ end }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "modelcache.labels" (list $ "worker") | nindent 4 }}
spec:
  updateStrategy:
    type: RollingUpdate
    # A surge pod would not fit beside a job that is sized to the node.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $values.worker.maxUnavailable }}}
  selector:
    matchLabels:
      {{- include "modelcache.labels" (list $ "worker") | nindent 6 }}
      modelcache/tier: {{ quote $tier }}
  template:
    metadata:
      labels:
        {{- include "modelcache.labels" (list $ "worker") | nindent 8 }}
        modelcache/tier: {{ quote $tier }}
        {{- with $values.worker.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ toJson $values.worker.podAnnotations }}
    spec:
      {{- include "modelcache.nodePod" (list $ $nodes) | nindent 6 }}
      serviceAccountName: {{ include "modelcache.workerAccount" $ | quote }}
      terminationGracePeriodSeconds: 10
      securityContext:
        supplementalGroups: {{ toJson $values.worker.supplementalGroups }}
      initContainers:
        # The kubelet makes a hostPath for root, and fsGroup does not apply to one.
        - name: own-cache
          {{- include "modelcache.image" $ | nindent 10 }}
          command: [chown]
          args: ["{{ int $values.worker.uid }}:{{ int $values.worker.uid }}", {{ quote $values.cache.hostPath }}]
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
            seccompProfile: {type: RuntimeDefault}
          {{- include "modelcache.resources" (list "32Mi" "5m") | nindent 10 }}
          volumeMounts:
            - name: cache
              mountPath: {{ quote $values.cache.hostPath }}
      containers:
        - name: worker
          {{- include "modelcache.image" $ | nindent 10 }}
          command: [modelcache]
          args: [serve]
          # Variables and not flags, so that `kubectl exec ... modelcache status` has them too.
          env:
            {{- include "modelcache.podIP" $ | nindent 12 }}
            {{- $settings := dict
              "ORIGIN" $values.origin
              "ENDPOINT_URL" $values.endpointUrl
              "MOUNTPOINT" $values.mountpoint
              "RUN_DIR" $values.runDir
              "CACHE_DIR" (print $values.cache.hostPath "/cas")
              "STATE_DIR" (print $values.cache.hostPath "/state")
              "CACHE_SIZE" $values.cache.size
              "EVICTION" $values.cache.eviction
              "VOLUME" (empty $shared | ternary "" "/shared")
              "PIN" (join "," $values.pins)
              "READ_TIMEOUT" $values.readTimeout
              "GPUS" (eq $tier "other" | ternary "" $tier)
              "MEMORY_CAP" $memory
              "METRICS_ADDRESS" (printf "[$(POD_IP)]:%d" (int $values.worker.port))
            }}
            {{- range $name, $value := $settings }}
            {{- if $value }}
            - {name: MODELCACHE_{{ $name }}, value: {{ quote $value }}}
            {{- end }}
            {{- end }}
            {{- with $values.worker.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with $values.credentials.secretName }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: metrics, containerPort: {{ int $values.worker.port }}}
          {{- range $probe, $path := dict "startup" "/healthz" "liveness" "/healthz" "readiness" "/readyz" }}
          {{- with get $values.worker.probes $probe }}
          {{ $probe }}Probe:
            httpGet: {path: {{ $path }}, port: metrics}
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- end }}
          {{- include "modelcache.unprivileged" $values.worker.uid | nindent 10 }}
          resources:
            requests: {memory: {{ $memory }}, cpu: {{ quote $values.worker.cpu.request }}}
            limits:
              memory: {{ $memory }}
              {{- with $values.worker.cpu.limit }}
              cpu: {{ quote . }}
              {{- end }}
          volumeMounts:
            {{- include "modelcache.seeMount" $ | nindent 12 }}
            - {name: run, mountPath: {{ quote $values.runDir }}}
            - {name: cache, mountPath: {{ quote $values.cache.hostPath }}}
            {{- if $shared }}
            - {name: shared, mountPath: /shared}
            {{- end }}
            {{- if $originIsDirectory }}
            - {name: origin, mountPath: {{ quote $values.origin }}, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
      volumes:
        {{- include "modelcache.nodeVolumes" $ | nindent 8 }}
        - name: cache
          hostPath: {path: {{ quote $values.cache.hostPath }}, type: DirectoryOrCreate}
        {{- with $values.sharedVolume.claimName }}
        - name: shared
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- with $values.sharedVolume.nfs }}
        - name: shared
          nfs: {{ toJson . }}
        {{- end }}
        {{- if $originIsDirectory }}
        - name: origin
          {{- $values.originVolume | default (dict "hostPath" (dict "path" $values.origin "type" "Directory")) | toYaml | nindent 10 }}
        {{- end }}
{{- end }}
{{- if $values.credentials.serviceAccount.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "modelcache.workerAccount" $ | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "modelcache.labels" (list $ "worker") | nindent 4 }}
  annotations: {{ toJson $values.credentials.serviceAccount.annotations }}
{{- end }}
