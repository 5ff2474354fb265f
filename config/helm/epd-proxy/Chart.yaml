apiVersion: v2
name: epd-proxy
description: One OpenAI-compatible front door for encoder, prefill and decode fleets of vLLM
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
