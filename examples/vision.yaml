# A model that reads images: raygate serve examples/vision.yaml
models:
  - name: vision
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    # For a CPU: one tile an image in place of up to 17, and no trial run at start. A GPU needs neither.
    engine:
      mm_processor_kwargs: {do_image_splitting: false}
      skip_mm_profiling: true
