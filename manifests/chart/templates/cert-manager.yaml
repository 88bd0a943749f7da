{{- if .Values.tls.certManager.enabled }}
{{- $name := include "webhook-tap.name" . }}
{{- $issuer := .Values.tls.certManager.issuerRef }}
{{- if not $issuer }}
{{- $issuer = dict "kind" "Issuer" "name" (print $name "-ca") }}
# A CA of its own, so that renewing the serving certificate leaves caBundle as it is.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ include "webhook-tap.name" . }}-self-signed
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "webhook-tap.labels" . | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ include "webhook-tap.name" . }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "webhook-tap.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: webhook-tap CA
  duration: 87600h
  secretName: {{ $name }}-ca
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: {{ $name }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ include "webhook-tap.name" . }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "webhook-tap.labels" . | nindent 4 }}
spec:
  ca:
    secretName: {{ $name }}-ca
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ include "webhook-tap.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "webhook-tap.labels" . | nindent 4 }}
spec:
  dnsNames:
    - {{ include "webhook-tap.host" . }}
  usages: [digital signature, server auth]
  secretName: {{ include "webhook-tap.tlsSecret" . }}
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {{- toYaml $issuer | nindent 4 }}
{{- end }}
