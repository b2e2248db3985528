target_sources(onnxruntime_ep_spillway PRIVATE
  cells.cu
  channels.cu
  cublas.cc
  cudnn.cc
  float_attention.cu
  integer.cu
  library.cc
  pool.cu
  resize.cu
  sample.cu
  softmax.cu
)

# NVIDIA's wheels put cuBLASLt and cuDNN here, beside the installed package.
set_target_properties(onnxruntime_ep_spillway PROPERTIES
  INSTALL_RPATH "$ORIGIN/../nvidia/cu13/lib;$ORIGIN/../nvidia/cudnn/lib"
  BUILD_WITH_INSTALL_RPATH ON
)
