target_sources(onnxruntime_ep_spillway PRIVATE
  mamba2.cc
  prefix_commit.cc
)
