{{- if .Values.analysisTemplate.enabled }}
{{- $admin := printf "http://%s-admin.%s.svc:8401" .Release.Name .Release.Namespace }}
{{- /* Argo fills in these two. */}}
{{- $revision := "{{args.revision}}" }}
{{- $token := "{{args.token}}" -}}
# The gateway outlives the canary's builds, so it has to be told when a new one begins.
# The analysis succeeds when all three metrics have, and ends as soon as one fails.
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- include "driftgate.labels" . | nindent 4 }}
spec:
  args:
    - name: revision  # the canary's pod-template hash
    - name: token
      valueFrom:
        secretKeyRef:
          name: {{ quote .Values.adminToken.secretName }}
          key: {{ quote .Values.adminToken.key }}
  metrics:
    # Leave the earlier evidence and breaker behind. A retried rollout needs this too: its hash is the same,
    # but since the abort the canary's Service has led to the stable pods.
    - name: new-run
      provider:
        web:
          method: POST
          url: {{ $admin }}/runs
          headers:
            - {key: Authorization, value: "Bearer {{ $token }}"}
          jsonPath: "{$}"
      # The new run has no id until the ledger has stored it, and only then can other replicas follow.
      successCondition: result.run != nil
      # A second try could come after the other metrics had read the old run.
      consecutiveErrorLimit: 0
    # Mark the run as this revision's. The route, which Flagger also uses, starts a new run whenever the
    # current one has another mark or none. It answers 409 until the pass, and Argo retries that as an error.
    - name: revision-passed
      initialDelay: 30s
      provider:
        web:
          method: POST
          url: {{ $admin }}/flagger/confirm-promotion
          headers:
            - {key: Authorization, value: "Bearer {{ $token }}"}
          body: '{"checksum": "{{ $revision }}"}'
      # At one try in 10 s, this outlasts the next metric's two hours.
      consecutiveErrorLimit: 1000
    # Tell fail from undecided. A run with another mark is neither a pass nor a fail.
    - name: verdict
      initialDelay: 30s
      provider:
        web:
          url: {{ $admin }}/verdict?run={{ include "driftgate.run" . | urlquery }}
          jsonPath: "{$}"
      successCondition: result.run.revision == "{{ $revision }}" && result.verdict == "pass"
      failureCondition: result.run.revision == "{{ $revision }}" && result.verdict == "fail"
      consecutiveSuccessLimit: 1
      failureLimit: 0
      interval: 30s
      count: 240
      # Keep this below count, so that two hours of undecided pause the rollout.
      inconclusiveLimit: 239
{{- end }}
