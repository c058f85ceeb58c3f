apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- include "driftgate.labels" . | nindent 4 }}
spec:
  selector: {{- include "driftgate.labels" . | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# A Service of its own, so that exposing the clients' Service does not expose the admin port.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-admin
  labels: {{- include "driftgate.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  selector: {{- include "driftgate.labels" . | nindent 4 }}
  ports:
    - {name: http-admin, port: 8401, targetPort: admin}
