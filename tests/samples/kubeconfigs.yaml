# Rows for tests/it/real/kubeconfigs.rs. Each runs in a folder of its own, with KUBECONFIG=config.
#
#   cluster, user   replace the fields of the entries `main` in $USUAL, a kubeconfig that works
#   files           are written to the folder; `config` is $USUAL unless it is among them
#   saved_as        windows (a BOM and CRLF) or utf-16
#   env, flags      go to both programs
#   seen            who the apiserver must see [default: admin]
#   error           both must fail, and we must say this
#   kubectl         its result, where ours differs on purpose (docs/reference/cluster.md)

# Finding and merging files
- {case: the usual file}
- {case: the file in the home folder, files: {.kube/config: $USUAL}, env: {KUBECONFIG: ""}}
- {case: missing and empty names in the list, env: {KUBECONFIG: ":absent::config:config:"}}
- {case: only missing files, env: {KUBECONFIG: "absent:gone"}, error: absent does not exist}
- {case: a folder in the list, env: {KUBECONFIG: "config:."}, error: directory}
- {case: the flag wins over the list, flags: --kubeconfig config, env: {KUBECONFIG: broken}, files: {broken: "a: ["}}
- {case: a missing file in the flag, flags: --kubeconfig absent, error: absent does not exist}
- {case: a broken second file, env: {KUBECONFIG: "config:broken"}, files: {broken: "a: ["}, error: broken is not a valid}
- {case: empty files, env: {KUBECONFIG: "a:b:c:config"}, files: {a: "", b: "# nothing\n", c: "{}"}}
- {case: only an empty file, files: {config: ""}, error: no current context}
- case: an empty current context and null lists first
  env: {KUBECONFIG: "first:config"}
  files: {first: "apiVersion: v1\nkind: Config\ncurrent-context: \"\"\nclusters: null\nusers:\ncontexts: []\npreferences: {}\n"}
- {case: the first current context wins, env: {KUBECONFIG: "first:config"}, files: {first: "current-context: robot"}, seen: robot}
- case: the first user of a name wins whole
  env: {KUBECONFIG: "first:config"}
  files: {first: "users: [{name: main, user: {token: $ROBOT}}]"}
  user: "token: '$ADMIN', as: someone"
  seen: robot
- {case: an empty kind and version, env: {KUBECONFIG: "first:config"}, files: {first: "kind: ''\napiVersion: ''"}}
- case: paths start at their own file
  env: {KUBECONFIG: "a/clusters:b/users:config"}
  files:
    a/clusters: "clusters: [{name: main, cluster: {server: '$SERVER', certificate-authority: ca}}]"
    a/ca: link to $KEYS/ca.crt
    b/users: "users: [{name: main, user: {tokenFile: absent/../../c/token}}]"
    c/token: "$ROBOT\n"
  seen: robot

# How a file is written
- {case: a BOM and CRLF, saved_as: windows}
- {case: UTF-16, saved_as: utf-16}
- case: JSON with tabs, escapes and a repeated key
  files:
    config: "{\n\t\"current-context\": \"x\",\n\t\"current-context\":\"\\u0061\",\n\t\"contexts\": [{\"name\": \"a\", \"context\": {\"cluster\": \"a\", \"user\": \"a\"}}],\n\t\"clusters\": [{\"name\": \"a\", \"cluster\": {\"server\": \"$SERVER\", \"certificate-authority-data\": \"$CA_DATA\"}}],\n\t\"users\": [{\"name\": \"a\", \"user\": {\"token\": \"$ADMIN\"}}]\n}\n"
