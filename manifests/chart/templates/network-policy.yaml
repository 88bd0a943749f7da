{{- /* Whoever reaches the proxy reaches the webhook, so its pods admit only those whom the webhook's admit. */}}
{{- $values := .Values.networkPolicy | default dict }}
{{- if ne (toString $values.enabled) "false" }}
{{- $callers := dict "from" $values.from }}
{{- if not $callers.from }}
  {{- $callers = include "webhook-tap.webhookCallers" . | fromJson }}
{{- end }}
{{- if $callers.from }}
{{- if .Values.hostNetwork }}
  {{- fail "no NetworkPolicy applies to pods with hostNetwork, so whoever reaches their nodes could call the webhook; guard the port by a firewall, and set networkPolicy.enabled=false" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "webhook-tap.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "webhook-tap.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "webhook-tap.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # The names cover old pods while a change of `ports` rolls out. Not every network plugin resolves them.
    - from: {{- toYaml $callers.from | nindent 8 }}
      ports: [{port: {{ .Values.ports.https }}}, {port: https}]
    - ports: [{port: {{ .Values.ports.admin }}}, {port: admin}]
{{- end }}
{{- end }}
