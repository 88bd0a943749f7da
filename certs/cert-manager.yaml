# A serving certificate for the Service policy in the namespace policy, as in manifests/sidecar.
# It comes from a long-lived CA, so that renewing it leaves the webhook's caBundle as it is.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: policy-self-signed
  namespace: policy
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: policy-ca
  namespace: policy
spec:
  isCA: true
  commonName: policy CA
  duration: 87600h
  secretName: policy-ca
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: policy-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: policy-ca
  namespace: policy
spec:
  ca:
    secretName: policy-ca
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: policy
  namespace: policy
spec:
  # The apiserver checks exactly SERVICE.NAMESPACE.svc.
  dnsNames: [policy.policy.svc]
  usages: [digital signature, server auth]
  secretName: policy-tls
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {kind: Issuer, name: policy-ca}
