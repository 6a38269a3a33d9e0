{{- define "runsNamespace" -}}
{{- $name := .Values.runs.namespace | default (printf "%s-runs" .Release.Name) -}}
{{- if eq $name .Release.Namespace }}{{ fail "runs.namespace must differ from the release's namespace" }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "files" -}}
pod-template.yaml: {{ toYaml .Values.runs.podTemplate | quote }}
ca.pem: {{ .Values.caFile | quote }}
{{- end }}

{{- define "health" -}}
timeoutSeconds: 5
{{- if .Values.hosted }}
# The server refuses a host that it does not know, as the pod's address is.
httpGet: {path: /healthz, port: api, httpHeaders: [{name: Host, value: localhost}]}
{{- else }}
exec: {command: [curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8080/healthz"]}
{{- end }}
{{- end }}
