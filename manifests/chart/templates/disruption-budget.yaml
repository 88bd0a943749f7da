{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "webhook-tap.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "webhook-tap.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "webhook-tap.selector" . | nindent 6 }}
{{- end }}
