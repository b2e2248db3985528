target_sources(spillway_host PRIVATE
  os.cc
)
