{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- merge (dict) .Values.serviceMonitor.labels (include "driftgate.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  # This names the job driftgate, which the shipped alerts look for.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "driftgate.labels" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: http-admin
      path: /metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
{{- end }}
