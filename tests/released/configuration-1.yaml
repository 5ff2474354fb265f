# Every key of the first release.
listen:
  host: 0.0.0.0
  port: 8000
  grpc_port: null
processes: 1
log_requests: false
auth:
  api_keys:
  - k
  admin_key: a
tls:
  cert_file: null
  key_file: null
  worker_ca_file: null
cors_origins:
- '*'
limits:
  max_body_bytes: 134217728
  max_grpc_message_bytes: 33554432
  max_media_items: 1024
  max_nesting: 128
  max_json_values: 2000000
  max_in_flight: 4096
  max_queue: 1024
  max_held_bytes: 1073741824
media:
  urls: fetch
  allowed_hosts: []
  client_uuids: ignore
  client_embeds: refuse
timeouts:
  queue: 30.0
  upload: 120.0
  upload_idle: 15.0
  download: 30.0
  connect: 5.0
  encode: 120.0
  prefill: 300.0
  decode: 900.0
  stream_idle: 120.0
  stream_heartbeat: 15.0
  worker_keep_alive: 2.5
  drain: 120.0
probes:
  interval: 5.0
  timeout: 2.0
  fail_threshold: 3
  quarantine: 30.0
  evicted_ttl: 900.0
retries:
  per_request: 2
  budget: 100
cache:
  max_items: 50000
  ttl: 3600.0
  peer_ttl: 10.0
fleets:
  qwen:
    models:
    - q
    engine: vllm
    api_key: w
    metadata_format: auto
    cache_epoch: '1'
    kv_connector: mooncake
    dynamic_registration: true
    encode:
      workers:
      - url: dns+http://e:8001
        weight: 1.0
        dp_size: 1
        ec_zmq_addrs: []
        grpc_url: null
        bootstrap_port: 8998
      policy: least_loaded
      max_batch_images: 0
      when_down: raw
    prefill:
      workers:
      - url: http://p:8002
        weight: 2.0
        dp_size: 2
        ec_zmq_addrs:
        - tcp://p:1
        - tcp://p:2
        grpc_url: null
        bootstrap_port: 8998
      policy: affinity
    decode:
      workers:
      - url: http://d:8003
        weight: 1.0
        dp_size: 1
        ec_zmq_addrs: []
        grpc_url: d:50051
        bootstrap_port: 8998
      policy: round_robin
  other:
    models: []
    engine: sglang
    api_key: null
    metadata_format: auto
    cache_epoch: ''
    kv_connector: nixl
    dynamic_registration: false
    encode: null
    prefill: null
    decode:
      workers:
      - url: http://s:30000
        weight: 1.0
        dp_size: 1
        ec_zmq_addrs: []
        grpc_url: null
        bootstrap_port: 8998
      policy: affinity
