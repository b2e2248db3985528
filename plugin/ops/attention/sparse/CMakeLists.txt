target_sources(onnxruntime_ep_spillway PRIVATE
  attention.cc
  indexer.cc
)
