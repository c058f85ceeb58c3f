apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: llm
resources: [../sidecar, canary.yaml]
patches:
  # Flagger makes the clients' Service itself.
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata:
        name: llm
        namespace: llm
