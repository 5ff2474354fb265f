# Two models behind one port, with keys, four processes and workers found by DNS.
processes: 4
auth:
  api_keys: ["${CLIENT_KEY}"]
  admin_key: ${ADMIN_KEY}
fleets:
  qwen:
    models: [Qwen/Qwen3-VL-8B-Instruct]
    api_key: ${WORKER_KEY}
    resume_streams: true
    objective: {ttft: 2, tpot: 0.1}
    encode:
      bypass: auto
      workers: [dns+http://qwen-encoders:8001]
    decode:
      workers: [dns+http://qwen-decoders:8002]
  smol:
    models: [HuggingFaceTB/SmolVLM-256M-Instruct]
    resume_streams: true
    decode:
      workers: [http://smol:8000]
