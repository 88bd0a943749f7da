# A small webhook, standing in for yours. It needs the Secret policy-tls: see certs/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: policy
resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - webhook.yaml
configMapGenerator:
  - name: policy
    files: [admission.rego, authz.rego]
