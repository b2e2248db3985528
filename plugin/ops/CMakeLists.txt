target_sources(onnxruntime_ep_spillway PRIVATE
  node.cc
  operators.cc
  session.cc
)
