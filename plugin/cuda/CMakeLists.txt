target_include_directories(onnxruntime_ep_spillway SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_sources(onnxruntime_ep_spillway PRIVATE
  attention/attention.cu
  attention/staging.cu
  causal_conv.cu
  devices.cc
  elementwise.cu
  experts/experts.cu
  experts/misses.cu
  experts/routing.cu
  graph.cc
  group_router.cu
  hyper_connection.cu
  low_rank_mix.cu
  matmul.cu
  memory.cc
  narrow.cu
  norm.cu
  packed.cu
  rearrange.cu
  recurrence.cu
  recurrence_chunked.cu
  recurrence_stepwise.cu
  reduce.cu
  rotary.cu
  runtime.cu
  shared_expert.cu
  top_k.cu
  tuner.cc
)
add_subdirectory(standard)
add_subdirectory(dense)
add_subdirectory(sparse)
add_subdirectory(verify)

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
