# One replay, spread over four pods. The Job completes only on a pass. See docs/reference/deployment.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: replay
  namespace: llm
spec:
  completionMode: Indexed
  # Each shard waits for the others, so these two and the N of --shard must be equal.
  completions: 4
  parallelism: 4
  backoffLimit: 8
  podFailurePolicy:
    rules:
      # An evicted or crashed shard resumes. Fail, bad input and undecided are answers, and are not tried again.
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: FailJob
        onExitCodes: {containerName: driftgate, operator: In, values: [1, 2, 3]}
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: driftgate
          image: driftgate:0.1.0  # where you pushed it
          args: [replay, /logs/requests.jsonl, "--shard=$(INDEX)/4", --json]
          env:
            - name: INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            # The Job's own id, so that a new Job never resumes an old one's evidence.
            - name: DRIFTGATE_RUN
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            - {name: DRIFTGATE_CANDIDATE, value: "http://candidate:8000"}  # the build under test
            - {name: DRIFTGATE_REFERENCE, value: "http://reference:8000"}
            - {name: DRIFTGATE_LEDGER, value: "postgresql://driftgate@ledger:5432/driftgate"}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: driftgate, key: ledger-password}
          volumeMounts:
            - {name: logs, mountPath: /logs, readOnly: true}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: logs
          persistentVolumeClaim: {claimName: request-logs, readOnly: true}
