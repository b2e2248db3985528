cmake_minimum_required(VERSION 3.26)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(spillway VERSION ${version} LANGUAGES CXX)

option(SPILLWAY_CUDA "Build the GPU device" ON)
option(SPILLWAY_WERROR "Treat compiler warnings as errors" OFF)
option(SPILLWAY_TESTS "Build the native unit tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${SPILLWAY_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>")
add_compile_definitions(SPILLWAY_CUDA=$<BOOL:${SPILLWAY_CUDA}>)
include_directories(plugin include)
find_package(Threads REQUIRED)

if(SPILLWAY_CUDA)
  include(cmake/cuda.cmake)
endif()

# What needs neither CUDA nor ONNX Runtime. The native tests link this alone.
add_library(spillway_host STATIC)
target_link_libraries(spillway_host PUBLIC Threads::Threads)

add_library(onnxruntime_ep_spillway SHARED)
target_link_libraries(onnxruntime_ep_spillway PRIVATE spillway_host)
target_link_options(onnxruntime_ep_spillway PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)

foreach(part base formats offload cpu ops ort)
  add_subdirectory(plugin/${part})
endforeach()
if(SPILLWAY_CUDA)
  add_subdirectory(plugin/cuda)
endif()
if(SPILLWAY_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
endif()

install(TARGETS onnxruntime_ep_spillway LIBRARY DESTINATION onnxruntime_ep_spillway)