- {case: a repeated key, files: {config: "$USUALcurrent-context: robot\n"}, seen: robot}
- {case: a repeated token, user: "token: '$ADMIN', token: $ROBOT", seen: robot}
- {case: two files joined with cat, files: {config: "$USUAL$USUAL"}}
- {case: a broken second document, files: {config: "---\n$USUAL---\n- [a\n"}}
- {case: a merge key, user: "<<: {token: $ROBOT}", seen: robot}
- {case: unknown fields, files: {config: "$USUALnovel: [1]\n"}, user: "token: '$ADMIN', Token: 3, novel: {a: b}"}
- case: extensions
  files: {config: "$USUALextensions: [{name: a}]\npreferences: {colors: yes, extensions: [{extension: 1}]}\n"}
  user: "token: '$ADMIN', extensions: [{name: a, extension: null}, {extension: {b: [1]}}]"
- case: empty and null fields
  cluster: "server: '$SERVER', certificate-authority-data: $CA_DATA, certificate-authority: '', tls-server-name: '', proxy-url: '', insecure-skip-tls-verify: null"
  user: "token: '$ADMIN', tokenFile: '', client-certificate: '', client-key-data: '', as: '', as-groups: [], as-user-extra: {}, username: '', exec: null, auth-provider: null"
- case: unused entries that are incomplete
  env: {KUBECONFIG: "config:rest"}
  files: {rest: "contexts: [{name: a, context: {user: b}}, {name: b}, null]\nclusters: [{name: a, cluster: {certificate-authority: absent}}]\nusers: [{user: null}]"}
- {case: a YAML fault beside a token, user: "token: '$ADMIN' stray", error: at line 11}
- {case: a token of the wrong type, user: "token: ['$ADMIN']", error: as its token}

# Contexts
- {case: a current context that is gone, files: {config: "$USUALcurrent-context: gone\n"}, error: 'no context "gone"'}
- {case: the flag replaces one that is gone, files: {config: "$USUALcurrent-context: gone\n"}, flags: --context robot, seen: robot}
- {case: no current context, files: {config: "$USUALcurrent-context: ''\n"}, error: give --context}
- {case: a cluster and a user with no context, files: {config: "$USUALcurrent-context: ''\n"}, flags: --cluster main --user robot, seen: robot}
- {case: a context whose cluster is gone, files: {config: "$USUALclusters: []\n"}, error: 'no cluster "main"'}
- {case: a cluster with no server, cluster: "certificate-authority-data: $CA_DATA", error: no server for the cluster}
- {case: an unknown context, flags: --context absent, error: check --context}
- {case: an unknown cluster, flags: --cluster absent, error: check --cluster}
- {case: an unknown user, flags: --user absent, error: check --user}
- {case: another cluster, flags: --context down --cluster main}
- {case: another user, flags: --user robot, seen: robot}
- {case: empty flags, flags: --kubeconfig= --context= --cluster= --user= --server= --token= --as= --namespace=}
- {case: the last of a flag wins, flags: --context down --context robot -n a -n b, seen: robot}
- {case: a timeout in seconds, flags: --request-timeout 30}
- {case: no timeout, flags: --request-timeout 0}
- {case: a timeout with a fraction, flags: --request-timeout 1m0.5s}
- {case: a timeout that is too short, flags: --request-timeout 1ns, error: did not answer in time}

