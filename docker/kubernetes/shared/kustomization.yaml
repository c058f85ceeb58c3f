# What every candidate shares. Leave out whichever you already run.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: llm
resources: [reference.yaml, ledger.yaml]
