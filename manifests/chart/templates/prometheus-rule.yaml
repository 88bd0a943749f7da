{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "webhook-tap.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge dict (.Values.prometheusRule.labels | default dict) (include "webhook-tap.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
