{{- if .Values.webhook.enabled }}
{{- $webhook := .Values.webhook }}
{{- $name := print (include "modelcache.name" .) "-webhook" }}
{{- $tls := dict "ca.crt" (b64enc $webhook.tls.caBundle) }}
{{- if not $webhook.tls.secretName }}
{{- $tls = (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $tls }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $ca := genCA $name 3650 }}
{{- $leaf := genSignedCert $name nil (list $host) 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "modelcache.metadata" (list $ "webhook") | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $tls | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "modelcache.metadata" (list $ "webhook") | nindent 2 }}
spec:
  selector:
    {{- include "modelcache.labels" (list $ "webhook") | nindent 4 }}
  ports:
    - {name: https, port: {{ int $webhook.port }}, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "modelcache.metadata" (list $ "webhook") | nindent 2 }}
spec:
  replicas: {{ int $webhook.replicas }}
  selector:
    matchLabels:
      {{- include "modelcache.labels" (list $ "webhook") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "modelcache.labels" (list $ "webhook") | nindent 8 }}
      annotations:
        checksum/ca: {{ get $tls "ca.crt" | sha256sum | quote }}
    spec:
      {{- include "modelcache.everyPod" . | nindent 6 }}
      nodeSelector: {{ toJson $webhook.nodeSelector }}
      tolerations: {{ toJson $webhook.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "modelcache.labels" (list $ "webhook") | nindent 14 }}
      containers:
        - name: webhook
          {{- include "modelcache.image" . | nindent 10 }}
          command: [modelcache]
          args:
            - webhook
            - {{ quote .Values.mountpoint }}
            - "--listen=[$(POD_IP)]:{{ int $webhook.port }}"
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - {{ print "--cluster=" $webhook.cluster | quote }}
            - --claim={{ .Values.claims.name }}
            {{- range .Values.claims.namespaces }}
            - --claim-namespace={{ . }}
            {{- end }}
            - --markers={{ join "," $webhook.checkpointMarkers }}
          env:
            {{- include "modelcache.podIP" . | nindent 12 }}
          ports:
            - {name: https, containerPort: {{ int $webhook.port }}}
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          {{- include "modelcache.unprivileged" (add .Values.worker.uid 2) | nindent 10 }}
          {{- include "modelcache.resources" (list $webhook.memory "20m") | nindent 10 }}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ $webhook.tls.secretName | default $name | quote }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "modelcache.metadata" (list $ "webhook") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "modelcache.labels" (list $ "webhook") | nindent 6 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  # Webhooks run in the order of these names, and the markers must go before NvSnap acts on them.
  name: 00-{{ $name }}
  annotations: {{ toJson $webhook.annotations }}
webhooks:
  {{- /* The path tells the webhook whether hostPath is allowed, so it needs no access to the API. */}}
  {{- range $kind, $operator := dict "open" "NotIn" "confined" "In" }}
  - name: {{ $kind }}.{{ $name }}.{{ $.Release.Namespace }}.svc
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    reinvocationPolicy: IfNeeded
    timeoutSeconds: {{ int $webhook.timeoutSeconds }}
    clientConfig:
      {{- with get $tls "ca.crt" }}
      caBundle: {{ . }}
      {{- end }}
      service:
        name: {{ $name }}
        namespace: {{ quote $.Release.Namespace }}
        port: {{ int $webhook.port }}
        path: {{ and $webhook.hostPath (eq $kind "open") | ternary "/mutate" "/mutate/no-host-path" }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        - {key: pod-security.kubernetes.io/enforce, operator: {{ $operator }}, values: [baseline, restricted]}
    matchConditions:
      - name: asks-or-is-marked
        expression: >-
          {{ concat (list "modelcache/inject" "modelcache/checkpoint") $webhook.checkpointMarkers | toJson }}.exists(key,
            (has(object.metadata.annotations) && key in object.metadata.annotations)
            || (has(object.metadata.labels) && key in object.metadata.labels))
  {{- end }}
{{- end }}
