{{- if .Values.networkPolicy.enabled }}
{{- $namespace := include "runsNamespace" . -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-runs
  namespace: {{ $namespace }}
  labels: {{- include "labels" . | nindent 4 }}
spec:
  podSelector: {}
  # With no rule for ingress, there is none.
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
          podSelector:
            matchLabels: {{- include "labels" . | nindent 14 }}
      ports: [{port: 8081}]
    # A cluster's name server may be a pod with any labels, a cache on the node, or its cloud's at a link-local address.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: openshift-dns}
      ports: [{port: 5353, protocol: UDP}, {port: 5353, protocol: TCP}]
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: {{ toJson .Values.networkPolicy.closedRanges }}}
    {{- with .Values.networkPolicy.runsMayReach }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ $namespace }}}
      ports: [{port: 8081}]
    - from:
        - namespaceSelector:
            matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ $namespace }}]}]
        {{- with .Values.networkPolicy.apiCallers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports: [{port: 8080}, {port: 9090}]
{{- end }}
