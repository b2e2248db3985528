target_sources(spillway_host PRIVATE
  arena.cc
  budget.cc
  os.cc
  tactic_file.cc
)
