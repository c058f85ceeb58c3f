apiVersion: argoproj.io/v1alpha1
kind: Rollout
metadata:
  name: llm
spec:
  replicas: 2
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {app: llm}
  workloadRef: {apiVersion: apps/v1, kind: Deployment, name: llm}
  strategy:
    canary:
      canaryService: llm-gate
      steps:
        - setWeight: 50
        # A step, since a background analysis that is still running at the end counts as a success.
        - analysis:
            templates:
              - templateName: driftgate
            args:
              - name: run
                valueFrom: {podTemplateHashValue: Latest}
---
# Argo narrows this selector to the canary's pods.
apiVersion: v1
kind: Service
metadata:
  name: llm-gate
spec:
  selector: {app: llm}
  ports:
    - {name: http-admin, port: 8401, targetPort: admin}
