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
    set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L\"${wheel_libraries}\"")
  endif()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # so that the library loads where there is no driver
enable_language(CUDA)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall>")
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${gpu_code_flags}>")

# Headers take nearly half of the time of a format's product kernels, so five formats compile as one unit.
# CMake does that from 3.31 on.
function(group_product_units target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "/product_[A-Z0-9_]+\\.cu$")
  foreach(source IN LISTS sources)
    list(FIND sources "${source}" index)
    math(EXPR group "${index} / 5")
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP product_${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()
