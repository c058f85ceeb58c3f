apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 2
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8401"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The preStop pause and both drains take 135 s at most. The engine has the rest.
      terminationGracePeriodSeconds: 180
      # Kubernetes starts a restartable init container before the others, and stops it after them.
      # So the engine goes here, where it outlives the proxy's drain.
      initContainers:
        - name: engine
          restartPolicy: Always
          image: vllm/vllm-openai:v0.32.0  # the build under test. Pin it by digest: it names the run.
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=127.0.0.1  # so that no client can go around the proxy
            - --port=8000
            - --enable-prompt-tokens-details
          # The kubelet's own HTTP probes cannot reach the pod's loopback.
          startupProbe:
            exec: &healthy
              command: [python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe: {exec: *healthy, timeoutSeconds: 5}
          livenessProbe: {exec: *healthy, timeoutSeconds: 5, failureThreshold: 12}
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: driftgate
          image: driftgate
          args: [serve]
          env:
            - {name: BUILD, value: set by kustomization.yaml}
            - name: GROUP
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['app']"}
            # Flagger copies this spec to its primary pods, whose label is llm-primary. Their run is another.
            - {name: DRIFTGATE_RUN, value: "$(GROUP)/$(BUILD)"}
            - {name: DRIFTGATE_CANDIDATE, value: "http://127.0.0.1:8000"}
            - {name: DRIFTGATE_REFERENCE, value: "http://reference:8000"}
            - {name: DRIFTGATE_LISTEN, value: "0.0.0.0:8400"}
            - {name: DRIFTGATE_ADMIN, value: "0.0.0.0:8401"}
            - {name: DRIFTGATE_SAMPLE_RATE, value: "0.05"}
            - {name: DRIFTGATE_DRAIN_SECONDS, value: "120"}
            - {name: DRIFTGATE_DRAIN_AUDIT_SECONDS, value: "5"}
            - {name: DRIFTGATE_KEEP_DAYS, value: "30"}
            - {name: DRIFTGATE_LEDGER, value: "postgresql://driftgate@ledger:5432/driftgate"}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: driftgate, key: ledger-password}
            - name: DRIFTGATE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: driftgate, key: admin-token}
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
                command: [sleep, "10"]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}  # long replies wait here, and not in memory
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
