{{- range $namespace := .Values.claims.namespaces }}
{{- $volume := printf "%s-%s" (include "modelcache.name" $) $namespace }}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $volume }}
  labels:
    {{- include "modelcache.labels" (list $ "claim") | nindent 4 }}
spec:
  # Required, and meaningless here.
  capacity: {storage: 1Gi}
  accessModes: [ReadOnlyMany]
  persistentVolumeReclaimPolicy: Retain
  storageClassName: ""
  claimRef: {namespace: {{ quote $namespace }}, name: {{ quote $.Values.claims.name }}}
  hostPath: {path: {{ quote $.Values.mountpoint }}, type: Directory}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ quote $.Values.claims.name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "modelcache.labels" (list $ "claim") | nindent 4 }}
spec:
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  volumeName: {{ $volume }}
  resources:
    requests: {storage: 1Gi}
{{- end }}
