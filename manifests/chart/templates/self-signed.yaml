{{- if not (or .Values.tls.existingSecret .Values.tls.certManager.enabled) }}
{{- /* The CA is in the webhook's caBundle, so a new one at an upgrade would fail every call. */}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (include "webhook-tap.tlsSecret" .)).data }}
{{- if not $data }}
  {{- /* A cluster answers with a list even if it is empty. Helm needs this right for its own records. */}}
  {{- if not (lookup "v1" "Secret" .Release.Namespace "") }}
    {{- fail "`helm template`, Argo CD and a client-side dry run ask no cluster, so the chart would make a new CA each time, and the webhook's calls would fail. Set tls.existingSecret or tls.certManager.enabled=true" }}
  {{- end }}
  {{- $name := include "webhook-tap.name" . }}
  {{- $days := int .Values.tls.selfSigned.days }}
  {{- $ca := genCAWithKey "webhook-tap CA" $days (genPrivateKey "ecdsa") }}
  {{- $pair := genSignedCertWithKey $name nil (list (include "webhook-tap.host" .)) $days $ca (genPrivateKey "ecdsa") }}
  {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "webhook-tap.name" . }}-tls
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "webhook-tap.labels" . | nindent 4 }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
