# A small model that calls tools: raygate serve examples/tools.yaml
models:
  - name: chat
    source: ibm-granite/granite-4.0-350m
