target_sources(onnxruntime_ep_spillway PRIVATE
  attributes.cc
  conv.cc
  einsum.cc
  libraries.cc
  normalization.cc
  pool.cc
  product.cc
  resize.cc
  window.cc
)
