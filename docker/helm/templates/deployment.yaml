{{- include "driftgate.checkValues" . }}
{{- /* The drains are always passed on, so that the grace period is worked out from the values in force. */}}
{{- $settings := dict "drain_seconds" 120 "drain_audit_seconds" 5 }}
{{- range $name, $value := .Values.settings }}
  {{- if not (kindIs "invalid" $value) }}
    {{- $_ := set $settings $name $value }}
  {{- end }}
{{- end }}
{{- $_ := set $settings "run" (include "driftgate.run" .) }}
{{- $pauseSeconds := 10 -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- include "driftgate.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  # An old pod stops only when its replacement is ready, so a bad setting takes none out of service.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "driftgate.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "driftgate.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service called driftgate-admin would otherwise add variables that start with DRIFTGATE_.
      enableServiceLinks: false
      # The preStop pause, both drains, and 15 s to flush the ledger.
      terminationGracePeriodSeconds: {{ addf $pauseSeconds $settings.drain_seconds $settings.drain_audit_seconds 15 | ceil | int }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: driftgate
          image: {{ quote .Values.image }}
          args: [serve]
          env:
            - {name: DRIFTGATE_LISTEN, value: "0.0.0.0:8400"}
            - {name: DRIFTGATE_ADMIN, value: "0.0.0.0:8401"}
            - name: DRIFTGATE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ quote .Values.adminToken.secretName }}
                  key: {{ quote .Values.adminToken.key }}
            - name: DRIFTGATE_LEDGER
              {{- if .Values.ledger.secretName }}
              valueFrom:
                secretKeyRef:
                  name: {{ quote .Values.ledger.secretName }}
                  key: {{ quote .Values.ledger.key }}
              {{- else }}
              value: /tmp/driftgate.db
              {{- end }}
            {{- range $name, $value := $settings }}
            - name: DRIFTGATE_{{ upper $name }}
              {{- if kindIs "map" $value }}
              valueFrom: {{- toYaml $value | nindent 16 }}
              {{- else }}
              value: {{ include "driftgate.variableValue" $value }}
              {{- end }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8400}
            - {name: admin, containerPort: 8401}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # SIGTERM closes the traffic port, so wait until Services have stopped sending to it.
            preStop:
              exec:
                command: [sleep, {{ quote $pauseSeconds }}]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}  # long replies wait here, and not in memory
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
