target_sources(spillway_host PRIVATE
  convert.cc
  experts.cc
  isa.cc
  layer.cc
  packed.cc
  scalar.cc
)
