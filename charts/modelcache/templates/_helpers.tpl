{{- define "modelcache.name" -}}
{{- $name := contains "modelcache" .Release.Name | ternary .Release.Name (print .Release.Name "-modelcache") -}}
{{- $name | trunc 48 | trimSuffix "-" -}}
{{- end }}

{{/* Takes (list $ component). No version: a label that changed would replace the pods. */}}
{{- define "modelcache.labels" -}}
app.kubernetes.io/name: modelcache
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ component); names an object in the release's namespace. */}}
{{- define "modelcache.metadata" -}}
name: {{ include "modelcache.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "modelcache.labels" . | nindent 2 }}
{{- end }}

{{- define "modelcache.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
image: {{ printf "%s:%v" .Values.image.repository (kindIs "string" $tag | ternary $tag (int64 $tag)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "modelcache.everyPod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ expressions): the nodes that a DaemonSet runs on, and how. */}}
{{- define "modelcache.nodePod" -}}
{{- $values := (first .).Values -}}
{{ include "modelcache.everyPod" (first .) }}
hostPID: {{ $values.hostPID }}
priorityClassName: {{ quote $values.priorityClassName }}
tolerations: {{ toJson $values.tolerations }}
nodeSelector: {{ toJson $values.nodeSelector }}
{{- with concat (last .) $values.nodeExpressions }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: {{- toYaml . | nindent 12 }}
{{- end }}
{{- end }}

{{/* Takes a user id. */}}
{{- define "modelcache.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ int . }}
  runAsGroup: {{ int . }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes (list memory cpu). */}}
{{- define "modelcache.resources" -}}
resources:
  requests: {memory: {{ first . }}, cpu: {{ last . }}}
  limits: {memory: {{ first . }}}
{{- end }}

{{/* The mount point's parent: a dead mount as a volume's source would block every restart. */}}
{{- define "modelcache.nodeVolumes" -}}
- name: mount-parent
  hostPath: {path: {{ dir .Values.mountpoint | quote }}, type: DirectoryOrCreate}
- name: run
  hostPath: {path: {{ quote .Values.runDir }}, type: DirectoryOrCreate}
{{- end }}

{{- define "modelcache.seeMount" -}}
- name: mount-parent
  mountPath: {{ dir .Values.mountpoint | quote }}
  readOnly: true
  mountPropagation: HostToContainer
{{- end }}

{{- define "modelcache.podIP" -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- end }}

{{- define "modelcache.workerAccount" -}}
{{- $account := .Values.credentials.serviceAccount -}}
{{- $account.name | default ($account.create | ternary (print (include "modelcache.name" .) "-worker") "default") -}}
{{- end }}
