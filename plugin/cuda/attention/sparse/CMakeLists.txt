target_sources(onnxruntime_ep_spillway PRIVATE
  attention.cu
  compress.cu
  indexer.cu
  merge.cu
)
