{{/* Who may call the webhook, as its NetworkPolicies say. A template that answers yes or no prints "true" or nothing. */}}

{{/* Whether the labels meet the label selector. Takes a list of the selector and the labels. */}}
{{- define "webhook-tap.selects" -}}
{{- $selector := first . | default dict -}}
{{- $labels := last . | default dict -}}
{{- $meets := true -}}
{{- range $key, $value := $selector.matchLabels -}}
  {{- $meets = and $meets (hasKey $labels $key) (eq (get $labels $key) $value) -}}
{{- end -}}
{{- range $selector.matchExpressions -}}
  {{- $found := and (hasKey $labels .key) (or (not .values) (has (get $labels .key) .values)) -}}
  {{- $meets = and $meets (eq $found (has .operator (list "In" "Exists"))) -}}
{{- end -}}
{{- if $meets }}true{{ end -}}
{{- end }}

{{/* Whether an ingress rule admits a port of a pod. Takes a list of the rule, the pod and a Service's targetPort. */}}
{{- define "webhook-tap.admitsPort" -}}
{{- $rule := index . 0 -}}
{{- $target := toString (index . 2) -}}
{{- $number := atoi $target -}}
{{- $names := list -}}
{{- $spec := (index . 1).spec -}}
{{- range concat $spec.containers ($spec.initContainers | default list) -}}
  {{- range .ports -}}
    {{- if and .name (has $target (list .name (toString .containerPort))) -}}
      {{- $number = int .containerPort -}}
      {{- $names = append $names .name -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $admits := not $rule.ports -}}
{{- range $rule.ports -}}
  {{- if eq .protocol "TCP" -}}
    {{- if kindIs "string" .port -}}
      {{- $admits = or $admits (has .port $names) -}}
    {{- else -}}
      {{- $admits = or $admits (not .port) (and (ge $number (int .port)) (le $number (int (.endPort | default .port)))) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if $admits }}true{{ end -}}
{{- end }}

{{/* Whether a peer is there to admit the proxy's own pods. Takes a list of the peer and the chart's context. */}}
{{- define "webhook-tap.isOwnPeer" -}}
{{- $peer := first . -}}
{{- $root := last . -}}
{{- if $peer.podSelector -}}
  {{- $labels := merge (include "webhook-tap.labels" $root | fromYaml) ($root.Values.podLabels | default dict) -}}
  {{- include "webhook-tap.selects" (list $peer.podSelector $labels) -}}
{{- else if $peer.namespaceSelector -}}
  {{- include "webhook-tap.selects" (list $peer.namespaceSelector (dict "kubernetes.io/metadata.name" $root.Release.Namespace)) -}}
{{- end -}}
{{- end }}

{{- define "webhook-tap.cannotTellCallers" -}}
{{- fail (print "cannot tell who may call the webhook, since " . ". The proxy must not let in those whom a NetworkPolicy keeps out. Set networkPolicy.from to the peers that the apiserver's calls come from, or networkPolicy.enabled=false if anyone may call it") -}}
{{- end }}

{{/* The name, namespace and port of the Service in upstream.url, in JSON. It is empty for a host outside the cluster. */}}
{{- define "webhook-tap.upstreamService" -}}
{{- $url := urlParse .Values.upstream.url -}}
{{- $host := $url.hostname | lower | trimSuffix "." -}}
{{- if regexMatch `^[0-9.]+$|:|\.pod(\.|$)` $host -}}
  {{- include "webhook-tap.cannotTellCallers" "upstream.url names an address and no Service" -}}
{{- end -}}
{{- $name := regexFind `[^.]+\.[^.]+\.svc(\.|$)` $host | default (regexFind `^[^.]+(\.[^.]+)?$` $host) -}}
{{- $service := dict -}}
{{- if $name -}}
  {{- $parts := append (splitList "." $name) .Release.Namespace -}}
  {{- $port := regexFind `:[0-9]+$` $url.host | trimPrefix ":" | default (eq $url.scheme "https" | ternary "443" "80") -}}
  {{- $service = dict "name" (index $parts 0) "namespace" (index $parts 1) "port" $port -}}
{{- end -}}
{{- toJson $service -}}
{{- end }}

