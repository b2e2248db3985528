target_sources(onnxruntime_ep_spillway PRIVATE
  attention.cu
  indexer.cu
  merge.cu
)
