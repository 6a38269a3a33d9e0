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
