target_include_directories(onnxruntime_ep_spillway SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_sources(onnxruntime_ep_spillway PRIVATE
  attention/attention.cu
  attention/merge.cu
  attention/rotary.cu
  attention/scores.cu
  attention/staging.cu
  experts/experts.cu
  experts/group_router.cu
  experts/misses.cu
  experts/router.cu
  experts/routing.cu
  experts/shared_expert.cu
  norm/hyper_connection.cu
  norm/low_rank_mix.cu
  norm/norm.cu
  norm/rows.cu
  norm/streams.cu
  onnx/elementwise.cu
  onnx/matmul.cu
  onnx/rearrange.cu
  onnx/reduce.cu
  onnx/top_k.cu
  product/narrow.cu
  product/packed.cu
  product/plan.cc
  product/reorder.cu
  product/tuner.cc
  product/two_formats.cu
  recurrent/causal_conv.cu
  recurrent/chunked.cu
  recurrent/recurrence.cu
  recurrent/stepwise.cu
  runtime/card.cc
  runtime/devices.cc
  runtime/graph.cc
  runtime/host_memory.cc
  runtime/memory.cc
  runtime/runtime.cu
  runtime/sparse_memory.cc
)
add_subdirectory(onnx/standard)
add_subdirectory(onnx/dense)
add_subdirectory(attention/sparse)
add_subdirectory(recurrent/verify)

# The heavy product kernels are one unit a weight format, so that they compile side by side.
set(format_list ../formats/formats.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${format_list})
file(READ ${format_list} formats)
string(REGEX MATCHALL " X\\([A-Z0-9_]+\\)" formats "${formats}")
list(TRANSFORM formats REPLACE " X\\((.*)\\)" "\\1")
foreach(format IN LISTS formats)
  configure_file(product/format.cu.in product_${format}.cu @ONLY)
  target_sources(onnxruntime_ep_spillway PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/product_${format}.cu)
endforeach()