# Servers
- {case: base64 over lines, cluster: 'server: "$SERVER", certificate-authority-data: "$CA_WRAPPED\r\n"'}
- {case: a bundle with text in it, cluster: "server: '$SERVER/', certificate-authority: $KEYS/bundle.crt"}
- {case: the wrong CA, cluster: "server: '$SERVER', certificate-authority: $KEYS/clients.crt", error: cannot reach}
- {case: a CA that is missing, cluster: "server: '$SERVER', certificate-authority: absent", error: cannot read the CA}
- {case: a CA that is not base64, cluster: "server: '$SERVER', certificate-authority-data: DATA+OMITTED!", error: not base64}
- {case: no CA, cluster: "server: '$SERVER'", error: cannot reach}
- {case: the system's CAs, cluster: "server: '$SERVER'", env: {SSL_CERT_FILE: $KEYS/ca.crt}}
- {case: no verification, cluster: "server: '$SERVER', insecure-skip-tls-verify: yes"}
- {case: a server name, cluster: "server: '$SERVER', tls-server-name: localhost, certificate-authority: $KEYS/clients.crt"}
- {case: a wrong server name, cluster: "server: '$SERVER', tls-server-name: other, certificate-authority-data: $CA_DATA", error: cannot reach}
- {case: the flag drops the server name, cluster: "server: 'https://$CLOSED', tls-server-name: other, certificate-authority-data: $CA_DATA", flags: -s $SERVER}
- {case: a scheme in capitals, cluster: "server: 'HTTPS://127.0.0.1:$PORT', certificate-authority-data: $CA_DATA"}
- {case: a password in the URL displaces the token, flags: "--server https://a:$ROBOT@127.0.0.1:$PORT", error: permission denied}
- {case: no scheme is plain HTTP, cluster: "server: '127.0.0.1:$PORT', certificate-authority-data: $CA_DATA", error: HTTP}
- {case: a path and no credential over plain HTTP, flags: "--server http://$PLAIN/k8s --user robot"}
- {case: no plugin over plain HTTP, flags: "--server http://$PLAIN/k8s/", user: "exec: {apiVersion: client.authentication.k8s.io/v1beta1, command: absent}"}
- {case: no file at all, flags: --server $SERVER --token $ROBOT, env: {KUBECONFIG: absent, SSL_CERT_FILE: $KEYS/ca.crt}, seen: robot}

# Proxies. $TUNNEL is up and $CLOSED is down. 0.0.0.0 is this machine, but not loopback to Go.
- {case: proxy-url, cluster: "server: 'https://$CLOSED', certificate-authority-data: $CA_DATA, proxy-url: 'http://a:b@$TUNNEL'"}
- {case: loopback is never proxied, env: {HTTPS_PROXY: "http://$CLOSED"}}
- {case: proxy-url ignores NO_PROXY, cluster: "server: '$SERVER', certificate-authority-data: $CA_DATA, proxy-url: 'http://$CLOSED'", env: {NO_PROXY: "*", HTTPS_PROXY: "http://$CLOSED"}, error: cannot reach}
- {case: proxy-url of an unknown kind, cluster: "server: '$SERVER', certificate-authority-data: $CA_DATA, proxy-url: 'ftp://$CLOSED'", error: proxy-url}
- case: HTTPS_PROXY
  cluster: &afar "server: 'https://0.0.0.0:$PORT', tls-server-name: 127.0.0.1, certificate-authority-data: $CA_DATA"
  env: {HTTPS_PROXY: "", https_proxy: $CLOSED}
  error: cannot reach
- {case: other proxies, cluster: *afar, env: {HTTP_PROXY: $CLOSED, ALL_PROXY: "socks5://$CLOSED"}}
- {case: NO_PROXY for all, cluster: *afar, env: {HTTPS_PROXY: $CLOSED, NO_PROXY: "a, *"}}
- {case: NO_PROXY with a port, cluster: *afar, env: {HTTPS_PROXY: $CLOSED, no_proxy: "<local>,,0.0.0.0:$PORT"}}
- {case: NO_PROXY with another port, cluster: *afar, env: {HTTPS_PROXY: $CLOSED, NO_PROXY: "0.0.0.0:1"}, error: cannot reach}
- {case: NO_PROXY with a range, cluster: *afar, env: {HTTPS_PROXY: $CLOSED, NO_PROXY: "::1,0.0.0.0/8"}}

# Credentials
- {case: a token file wins over a token, user: "token: '$ADMIN', tokenFile: token", files: {token: " $ROBOT\r\n"}, seen: robot}
- {case: a token beside a missing file, user: "token: '$ADMIN', tokenFile: absent"}
- {case: a token beside an empty file, user: "token: '$ADMIN', tokenFile: token", files: {token: ""}}
- {case: a missing token file, user: "tokenFile: absent", error: cannot read}
- {case: a wrong token, flags: --token x$ROBOT, error: log in again}
- {case: the token flag, flags: --token $ROBOT, seen: robot}
- {case: version 1 and SEC1, user: &ec "client-certificate: $KEYS/ec.crt, client-key: $KEYS/ec.key", seen: ec}
- {case: PKCS1, user: "client-certificate: $KEYS/rsa.crt, client-key: $KEYS/rsa.key", seen: rsa}
- {case: P-521, user: "client-certificate: $KEYS/p521.crt, client-key: $KEYS/p521.key", seen: p521}
- {case: PKCS8 and Ed25519, user: "client-certificate: $KEYS/ed25519.crt, client-key: $KEYS/ed25519.key", seen: ed25519}
- {case: a certificate and key in one file, user: "client-certificate: $KEYS/both.pem, client-key: $KEYS/both.pem", seen: ec}
- {case: a certificate over lines, user: 'client-certificate-data: "$CERT_WRAPPED", client-key-data: "$KEY_WRAPPED"', seen: ec}
- {case: a certificate with no verification, user: *ec, cluster: "server: '$SERVER', insecure-skip-tls-verify: true", seen: ec}
- {case: the apiserver prefers a certificate to the token flag, user: *ec, flags: --token $ROBOT, seen: ec}
- {case: another's key, user: "client-certificate: $KEYS/ec.crt, client-key: $KEYS/rsa.key", error: does not match}
- {case: a certificate with no key, user: "client-certificate: $KEYS/ec.crt", error: not both}
- {case: a key with no certificate, user: "token: '$ADMIN', client-key: absent"}
- case: a plugin with an empty variable
  user: &plugin "exec: {apiVersion: client.authentication.k8s.io/v1beta1, command: sh, args: [plugin], env: [{name: EMPTY, value: ''}], provideClusterInfo: null}"
  files:
    plugin: |
      set -u; echo "$EMPTY"
      echo '{"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential", "status": {"token": "$ROBOT"}}'
  seen: robot
- case: a plugin that fails after its credential
  user: *plugin
  files: {plugin: "echo '{\"status\": {\"token\": \"$ROBOT\"}}'; exit 3"}
  error: "exit status: 3"
- {case: the token flag in place of a plugin, user: *plugin, flags: --token $ROBOT, seen: robot}
- case: a certificate in place of a plugin
  user: "client-certificate: $KEYS/ec.crt, client-key: $KEYS/ec.key, exec: {apiVersion: client.authentication.k8s.io/v1beta1, command: absent}"
  seen: ec

# Impersonation
- case: in the file
  user: &other "token: '$ADMIN', as: ann, as-groups: [a, b], as-uid: '7', as-user-extra: {example.com/why: [test]}"
  seen: 'admin as ann a b 7 {"example.com/why":["test"]}'
- {case: flags replace their own fields, user: *other, flags: --as bob --as-group c, seen: 'admin as bob c 7 {"example.com/why":["test"]}'}
- {case: by flags, flags: "--as zoë --as-group a,b --as-group c", seen: "admin as zoë a,b c"}
- {case: a group with no user, flags: --as-group a, error: give --as}
- {case: a number as a name, files: {config: "$USUAL", first: "current-context: 7\ncontexts: [{name: 7, context: {cluster: main, user: main}}]"}, env: {KUBECONFIG: "first:config"}, error: put it in quotes}

# Where we differ
- {case: the token flag wins over a token file, user: "tokenFile: token", files: {token: $ADMIN}, flags: --token $ROBOT, seen: robot, kubectl: admin}
- {case: a name twice, files: {config: "$USUALusers: [{name: main, user: {token: $ROBOT}}, {name: main}]\n"}, seen: robot, kubectl: fails}
- {case: a CA twice, cluster: "server: '$SERVER', certificate-authority-data: $CA_DATA, certificate-authority: absent", kubectl: fails}
- {case: a CA with no verification, cluster: "server: '$SERVER', certificate-authority-data: $CA_DATA, insecure-skip-tls-verify: true", kubectl: fails}
