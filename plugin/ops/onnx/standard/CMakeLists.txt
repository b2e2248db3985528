target_sources(onnxruntime_ep_spillway PRIVATE
  arithmetic.cc
  contract.cc
  generate.cc
  indexed.cc
  random.cc
  rearrange.cc
  select.cc
  shape.cc
)
