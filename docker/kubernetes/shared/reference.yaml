apiVersion: apps/v1
kind: Deployment
metadata:
  name: reference
spec:
  selector:
    matchLabels: {app: reference}
  template:
    metadata:
      labels: {app: reference}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.32.0  # the build that you trust
          # Scoring builds logits for the whole prompt, in memory that vLLM does not reserve.
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --gpu-memory-utilization=0.8]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: reference
spec:
  selector: {app: reference}
  ports:
    - {name: http, port: 8000, targetPort: http}
