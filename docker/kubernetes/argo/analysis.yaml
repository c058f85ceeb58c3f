apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: driftgate
spec:
  args:
    - name: run
  metrics:
    - name: verdict
      provider:
        web:
          url: http://llm-gate.llm.svc:8401/verdict?run={{args.run}}
          jsonPath: "{$.verdict}"
      # With only one of the two conditions, undecided would count as the other.
      successCondition: result == "pass"
      failureCondition: result == "fail"
      consecutiveSuccessLimit: 1
      failureLimit: 0
      interval: 30s
      count: 240
      # Keep this below count, so that two hours of undecided pause the rollout.
      inconclusiveLimit: 239
