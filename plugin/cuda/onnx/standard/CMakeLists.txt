target_sources(onnxruntime_ep_spillway PRIVATE
  generate.cu
  indexed.cu
  map.cu
  random.cu
  scan.cu
  sort.cu
  suppress.cu
)
