# E+P+D: a pool for each stage, with KV moved by NIXL.
fleets:
  qwen:
    resume_streams: true
    encode:
      bypass: auto
      workers: [http://e1:8001, http://e2:8001]
    prefill:
      bypass: auto
      workers: [http://p1:8002]
    decode:
      workers:
        - http://d1:8003
        - {url: "http://d2:8003", weight: 2}
