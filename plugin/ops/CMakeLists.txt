target_sources(onnxruntime_ep_spillway PRIVATE
  node.cc
  operators.cc
  session.cc
)
if(SPILLWAY_CUDA)
  target_sources(onnxruntime_ep_spillway PRIVATE
    decoder.cc
    elementwise.cc
    norm.cc
  )
endif()
