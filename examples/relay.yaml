# A pure relay, with no local model: raygate serve examples/relay.yaml
upstreams:
  llama: {protocol: openai-chat, base_url: "http://127.0.0.1:8080/v1"}
  spare: {protocol: openai-chat, base_url: "http://127.0.0.1:8081/v1", model: small}
aliases: {"claude-*": llama}
fallbacks: {llama: [spare]}
