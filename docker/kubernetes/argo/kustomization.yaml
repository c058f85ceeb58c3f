apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: llm
resources: [../sidecar, rollout.yaml, analysis.yaml]
patches:
  # The Deployment only lends its pod template. The run's name is that template's hash, which the gate knows.
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: llm
        namespace: llm
      spec:
        replicas: 0
        template:
          spec:
            containers:
              - name: driftgate
                env:
                  - name: DRIFTGATE_RUN
                    value: null
                    valueFrom:
                      fieldRef: {fieldPath: "metadata.labels['rollouts-pod-template-hash']"}
