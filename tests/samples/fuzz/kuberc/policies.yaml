apiVersion: kubectl.config.k8s.io/v1beta1
kind: Preference
credentialPluginPolicy: Allowlist
credentialPluginAllowlist:
  - name: other
  - command: plugin
---
credentialPluginPolicy: Allowlist
credentialPluginAllowlist: [{command: other}]
---
credentialPluginPolicy: DenyAll
---
credentialPluginPolicy: AllowAll
