apiVersion: flagger.app/v1beta1
kind: Canary
metadata:
  name: llm
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: llm}
  progressDeadlineSeconds: 1800
  service: {port: 80, targetPort: 8400}
  analysis:
    interval: 30s
    threshold: 5
    stepWeight: 10
    maxWeight: 50
    # A hook cannot read a Secret, so the token is filled in when this is applied: see docs/canary.md.
    webhooks:
      - name: driftgate-rollout
        type: rollout
        url: http://llm-gate.llm.svc:8401/flagger/rollout
        timeout: 10s
        metadata:
          token: ${DRIFTGATE_ADMIN_TOKEN}
      - name: driftgate-confirm-promotion
        type: confirm-promotion
        url: http://llm-gate.llm.svc:8401/flagger/confirm-promotion
        timeout: 10s
        metadata:
          token: ${DRIFTGATE_ADMIN_TOKEN}
      - name: driftgate-rollback
        type: rollback
        url: http://llm-gate.llm.svc:8401/flagger/rollback
        timeout: 10s
        metadata:
          token: ${DRIFTGATE_ADMIN_TOKEN}
---
# Only the canary's pods match: Flagger labels the primary's llm-primary.
apiVersion: v1
kind: Service
metadata:
  name: llm-gate
spec:
  selector: {app: llm}
  ports:
    - {name: http-admin, port: 8401, targetPort: admin}
