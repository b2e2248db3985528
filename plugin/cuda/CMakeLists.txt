target_include_directories(onnxruntime_ep_spillway SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_sources(onnxruntime_ep_spillway PRIVATE
  elementwise.cu
  norm.cu
  runtime.cu
)
