target_sources(spillway_host PRIVATE
  options.cc
  statistics.cc
)
