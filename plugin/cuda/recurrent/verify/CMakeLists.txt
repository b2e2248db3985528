target_sources(onnxruntime_ep_spillway PRIVATE
  mamba2.cu
  prefix_commit.cu
)
