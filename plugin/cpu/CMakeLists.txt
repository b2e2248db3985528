target_sources(spillway_host PRIVATE
  attention.cc
  convert.cc
  entries.cc
  experts.cc
  grouped.cc
  isa.cc
  layer.cc
  mamba2.cc
  packed.cc
  race.cc
  recurrent.cc
  rows.cc
  scalar.cc
  shared_pool.cc
  streams.cc
  worker_pool.cc
)
# These choose their own instructions with a pragma; see vector/target.h.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_sources(spillway_host PRIVATE amx.cc avx2.cc avx512.cc)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  target_sources(spillway_host PRIVATE dotprod.cc i8mm.cc neon.cc)
endif()
