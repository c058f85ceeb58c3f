{{- define "driftgate.labels" -}}
app.kubernetes.io/name: driftgate
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* The default keeps apart releases that share a ledger and have the same URLs. */}}
{{- define "driftgate.run" -}}
{{ .Values.settings.run | default (printf "%s/%s" .Release.Namespace .Release.Name) }}
{{- end }}

{{/*
A string or a number, as a variable's value. toJson writes 1000000 in full, where Helm would write 1e+06.
Kubernetes expands $(NAME) in a value and reads $$ as $, so each $ is doubled.
*/}}
{{- define "driftgate.variableValue" -}}
{{ ternary . (toJson .) (kindIs "string" .) | replace "$" "$$" | quote }}
{{- end }}

{{/* The mistakes that need more explanation than values.schema.json can give. */}}
{{- define "driftgate.checkValues" -}}
{{- if and (gt (int .Values.replicas) 1) (not .Values.ledger.secretName) }}
  {{- fail "Several replicas need a shared PostgreSQL ledger, or each would have a verdict and a breaker of its own. Set ledger.secretName, or replicas=1." }}
{{- end }}
{{- $setByChart := dict
  "listen" "Clients use port 80 of the release's Service."
  "admin" "It is port 8401 of the release's admin Service."
  "admin_token" "Put it in a Secret, and set adminToken.secretName."
  "ledger" "Put the URL in a Secret, and set ledger.secretName."
}}
{{- range $name, $value := .Values.settings }}
  {{- if hasKey $setByChart $name }}
    {{- fail (printf "settings.%s is set by the chart. %s" $name (get $setByChart $name)) }}
  {{- end }}
  {{- if kindIs "bool" $value }}
    {{- fail (printf "settings.%s was read as %t, as YAML reads a bare on, off, yes or no. Put it in quotes, or use --set-string." $name $value) }}
  {{- end }}
{{- end }}
{{- end }}
