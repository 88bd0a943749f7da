current-context: a
contexts:
- {name: a, context: {cluster: a, user: a, namespace: b}}
clusters:
- name: a
  cluster:
    server: https://me:$@127.0.0.1:6443/k8s
    certificate-authority: ../ca.crt
    proxy-url: socks5://127.0.0.1:1
    extensions: [{name: client.authentication.k8s.io/exec, extension: {a: 1}}]
users:
- name: a
  user: &user
    token: $
    tokenFile: token
    client-key-data: "$"
    exec: {command: ./plugin, args: [$, null], env: [{name: A, value: $}]}
- {name: b, user: *user}
