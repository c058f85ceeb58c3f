apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: llm
resources: [deployment.yaml, service.yaml]
images:
  - {name: driftgate, newName: driftgate, newTag: 0.1.0}  # where you pushed it
# A pod cannot read its own image's name, so it is copied into a variable.
replacements:
  - source:
      kind: Deployment
      fieldPath: spec.template.spec.initContainers.[name=engine].image
    targets:
      - select: {kind: Deployment}
        fieldPaths:
          - spec.template.spec.containers.[name=driftgate].env.[name=BUILD].value
