apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "modelcache.metadata" (list $ "keeper") | nindent 2 }}
spec:
  # The mount lives while either of a node's two pods does. Rolling both at once could drop it.
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels:
      {{- include "modelcache.labels" (list $ "keeper") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "modelcache.labels" (list $ "keeper") | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: keeper
    spec:
      {{- include "modelcache.nodePod" (list $ list) | nindent 6 }}
      {{- if .Values.startupTaint.enabled }}
      serviceAccountName: {{ include "modelcache.name" . }}-untaint
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.keeper.lingerSeconds 15 }}
      containers:
        - name: keeper
          {{- include "modelcache.image" . | nindent 10 }}
          command: [modelcache]
          args:
            - keeper
            - {{ quote .Values.mountpoint }}
            - {{ print "--run-dir=" .Values.runDir | quote }}
            - --worker-user={{ int .Values.worker.uid }}
            - --read-timeout={{ .Values.readTimeout }}
            - --linger={{ int .Values.keeper.lingerSeconds }}
          securityContext:
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
          {{- include "modelcache.resources" (list .Values.keeper.memory "5m") | nindent 10 }}
          volumeMounts:
            - name: mount-parent
              mountPath: {{ dir .Values.mountpoint | quote }}
              mountPropagation: Bidirectional
            - name: run
              mountPath: {{ quote .Values.runDir }}
        {{- if .Values.startupTaint.enabled }}
        # Here and not beside the worker, so that the process that talks to the origin has no token.
        - name: untaint
          {{- include "modelcache.image" . | nindent 10 }}
          command: [modelcache]
          args:
            - untaint
            - {{ quote .Values.mountpoint }}
            - --node=$(NODE_NAME)
            - --taint={{ .Values.startupTaint.key }}
            - --service-account-dir=/var/run/secrets/kubernetes.io/serviceaccount
            - --stay
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          {{- /* Not the worker's id, which with hostPID could read the token through /proc. */}}
          {{- include "modelcache.unprivileged" (add1 .Values.worker.uid) | nindent 10 }}
          {{- include "modelcache.resources" (list .Values.startupTaint.memory "5m") | nindent 10 }}
          volumeMounts:
            {{- include "modelcache.seeMount" . | nindent 12 }}
            - name: token
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
        {{- end }}
      volumes:
        {{- include "modelcache.nodeVolumes" . | nindent 8 }}
        {{- if .Values.startupTaint.enabled }}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
