apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "labels" . | nindent 4 }}
spec:
  selector: {{- include "labels" . | nindent 4 }}
  ports:
    - {name: api, port: 8080}
    {{- if .Values.metrics }}
    - {name: metrics, port: 9090}
    {{- end }}
---
# Runs' pods dial this by its address, which outlasts the server's pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-link
  labels: {{- include "labels" . | nindent 4 }}
spec:
  selector: {{- include "labels" . | nindent 4 }}
  ipFamilies: [IPv4]
  # Workers must reach a server that is starting or stopping.
  publishNotReadyAddresses: true
  ports:
    - {name: link, port: 8081}
