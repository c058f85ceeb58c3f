# docs/reference/deployment.md explains these, and how a verdict is tied to one build.

# Required. Where you pushed the image of docker/Dockerfile, with its tag or digest.
image: ""
imagePullSecrets: []

# More than one needs ledger.secretName.
replicas: 1

# Any setting of `driftgate serve --help`, with _ in place of -. Each becomes a DRIFTGATE_* variable.
# A value is a string, a number, or a key of a Secret:
#   reference_key: {secretKeyRef: {name: engines, key: reference}}
settings:
  # Required. The URLs of the canary's Service and of the reference.
  candidate: ""
  reference: ""
  # Keep this at 0. A Service picks a pod for each connection, so a reused one would still lead to the
  # previous build after the Service has moved on, and that build's replies would count for the new one.
  candidate_keepalive: 0

# Required. The Secret with the token that guards the admin routes.
adminToken:
  secretName: ""
  key: admin-token

# The Secret with the ledger's postgresql:// URL. Without one, the ledger is a SQLite file that is lost
# with the pod, along with the verdict and the breaker.
ledger:
  secretName: ""
  key: ledger-url

# For the Prometheus operator.
serviceMonitor:
  enabled: false
  interval: 30s
  # The labels that your Prometheus selects ServiceMonitors by.
  labels: {}

# For Argo Rollouts 1.8 or later.
analysisTemplate:
  enabled: false

resources:
  requests: {cpu: 500m, memory: 512Mi}
  limits: {memory: 2Gi}

# For the files that settings name, such as policy, ca_file or baseline.
volumes: []
volumeMounts: []

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
