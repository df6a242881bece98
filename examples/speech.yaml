# Speech to text: raygate serve examples/speech.yaml
models:
  - name: whisper
    source: openai/whisper-tiny   # openai/whisper-small makes far fewer mistakes
