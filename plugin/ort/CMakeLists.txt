target_sources(onnxruntime_ep_spillway PRIVATE
  api.cc
  capacity.cc
  context.cc
  cpu_provider.cc
  exports.cc
  factory.cc
  fusion.cc
  graph.cc
  nodes.cc
  partition.cc
  patterns.cc
  provider.cc
  registry.cc
  sampling.cc
  schemas.cc
)
if(SPILLWAY_CUDA)
  target_sources(onnxruntime_ep_spillway PRIVATE
    buffers.cc
    control_flow.cc
    gpu_factory.cc
    gpu_provider.cc
    gpu_transfer.cc
    loader.cc
    profiler.cc
  )
endif()
set_source_files_properties(factory.cc TARGET_DIRECTORY onnxruntime_ep_spillway
  PROPERTIES COMPILE_DEFINITIONS SPILLWAY_VERSION="${PROJECT_VERSION}")

# The library is never unloaded: tensors that it allocated may outlive its registration.
target_link_options(onnxruntime_ep_spillway PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" LINKER:-z,nodelete)
