target_sources(onnxruntime_ep_spillway PRIVATE
  attributes.cc
  conv.cc
  einsum.cc
  integer.cc
  libraries.cc
  normalization.cc
  pool.cc
  product.cc
  recurrent.cc
  resize.cc
  sample.cc
  window.cc
)