{{/* The peers that may call the webhook, in JSON under `from`. It is empty if anyone may. */}}
{{- define "webhook-tap.webhookCallers" -}}
{{- $upstream := include "webhook-tap.upstreamService" . | fromJson -}}
{{- $policies := list -}}
{{- if $upstream -}}
  {{- $found := lookup "networking.k8s.io/v1" "NetworkPolicy" $upstream.namespace "" -}}
  {{- if not $found -}}
    {{- include "webhook-tap.cannotTellCallers" "`helm template`, Argo CD and a client-side dry run ask no cluster" -}}
  {{- end -}}
  {{- if and (contains "/charts/" .Template.BasePath) (not (lookup "v1" "Service" $upstream.namespace $upstream.name)) -}}
    {{- include "webhook-tap.cannotTellCallers" "the parent chart has yet to install it" -}}
  {{- end -}}
  {{- range $found.items -}}
    {{- if has "Ingress" .spec.policyTypes }}{{ $policies = append $policies . }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- if $policies -}}
  {{- include "webhook-tap.admittedPeers" (dict "root" . "upstream" $upstream "policies" $policies) -}}
{{- else -}}
  {}
{{- end -}}
{{- end }}

{{/* The same, given the `upstream` Service, the ingress `policies` of its namespace, and the chart's context as `root`. */}}
{{- define "webhook-tap.admittedPeers" -}}
{{- $namespace := .upstream.namespace -}}
{{- $service := (lookup "v1" "Service" $namespace .upstream.name).spec | default dict -}}
{{- $target := .upstream.port -}}
{{- range $service.ports -}}
  {{- if and (eq (toString .port) $.upstream.port) (eq .protocol "TCP") }}{{ $target = .targetPort }}{{ end -}}
{{- end -}}
{{- $pods := list -}}
{{- range (lookup "v1" "Pod" $namespace "").items -}}
  {{- if and $service.selector (include "webhook-tap.selects" (list (dict "matchLabels" $service.selector) .metadata.labels)) -}}
    {{- $pods = append $pods . -}}
  {{- end -}}
{{- end -}}
{{- if not $pods -}}
  {{- include "webhook-tap.cannotTellCallers" (printf "namespace %s has NetworkPolicies, and Service %s selects no pod to compare them with" $namespace .upstream.name) -}}
{{- end -}}

{{- $isIsolated := false -}}
{{- $admitsAnyone := false -}}
{{- $admitsOthers := false -}}
{{- $peers := list -}}
{{- range $pod := $pods -}}
  {{- range $.policies -}}
    {{- if include "webhook-tap.selects" (list .spec.podSelector $pod.metadata.labels) -}}
      {{- $isIsolated = true -}}
      {{- range .spec.ingress -}}
        {{- if include "webhook-tap.admitsPort" (list . $pod $target) -}}
          {{- $admitsAnyone = or $admitsAnyone (not .from) -}}
          {{- range .from -}}
            {{- $peer := deepCopy . -}}
            {{- /* A lone pod selector means the policy's own namespace, and ours may be another. */ -}}
            {{- if not (or .ipBlock (hasKey . "namespaceSelector")) -}}
              {{- $_ := set $peer "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" $namespace)) -}}
            {{- end -}}
            {{- $admitsOthers = or $admitsOthers (not (include "webhook-tap.isOwnPeer" (list $peer $.root))) -}}
            {{- $peers = append $peers $peer -}}
          {{- end -}}
        {{- end -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- if or $admitsAnyone (not $isIsolated) -}}
  {}
{{- else if $admitsOthers -}}
  {{- dict "from" (uniq $peers) | toJson -}}
{{- else -}}
  {{- /* A copy of those policies would shut the apiserver out. */ -}}
  {{- include "webhook-tap.cannotTellCallers" "its NetworkPolicies admit nobody to its port but the proxy, if that" -}}
{{- end -}}
{{- end }}
