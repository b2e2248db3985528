target_sources(spillway_host PRIVATE
  formats.cc
)
