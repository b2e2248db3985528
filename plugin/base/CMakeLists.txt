target_sources(spillway_host PRIVATE
  arena.cc
  os.cc
)
