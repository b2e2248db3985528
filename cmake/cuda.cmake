# Finds nvcc, chooses the GPU architectures and enables the CUDA language.

# A pip build brings its own nvcc, whose version is known to work. CUDACXX overrides it.
if(SKBUILD AND NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
    OUTPUT_VARIABLE python_path)
  find_program(wheel_nvcc nvcc PATHS ${python_path} PATH_SUFFIXES nvidia/cu13/bin NO_DEFAULT_PATH NO_CACHE)
  if(wheel_nvcc)
    cmake_path(SET wheel_libraries NORMALIZE "${wheel_nvcc}/../../lib")
    set(CMAKE_CUDA_COMPILER "${wheel_nvcc}")
    string(APPEND CMAKE_CUDA_FLAGS_INIT " -L\"${wheel_libraries}\"")
  endif()
endif()

# Compile time is a budget: build for the local GPUs, or for sm_80 and its PTX where there is none.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(
    COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]\n" capabilities "${capabilities}")
  list(TRANSFORM capabilities REPLACE "[.\n]" "")
  list(TRANSFORM capabilities REPLACE "^90$" "90a")
  list(REMOVE_DUPLICATES capabilities)
  if(NOT capabilities)
    set(capabilities 80)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${capabilities} CACHE STRING "GPU architectures to compile for")
endif()

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # so that the library loads where there is no driver
enable_language(CUDA)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall>")
