# Two builds of vLLM on a GPU each, with the proxy in front of the candidate. See docs/reference/deployment.md.
name: driftgate-vllm

x-vllm: &vllm
  shm_size: 8gb
  environment:
    HF_HOME: /models
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["models:/models"]
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
    interval: 10s
    start_period: 30m

services:
  reference:
    <<: *vllm
    image: ${REFERENCE_IMAGE:?name the trusted vLLM image}
    # Scoring builds logits for the whole prompt, in memory that vLLM does not reserve.
    command: ${MODEL:?name the model} --gpu-memory-utilization 0.8 ${REFERENCE_FLAGS:-}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${REFERENCE_GPU:-0}"], capabilities: [gpu]}]

  candidate:
    <<: *vllm
    image: ${CANDIDATE_IMAGE:?name the vLLM image under test}
    command: ${MODEL:?name the model} --enable-prompt-tokens-details ${CANDIDATE_FLAGS:-}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${CANDIDATE_GPU:-1}"], capabilities: [gpu]}]

  driftgate:
    build: {context: .., dockerfile: docker/Dockerfile}
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      DRIFTGATE_CANDIDATE: http://candidate:8000
      DRIFTGATE_REFERENCE: http://reference:8000
      DRIFTGATE_LISTEN: 0.0.0.0:8400
      DRIFTGATE_ADMIN: 0.0.0.0:8401
      DRIFTGATE_ADMIN_TOKEN: ${DRIFTGATE_ADMIN_TOKEN:-}
      DRIFTGATE_RUN: ${CANDIDATE_IMAGE} ${MODEL} ${CANDIDATE_FLAGS:-}
      DRIFTGATE_SAMPLE_RATE: ${DRIFTGATE_SAMPLE_RATE:-0.05}
    ports: ["127.0.0.1:8400:8400", "127.0.0.1:8401:8401"]
    volumes: ["ledger:/data"]
    stop_grace_period: 130s
    # Compose stops services in the reverse order, so both engines outlive the drain.
    depends_on:
      candidate: {condition: service_healthy}
      reference: {condition: service_started}

volumes:
  ledger:
  models:
