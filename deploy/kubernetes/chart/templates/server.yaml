apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "labels" . | nindent 4 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "labels" . | nindent 4 }}
data: {{- include "files" . | nindent 2 }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.storage.size }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "labels" . | nindent 4 }}
spec:
  # A storage has one server. Runs work on while it is replaced.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "labels" . | nindent 8 }}
      annotations:
        # The server reads them only at its start.
        checksum/files: {{ include "files" . | sha256sum }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      # For the link's address.
      enableServiceLinks: true
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        {{- /* OpenShift assigns these, and refuses any others. */}}
        {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        {{- end }}
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: {{ required "name the server's image, as in --set image=REGISTRY/zeroshot-target:VERSION" .Values.image | quote }}
          args:
            - serve
            - --listen={{ ternary "0.0.0.0" "127.0.0.1" .Values.hosted }}:8080
            - --placement=kubernetes
            - --worker-image={{ .Values.image }}
            - --link-listen=0.0.0.0:8081
            - --link-address=$({{ .Release.Name | upper | replace "-" "_" }}_LINK_SERVICE_HOST):8081
            - --pod-namespace={{ include "runsNamespace" . }}
            - --pod-template=/etc/zeroshot/pod-template.yaml
            - --max-runs={{ .Values.maxRuns }}
            {{- if .Values.hosted }}
            - --hosted
            {{- end }}
            {{- with .Values.publicOrigin }}
            - --public-origin={{ . }}
            {{- end }}
            {{- with .Values.runImage }}
            - --run-image={{ . }}
            {{- end }}
            {{- range $size, $limits := .Values.sizes }}
            - --sizes={{ $size }}={{ $limits }}
            {{- end }}
            {{- if .Values.caFile }}
            - --ca-file=/etc/zeroshot/ca.pem
            {{- end }}
            {{- if .Values.metrics }}
            - --metrics-listen=0.0.0.0:9090
            {{- end }}
          # Variables, so that commands under `kubectl exec` have them too.
          env:
            - name: HOME
              value: /tmp
            # A subfolder, since the server sets its storage's mode, and the volume's top belongs to root.
            - name: ZEROSHOT_TARGET_STORAGE
              value: /var/lib/zeroshot/storage
            {{- if .Values.database.secret }}
            - name: ZEROSHOT_TARGET_DATABASE
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.database.secret }}, key: {{ quote .Values.database.key }}}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: api, containerPort: 8080}
            - {name: link, containerPort: 8081}
            {{- if .Values.metrics }}
            - {name: metrics, containerPort: 9090}
            {{- end }}
          startupProbe:
            {{- include "health" . | nindent 12 }}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            {{- include "health" . | nindent 12 }}
          livenessProbe:
            {{- include "health" . | nindent 12 }}
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: storage, mountPath: /var/lib/zeroshot}
            - {name: tmp, mountPath: /tmp}
            - {name: files, mountPath: /etc/zeroshot}
            {{- if .Values.secretFiles }}
            - {name: secrets, mountPath: /etc/zeroshot-secrets}
            {{- end }}
      volumes:
        - {name: storage, persistentVolumeClaim: {claimName: {{ .Release.Name }}}}
        - {name: tmp, emptyDir: {}}
        - {name: files, configMap: {name: {{ .Release.Name }}}}
        {{- with .Values.secretFiles }}
        - {name: secrets, secret: {secretName: {{ quote . }}}}
        {{- end }}
