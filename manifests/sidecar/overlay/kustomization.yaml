# The webhook of ../base with the proxy beside it. Only the Deployment changes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: sidecar.yaml
images:
  # No image is published: build one with scripts/build-image, and name it here.
  - name: webhook-tap
    newName: registry.example.com/webhook-tap
    newTag: 0.1.0
