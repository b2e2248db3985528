"""Where a model comes from: GGUF files, safetensors, the hub, and conversion."""
