# E+PD: encoders, and workers that both prefill and decode.
fleets:
  qwen:
    resume_streams: true
    encode:
      bypass: auto
      workers: [http://e1:8001, http://e2:8001]
    decode:
      workers: [http://pd1:8002, http://pd2:8002]
