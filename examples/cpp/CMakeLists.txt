cmake_minimum_required(VERSION 3.26)
project(offload LANGUAGES CXX)

find_package(spillway REQUIRED)
find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(offload offload.cc)
target_compile_features(offload PRIVATE cxx_std_17)
target_include_directories(offload PRIVATE ${ORT_INCLUDE})
# ONNX Runtime loads the plugin by its path. Linking it is needed only for the calls of spillway.h.
target_compile_definitions(offload PRIVATE SPILLWAY_LIBRARY="$<TARGET_FILE:spillway::onnxruntime_ep_spillway>")
target_link_libraries(offload PRIVATE ${ORT_LIBRARY} spillway::onnxruntime_ep_spillway)
